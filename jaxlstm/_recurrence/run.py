"""Runs a checked call on the implementation that it asks for."""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._recurrence import dispatch, gradient, reference, segments
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes, sharding


@functools.partial(jax.jit, static_argnums=0)
def run(options: Options, call: Operands) -> axes.Values:
    """Returns y, final_c and final_h."""
    may_be_native = dispatch.may_be_native(options, call)
    call = Operands(**axes.values(sharding.align(options.named(call.present()))))
    if 0 in (*call.x.shape[:-1], *call.c.shape):  # no step to run
        y = jnp.zeros_like(
            call.x.sum(-1, keepdims=True) + jnp.expand_dims(call.h, options.time_axis)
        )
        return {"y": y, "final_c": call.c, "final_h": call.h}
    if call.x.shape[-1] == 0:  # one input that is always 0 does the same
        x = jnp.pad(call.x, [(0, 0)] * (call.x.ndim - 1) + [(0, 1)])
        call = call._replace(x=x, kernel=jnp.pad(call.kernel, [(0, 1), (0, 0)]))
    if options.checkpoint_every is not None:
        return segments.run(options, call, may_be_native)
    if may_be_native:
        return axes.values(gradient.RECURRENCE(options, options.named(call.present())))
    return reference.run(options, call)
