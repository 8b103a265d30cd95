"""A loop for a GPU or a TPU, in plain JAX.

There a step's time is that of its launches. So the products that no step has to wait for run on all
the steps at once, before the loop or after it, and what is left runs in `_runtime/lean_loop.py`.
"""

import functools
from collections.abc import Sequence

import jax

from jaxlstm._loops import equations, plain, sums, translate
from jaxlstm._loops.loop import Loop, Params, Refusal
from jaxlstm._loops.parts import Flow, Parts
from jaxlstm._runtime import lean_loop

# A longer step hides its loop's launches, and would take too long to compile several times over.
_MOST_EQUATIONS = 500


def split(params: Params) -> Parts:
    """From the parameters of a scan that has no effects. Raises a `Refusal` if it has to."""
    loop = Loop.read(params, equations.body_of_any_call)
    if len(loop.equations) > _MOST_EQUATIONS:
        raise Refusal(f"its step has {len(loop.equations)} operations, which hide the loop's own")
    flow = Flow.of(loop, sums.find(loop))
    if not flow.carries:
        raise Refusal("no step waits for another's floats, so it may be a loop to save memory")
    # XLA fuses the simple operations into their neighbours, so moving those would save no launch.
    leaving = [
        equation
        for equation in flow.equations
        if equation.primitive.name == "dot_general" or translate.lack(equation)
        if not flow.is_stuck(equation)
    ]
    return flow.divide(leaving, core_takes=lambda _: False)


def run(parts: Parts, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Takes the scan's operands, and returns its results."""
    run_core = functools.partial(plain.run_step_by_step, scan=lean_loop.scan)
    run_others = functools.partial(plain.run_all_steps_at_once, scan=lean_loop.scan)
    return parts.run(operands, run_core, run_others)
