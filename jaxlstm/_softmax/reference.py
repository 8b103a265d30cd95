"""Softmax in plain JAX: its definition, the `xla` implementation, and the backward pass."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxlstm._runtime import numerics
from jaxlstm._softmax.types import Options

# An entry with a probability over this is dominant. By the usual formulas, its derivative would be
# a difference of nearly equal numbers.
DOMINANT = 0.5
_LOG_DOMINANT = math.log(DOMINANT)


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
        # For an entry of -inf the scale is a constant, or its gradient would be NaN.
        infinite, size = shifted == -jnp.inf, jnp.abs(scale)
        finite = jnp.where(infinite, 0, shifted) * size
        shifted = jnp.where(infinite, shifted * jax.lax.stop_gradient(size), finite)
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
        dominant = _last_of_each_row(_keep(mask, y, -jnp.inf) > _LOG_DOMINANT, options.axis)
        dx = _sum_to_zero(dx, dominant, options.axis)
    else:
        dx = _jacobian_times(y, dy, options.axis)
    return _keep(mask, dx * scale, 0).astype(options.x_dtype)


def scale_gradient(
    options: Options, x: jax.Array, dx: jax.Array, scale: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """From the gradient of x. Its rows sum to 0, so x can be shifted, which keeps its digits."""
    x = _keep(mask, x.astype(scale.dtype) * jnp.where(scale < 0, -1, 1), -jnp.inf)
    # Neither of these changes the result, and each saves an array. The first makes XLA wait for dx,
    # by when the memory of y is free. Without the second it would write the largest out in full.
    x = jnp.where(jnp.isnan(dx), 0, x)
    shifted = numerics.minus_largest(x, numerics.end_fusion(numerics.row_largest(x, options.axis)))
    return (dx * jnp.where(jnp.isfinite(shifted), shifted, 0)).sum() / jnp.abs(scale)


def _jacobian_times(y: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """The Jacobian of softmax is symmetric, so the vector may be a tangent or a cotangent."""
    product = y * (vector - numerics.row_sum(y * vector, axis))
    return _sum_to_zero(product, _last_of_each_row(y > DOMINANT, axis), axis)


def _sum_to_zero(derivative: jax.Array, dominant: jax.Array, axis: int) -> jax.Array:
    """Takes the dominant entry of each row from the others, given that the row sums to 0.

    The entry's own value is not used at all. A correction that was added to it would rely on XLA
    rounding that value in the same way twice.
    """
    others = jnp.where(dominant, 0, derivative)
    return jnp.where(dominant, -numerics.row_sum(others, axis), others)


def _last_of_each_row(condition: jax.Array, axis: int) -> jax.Array:
    """True at no more than one entry of a row: the last that meets the condition.

    The choice passes through a reduction, so it is made once, even for an entry so close to a
    threshold that two evaluations of the condition would disagree.
    """
    index = jax.lax.broadcasted_iota(jnp.int32, condition.shape, axis)
    return index == jnp.where(condition, index, -1).max(axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _normalise(shifted: jax.Array, axis: int) -> jax.Array:
    powers = jnp.exp(shifted)
    return powers / numerics.row_sum(powers, axis)


@_normalise.defjvp
def _differentiate_normalise(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y, (tangent,) = _normalise(*primals, axis), tangents
    return y, _jacobian_times(y, tangent, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_normalise(shifted: jax.Array, axis: int) -> jax.Array:
    return shifted - numerics.log_sum_exp(shifted, axis)


@_log_normalise.defjvp
def _differentiate_log_normalise(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y, (tangent,) = _log_normalise(*primals, axis), tangents
    # Shifting a row changes nothing. Shifting it to 0 at the dominant entry makes that entry's
    # slope a sum over the others, where 1 - p would cancel. This is the transpose of _sum_to_zero.
    dominant = _last_of_each_row(y > _LOG_DOMINANT, axis)
    shift = numerics.row_sum(jnp.where(dominant, tangent, 0), axis)
    tangent = jnp.where(dominant, 0, tangent - shift)
    return y, tangent - numerics.row_sum(jnp.exp(y) * tangent, axis)


def _keep(mask: jax.Array | None, value: jax.Array, otherwise: float) -> jax.Array:
    return value if mask is None else jnp.where(mask, value, otherwise)
