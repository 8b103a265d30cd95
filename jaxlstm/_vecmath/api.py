"""Checks and runs a call of `jaxlstm.vecmath`."""

import functools
from typing import Any

import jax

from jaxlstm._runtime import arguments
from jaxlstm._vecmath import dispatch, gradient, reference
from jaxlstm._vecmath.types import Options


def apply(function: str, x: Any, implementation: Any) -> jax.Array:
    x, name = arguments.floats("x", x), arguments.implementation(implementation)
    return _run(Options(name, function, x.dtype, x.ndim, x.size >= dispatch.LARGE), x)


@functools.partial(jax.jit, static_argnums=0)
def _run(options: Options, x: jax.Array) -> jax.Array:
    if dispatch.request(options).native_choices() and x.size:
        return gradient.native_function(options)(x)
    return reference.forward(options, x)[0]
