"""Softmax in plain JAX: the definition, the `xla` implementation, and the native calls' twins."""

import jax
import jax.numpy as jnp

from jaxlstm import _numerics
from jaxlstm._softmax.types import Options


def forward(
    options: Options, x: jax.Array, scale: jax.Array, mask: jax.Array | None = None
) -> tuple[jax.Array]:
    x = x.astype(scale.dtype)
    if options.scaled:
        x = jnp.where(scale < 0, -x, x)
    # The largest is subtracted before scaling, where the subtraction is exact.
    shifted = _numerics.minus_largest(x, options.axis, mask)
    if options.scaled:
        # An entry of -inf stays out of the product, or the scale's gradient would be NaN.
        infinite = shifted == -jnp.inf
        shifted = jnp.where(infinite, -jnp.inf, jnp.where(infinite, 0, shifted) * jnp.abs(scale))
    others = _numerics.sum_of_others(shifted, options.axis)
    y = shifted - jnp.log1p(others) if options.log else jnp.exp(shifted) / (1 + others)
    return (_keep(mask, y, -jnp.inf if options.log else 0).astype(options.y_dtype),)


def backward(
    options: Options, y: jax.Array, dy: jax.Array, scale: jax.Array, mask: jax.Array | None = None
) -> tuple[jax.Array]:
    y, dy = (_keep(mask, a.astype(scale.dtype), 0) for a in (y, dy))
    if options.log:
        dx = dy - jnp.exp(y) * dy.sum(options.axis, keepdims=True)
    else:
        dx = y * (dy - (y * dy).sum(options.axis, keepdims=True))
    return (_keep(mask, dx * scale, 0).astype(options.x_dtype),)


def _keep(mask: jax.Array | None, value: jax.Array, otherwise: float) -> jax.Array:
    return value if mask is None else jnp.where(mask, value, otherwise)
