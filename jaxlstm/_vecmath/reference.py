"""The elementwise functions and their derivatives in plain JAX."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._runtime.numerics import accumulator
from jaxlstm._vecmath.types import Options

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "exp": jax.lax.exp,
    "log": jax.lax.log,
    "erf": jax.lax.erf,
    "tanh": jax.lax.tanh,
    "sigmoid": jax.lax.logistic,
}

_SLOPES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * jnp.exp(-x * x),
    "tanh": lambda x, y: (1 - y) * (1 + y),
    "sigmoid": lambda x, y: y * (1 - y),
}


def forward(options: Options, x: jax.Array) -> jax.Array:
    return _FUNCTIONS[options.function](x.astype(accumulator(x.dtype))).astype(x.dtype)


def tangent(options: Options, x: jax.Array, y: jax.Array, dx: jax.Array) -> jax.Array:
    x, y, dx = (a.astype(accumulator(a.dtype)) for a in (x, y, dx))
    return (_SLOPES[options.function](x, y) * dx).astype(options.dtype)
