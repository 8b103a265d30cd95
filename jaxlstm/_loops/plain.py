"""Runs a part of a loop in plain JAX."""

import dataclasses

import jax
from jax.interpreters import ad

from jaxlstm._loops import equations
from jaxlstm._loops.loop import Arrays, Loop, Scan
from jaxlstm._loops.parts import Part, State
from jaxlstm._runtime.numerics import accumulator

Carry = tuple[Arrays, Arrays]  # the part's own, and its totals


def run_step_by_step(loop: Loop, part: Part, state: State, scan: Scan = jax.lax.scan) -> None:
    """The `RunPart` that is a loop."""
    xs = [variable for variable in part.inputs if variable in loop.moving]

    def step(carry: Carry, inputs: Arrays) -> tuple[Carry, Arrays]:
        given = dict(zip([*part.carries, *xs], [*carry[0], *inputs], strict=True))
        values = equations.evaluate(part.equations, state.fixed | given)
        totals = [t + values[v].astype(t.dtype) for t, v in zip(carry[1], part.totals, strict=True)]
        following = [values[new] for new in part.carries.values()]
        return (following, totals), [values[variable] for variable in part.outputs]

    zeros = [ad.zeros_like_aval(v.aval).astype(accumulator(v.aval.dtype)) for v in part.totals]
    first = [state.carries[variable] for variable in part.carries], zeros
    sequences = [state.stacked[x] for x in xs]
    (last, totals), ys = loop.scan(scan, step, first, sequences)
    state.carries.update(zip(part.carries, last, strict=True))
    state.stacked.update(zip(part.outputs, ys, strict=True))
    state.totals.update(zip(part.totals, totals, strict=True))


def run_all_steps_at_once(loop: Loop, part: Part, state: State, scan: Scan = jax.lax.scan) -> None:
    """The `RunPart` that is a `vmap` over the steps. Only its carries, if any, need a loop."""
    if any(map(equations.differs_under_vmap, part.equations)):
        return run_step_by_step(loop, part, state, scan)
    if part.carries:
        for_carries = equations.needed_for(part.equations, part.carries.values())
        run_step_by_step(loop, Part(for_carries, part.carries, list(part.carries), []), state, scan)
    stacked = [*part.outputs, *part.totals]
    rest = dataclasses.replace(part, equations=equations.needed_for(part.equations, stacked))
    xs = [*part.carries, *(variable for variable in rest.inputs if variable in state.stacked)]

    def step(inputs: Arrays) -> Arrays:
        values = equations.evaluate(
            rest.equations, state.fixed | dict(zip(xs, inputs, strict=True))
        )
        return [values[variable] for variable in stacked]

    found = jax.vmap(step, axis_size=loop.length)([state.stacked[x] for x in xs])
    state.stacked.update(zip(stacked, found, strict=True))
