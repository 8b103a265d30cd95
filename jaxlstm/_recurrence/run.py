"""Chooses a checked call's route, and runs it or explains it.

A route says how a call is differentiated. It leaves one thing open until the program is lowered:
whether each of its passes or loops is native code or plain JAX.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._recurrence import dispatch, last_output, passes, scanned, segments, simd_limits
from jaxlstm._recurrence.types import Operands, Options, Route
from jaxlstm._runtime import axes, int8, sharding
from jaxlstm._runtime.axes import Arrays, Values
from jaxlstm._runtime.dispatch import Explanation


@functools.partial(jax.jit, static_argnums=0)
def run(options: Options, call: Operands) -> Values:
    """Returns y, final_memory and final_h."""
    call = _with_an_input(_aligned(options, call))
    route = functools.partial(_choose_route(options, options.named(call.present())), options)
    follow = int8.without_derivative(route) if options.quantized else route
    return follow(call) if options.return_sequences else last_output.run(options, call, follow)


def _choose_route(options: Options, operands: Arrays) -> Route:
    has_passes = dispatch.has_passes(options)  # raises if a named implementation is refused
    sizes = axes.sizes(operands)
    is_checkpointed = options.checkpoint_every is not None and not options.quantized
    # On every platform, the backward pass gains nothing for one step, or for very few units.
    is_narrow = sizes["units"] <= simd_limits.FEW_UNITS and not is_checkpointed
    is_small = sizes["time"] == 1 or is_narrow
    if 0 in (sizes[axis] for axis in ("time", "units", *options.batch_axes)):
        return _run_no_steps
    if not has_passes:
        return segments.run_scans if is_checkpointed else scanned.run
    if options.quantized or (is_small and options.implementation == "auto"):
        return passes.run_forward
    return segments.run_passes if is_checkpointed else passes.run_both


def explain(options: Options, operands: Arrays, platform: str) -> Explanation:
    """What would run inference. The operands may have mapped axes."""
    route = _choose_route(options, operands)
    if route is _run_no_steps:
        return Explanation("xla", "there is no step to run")
    if route in (scanned.run, segments.run_scans) and scanned.is_wanted(options):
        return scanned.explain(options, operands, platform)
    if "projection" in operands and operands["projection"].value.size == 0:
        return Explanation("xla", "the kernels take no empty projection")
    if route is segments.run_passes and options.return_sequences:
        operands = segments.first(options, operands)
    return dispatch.explain_pass(options, operands, platform)


@functools.partial(jax.jit, static_argnums=0)
def gates_and_states(options: Options, call: Operands) -> Values:
    """What `Cell.step` returns, for every step. The kernels keep too little, so it is a scan."""

    def inspect(call: Operands) -> Values:
        found = scanned.run(options, call, inspect=True)
        return {name: value for name, value in found.items() if name not in options.outputs}

    call = _aligned(options, call)
    return int8.without_derivative(inspect)(call) if options.quantized else inspect(call)


def _aligned(options: Options, call: Operands) -> Operands:
    return Operands(**axes.values(sharding.align(options.named(call.present()))))


def _with_an_input(call: Operands) -> Operands:
    """The kernels need D > 0, and one input that is always 0 does the same as none."""
    if call.x.shape[-1] != 0:
        return call
    x = jnp.pad(call.x, [(0, 0)] * (call.x.ndim - 1) + [(0, 1)])
    return call._replace(x=x, kernel=jnp.pad(call.kernel, [(0, 1), (0, 0)]))


def _run_no_steps(options: Options, call: Operands) -> Values:
    # This sum has the shape of y, and its sharding too.
    like_y = call.x.sum(-1, keepdims=True) + jnp.expand_dims(call.h, options.time_axis)
    return {"y": jnp.zeros_like(like_y), "final_memory": call.memory, "final_h": call.h}
