"""What a `custom_vjp` with symbolic zeros needs, to leave out a gradient that nobody wants."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad


def mark(primal: CustomVJPPrimal) -> jax.Array:
    """An empty residual, whose shape tells `is_wanted` whether `primal` is differentiated.

    The residuals' tree must not say that. JAX caches a forward pass for each set of differentiated
    arguments, but only the tree of the last that it traced.
    """
    return jnp.zeros((0, int(primal.perturbed)))


def is_wanted(marker: jax.Array) -> bool:
    return marker.shape[-1] == 1


def instantiate(cotangent: Any) -> jax.Array:
    is_zero = isinstance(cotangent, SymbolicZero)
    return ad.zeros_like_aval(cotangent.aval) if is_zero else cotangent
