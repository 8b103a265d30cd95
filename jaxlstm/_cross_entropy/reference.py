"""Cross-entropy in plain JAX: the definition of what the row kernels do in each pass.

`targets` are None, or else take the place of the smoothed labels. `weighting.py` adds the class
weights and the z-loss, around these passes or around the kernels.
"""

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options, Passes
from jaxlstm._runtime import numerics
from jaxlstm._runtime.axes import Values


def forward(
    options: Options, logits: jax.Array, labels: jax.Array, targets: jax.Array | None
) -> Values:
    """Returns the loss and the residuals."""
    x, axis = widened(options, logits, labels), options.axis
    largest = numerics.row_largest(x, axis)
    log_sum = numerics.log_sum_exp(numerics.minus_largest(x, largest), axis)
    residuals = {"largest": largest.squeeze(axis), "log_sum": log_sum.squeeze(axis)}
    return residuals | {"loss": loss(options, x, labels, targets, residuals)}


def loss(
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    targets: jax.Array | None,
    residuals: Values,
) -> jax.Array:
    """The loss of rows whose log-sum-exp is known."""
    x, axis = logits.astype(numerics.accumulator(options.dtype)), options.axis
    largest, log_sum = residuals["largest"], residuals["log_sum"]
    shifted = numerics.minus_largest(x, by_row(options, largest))
    if targets is not None:
        surprisals = by_row(options, log_sum) - shifted
        return by_label(labels, weighted(widened(options, targets, labels), surprisals).sum(axis))
    losses = log_sum
    # A term whose weight is 0 is left out, since it may be infinite.
    if options.smoothing < 1:
        losses -= (1 - options.smoothing) * numerics.minus_largest(
            at_label(options, x, labels), largest
        )
    if options.smoothing > 0:  # each term is weighted first, or their sum could overflow
        losses -= (shifted * (options.smoothing / shifted.shape[axis])).sum(axis)
    return by_label(labels, losses)


def backward(
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    targets: jax.Array | None,
    residuals: Values,
    dloss: jax.Array,
    dlse: jax.Array | None,
) -> jax.Array:
    """The gradient of the logits, from the cotangents of the loss and of the log-sum-exp."""
    x, axis = widened(options, logits, labels), options.axis
    shifted = numerics.minus_largest(x, by_row(options, residuals["largest"]))
    p = jnp.exp(shifted - by_row(options, residuals["log_sum"]))
    if targets is not None:
        targets = widened(options, targets, labels)
        slopes = p * numerics.row_sum(targets, axis) - targets
    else:
        others = jnp.where(is_label(options, x, labels), 0, p)
        # At the label it is p - 1, which would cancel if p is close to 1.
        on_label = options.smoothing - numerics.row_sum(others, axis)
        slopes = jnp.where(is_label(options, x, labels), on_label, others)
        slopes -= options.smoothing / x.shape[axis]
    dlogits = slopes * by_row(options, dloss)
    if dlse is not None:
        dlogits += p * by_row(options, dlse)
    return by_label(by_row(options, labels), dlogits)


PASSES = Passes(forward, backward)


def capped(logits: jax.Array, soft_cap: float | None) -> jax.Array:
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def slope_of_the_cap(logits: jax.Array, soft_cap: float) -> jax.Array:
    """1 - tanh², from the capped logits."""
    return ((soft_cap - logits) / soft_cap) * ((soft_cap + logits) / soft_cap)


def by_label(labels: jax.Array, value: jax.Array) -> jax.Array:
    """0 in an ignored row, NaN in an invalid one, and otherwise the value."""
    # A product and not a selection makes the NaN, so that the row's gradient is NaN too. It is not
    # written as a constant, which `jax_debug_nans` would report even if every label were valid.
    factor = jnp.sqrt(jnp.where(labels == INVALID, -1, 1).astype(value.dtype))
    return jnp.where(labels == IGNORED, 0, value * factor)


def weighted(weight: jax.Array, value: jax.Array) -> jax.Array:
    """Their product, which is 0 where the weight is, even if the value is infinite."""
    is_dropped = (weight == 0) & jnp.isinf(value)
    # The inner selection keeps NaN out of the weight's gradient. With the outer one, XLA writes out
    # only the product for a sum over it, and not both factors.
    return jnp.where(is_dropped, 0, weight * jnp.where(is_dropped, 0, value))


def by_row(options: Options, value: jax.Array) -> jax.Array:
    """A value for each row, shaped to broadcast with the logits."""
    return jnp.expand_dims(value, options.axis)


def widened(options: Options, array: jax.Array, labels: jax.Array) -> jax.Array:
    """An array like the logits, in the type of their sums, with zeros in the ignored rows."""
    wide = array.astype(numerics.accumulator(options.dtype))
    return jnp.where(by_row(options, labels) == IGNORED, 0, wide)


def at_label(options: Options, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The logit of each row's label, or any of the row's logits if the label is not a class."""
    index = by_row(options, jnp.maximum(labels, 0))
    found = jnp.take_along_axis(logits, index, options.axis, mode="promise_in_bounds")
    return found.squeeze(options.axis)


def is_label(options: Options, logits: jax.Array, labels: jax.Array) -> jax.Array:
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim + options.axis)
    return classes == by_row(options, labels)
