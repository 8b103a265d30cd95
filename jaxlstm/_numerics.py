"""Plain-JAX arithmetic that several ops share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def accumulator(*dtypes: Any) -> np.dtype:
    """The type of sums over values of these types."""
    return jnp.dtype(jnp.float64 if jnp.float64 in dtypes else jnp.float32)


def minus_largest(x: jax.Array, axis: int, mask: jax.Array | None = None) -> jax.Array:
    """x less its largest entry along an axis, and -inf where `mask` is false.

    The largest is differentiated, though a softmax does not depend on it. That makes its gradient
    minus the sum of the others', which does not cancel in a confident row.
    """
    if mask is None:
        return x - x.max(axis, keepdims=True)
    largest = jnp.where(mask, x, -jnp.inf).max(axis, keepdims=True)
    return jnp.where(mask, x - jnp.where(mask.any(axis, keepdims=True), largest, 0), -jnp.inf)


def sum_of_others(shifted: jax.Array, axis: int) -> jax.Array:
    """The sum of exp(shifted) less its largest term, which is 1. It is 0 if all terms are 0."""
    terms, is_largest = jnp.exp(shifted), shifted == 0
    ties = jnp.maximum(is_largest.sum(axis, terms.dtype, keepdims=True) - 1, 0)
    return jnp.where(is_largest, terms - 1, terms).sum(axis, keepdims=True) + ties
