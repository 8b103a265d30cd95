"""Runs a checked call on the implementation that it asks for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlstm._recurrence import dispatch, gradient, last_output, scanned, segments
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes, int8, sharding
from jaxlstm._runtime.axes import Values


@functools.partial(jax.jit, static_argnums=0)
def run(options: Options, call: Operands) -> Values:
    """Returns y, final_c and final_h."""
    call = Operands(**axes.values(sharding.align(options.named(call.present()))))
    if options.return_sequences:
        return _run(options, call)
    return last_output.run(options, call, functools.partial(_run, options))


@functools.partial(jax.jit, static_argnums=0)
def gates_and_states(options: Options, call: Operands) -> Values:
    """What `Cell.step` returns, for every step. The kernels keep too little, so it is a scan."""
    call = Operands(**axes.values(sharding.align(options.named(call.present()))))

    def inspect(call: Operands) -> Values:
        found = scanned.run(options, call, inspect=True)
        return {name: value for name, value in found.items() if name not in options.outputs}

    return int8.without_derivative(inspect)(call) if options.quantized else inspect(call)


def _run(options: Options, call: Operands) -> Values:
    """Returns at least `options.outputs`."""
    in_passes = dispatch.runs_in_passes(options)  # raises if a named implementation is refused
    if 0 in (*call.x.shape[:-1], *call.c.shape):  # no step to run
        y = jnp.zeros_like(
            call.x.sum(-1, keepdims=True) + jnp.expand_dims(call.h, options.time_axis)
        )
        return {"y": y, "final_c": call.c, "final_h": call.h}
    if call.x.shape[-1] == 0:  # one input that is always 0 does the same
        x = jnp.pad(call.x, [(0, 0)] * (call.x.ndim - 1) + [(0, 1)])
        call = call._replace(x=x, kernel=jnp.pad(call.kernel, [(0, 1), (0, 0)]))
    if options.quantized:
        return int8.without_derivative(functools.partial(_infer, options))(call)
    if dispatch.has_plain_derivatives(options, call):
        return _infer(options, call)
    if in_passes and options.checkpoint_every is None:
        return axes.values(gradient.RECURRENCE(options, options.named(call.present())))
    if not options.return_sequences:
        return _final_carry(options, call)
    if options.checkpoint_every is not None:
        call = Operands(**axes.values(options.widened(options.named(call.present()))))
        return segments.run(options, call, in_passes)
    return scanned.run(options, call)


def _infer(options: Options, call: Operands) -> Values:
    """The forward pass alone. Any derivative of it is that of the definition."""
    if dispatch.runs_in_passes(options):
        return axes.values(gradient.forward(options, options.named(call.present()), wanted={})[0])
    return scanned.run(options, call)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _final_carry(options: Options, call: Operands) -> Values:
    """Keeps no sequence in inference. A derivative needs them, and takes the usual way."""
    return _infer(options, call)


@functools.partial(_final_carry.defjvp, symbolic_zeros=True)
def _differentiate_final_carry(
    options: Options, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Values, Values]:
    (call,), (dcall,) = primals, tangents
    moving = {
        name: tangent
        for name, tangent in dcall.present().items()
        if not isinstance(tangent, SymbolicZero)
    }

    def of_moving(values: Values) -> Values:
        whole = dataclasses.replace(options, return_sequences=True)
        return axes.select(_run(whole, call._replace(**values)), *options.outputs)

    return jax.jvp(of_moving, [axes.select(call.present(), *moving)], [moving])
