"""Checks and runs a call of `jaxlstm.vecmath`."""

import functools

import jax
from jax.typing import ArrayLike

from jaxlstm._runtime import arguments
from jaxlstm._vecmath import dispatch, gradient, reference
from jaxlstm._vecmath.types import Options


def apply(function: str, x: ArrayLike, implementation: str) -> jax.Array:
    x, name = arguments.floats("x", x), arguments.implementation(implementation)
    if name == "auto" and not dispatch.is_worth_a_call(function, x):
        name = "xla"
    return _run(Options(name, function, x.dtype), x)


@functools.partial(jax.jit, static_argnums=0)
def _run(options: Options, x: jax.Array) -> jax.Array:
    if dispatch.request(options).may_be_native():
        return gradient.apply(options, x)
    return reference.forward(options, x)
