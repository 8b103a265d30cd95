"""Softmax in plain JAX: its definition, the `xla` implementation, and the backward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._runtime import numerics
from jaxlstm._softmax.types import Options

# At most one entry of a row has a log-probability above this, since exp(-0.5) is over a half.
_LIKELIEST = -0.5


def forward(
    options: Options, x: jax.Array, scale: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    axis, x = options.axis, x.astype(scale.dtype)
    if options.scaled:
        x = jnp.where(scale < 0, -x, x)
    if mask is not None:  # a row that is all masked becomes zeros, which give no NaN
        filling = jnp.where(mask.any(axis, keepdims=True), -jnp.inf, 0).astype(x.dtype)
        x = jnp.where(mask, x, filling)
    # The largest is subtracted before scaling, where the subtraction is exact.
    shifted = numerics.minus_largest(x, numerics.row_largest(x, axis))
    if options.scaled:
        # An entry of -inf stays out of the product, or the scale's gradient would be NaN.
        infinite = shifted == -jnp.inf
        shifted = jnp.where(infinite, -jnp.inf, jnp.where(infinite, 0, shifted) * jnp.abs(scale))
    if options.log:
        y = _keep(mask, _log_normalise(shifted, axis), -jnp.inf)
    else:
        y = _keep(mask, _normalise(shifted, axis), 0)
    return y.astype(options.y_dtype)


def backward(
    options: Options, y: jax.Array, dy: jax.Array, scale: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    y, dy = (_keep(mask, a.astype(scale.dtype), 0) for a in (y, dy))
    if options.log:
        dx = _keep(mask, dy - jnp.exp(y) * numerics.row_sum(dy, options.axis), 0)
        # A row of dx sums to 0. That restores the digits that cancel at its likeliest entry.
        dx -= jnp.where(y > _LIKELIEST, numerics.row_sum(dx, options.axis), 0)
    else:
        dx = _jacobian_times(y, dy, options.axis)
    return _keep(mask, dx * scale, 0).astype(options.x_dtype)


def minus_dominant(y: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """Shifts each row of `vector` to 0 at the entry, if any, whose probability y is over a half.

    That does not change its product with the Jacobian of softmax. But it makes that entry's part of
    the product a sum over the others, where it would be a difference of nearly equal numbers.
    """
    return vector - numerics.row_sum(jnp.where(y > 0.5, vector, 0), axis)


def _jacobian_times(y: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """The Jacobian of softmax is symmetric, so the vector may be a tangent or a cotangent."""
    vector = minus_dominant(y, vector, axis)
    return y * (vector - numerics.row_sum(y * vector, axis))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _normalise(shifted: jax.Array, axis: int) -> jax.Array:
    powers = jnp.exp(shifted)
    return powers / numerics.row_sum(powers, axis)


@_normalise.defjvp
def _differentiate_normalise(axis: int, primals: Any, tangents: Any) -> Any:
    y, (tangent,) = _normalise(*primals, axis), tangents
    return y, _jacobian_times(y, tangent, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_normalise(shifted: jax.Array, axis: int) -> jax.Array:
    return numerics.at_most_zero(shifted - numerics.log_sum_exp(shifted, axis))


@_log_normalise.defjvp
def _differentiate_log_normalise(axis: int, primals: Any, tangents: Any) -> Any:
    y, (tangent,) = _log_normalise(*primals, axis), tangents
    # Shifting a row changes nothing. Shifting it by the likeliest entry makes that entry's slope a
    # sum of the others' probabilities, where 1 - p would cancel.
    tangent -= numerics.row_sum(jnp.where(y > _LIKELIEST, tangent, 0), axis)
    return y, tangent - numerics.row_sum(jnp.exp(y) * tangent, axis)


def _keep(mask: jax.Array | None, value: jax.Array, otherwise: float) -> jax.Array:
    return value if mask is None else jnp.where(mask, value, otherwise)
