"""Elementwise functions on our CPU kernels.

Each takes an array of any float type, and returns that type. `implementation` is "auto", "xla" or
"simd". "auto" takes the kernel only for the types and sizes at which it beats XLA. All support both
`jax.grad` and `jax.jvp`.
"""

import jax
from jax.typing import ArrayLike

from jaxlstm._runtime.arguments import Implementation
from jaxlstm._vecmath.api import apply as _apply

__all__ = ["erf", "exp", "log", "sigmoid", "tanh"]


def exp(x: ArrayLike, *, implementation: Implementation = "auto") -> jax.Array:
    """e to the power x.

    Examples:
        >>> print(f"{jaxlstm.vecmath.exp(1.0):.3f}")
        2.718
    """
    return _apply("exp", x, implementation)


def log(x: ArrayLike, *, implementation: Implementation = "auto") -> jax.Array:
    """The natural logarithm.

    Examples:
        >>> print(f"{jaxlstm.vecmath.log(2.0):.3f}")
        0.693
    """
    return _apply("log", x, implementation)


def erf(x: ArrayLike, *, implementation: Implementation = "auto") -> jax.Array:
    """The error function.

    Examples:
        >>> print(f"{jaxlstm.vecmath.erf(1.0):.3f}")
        0.843
    """
    return _apply("erf", x, implementation)


def tanh(x: ArrayLike, *, implementation: Implementation = "auto") -> jax.Array:
    """The hyperbolic tangent.

    Examples:
        >>> print(f"{jaxlstm.vecmath.tanh(1.0):.3f}")
        0.762
    """
    return _apply("tanh", x, implementation)


def sigmoid(x: ArrayLike, *, implementation: Implementation = "auto") -> jax.Array:
    """1 / (1 + exp(-x)).

    Examples:
        >>> print(f"{jaxlstm.vecmath.sigmoid(1.0):.3f}")
        0.731
    """
    return _apply("sigmoid", x, implementation)
