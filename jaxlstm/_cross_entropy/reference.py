"""Cross-entropy in plain JAX: its definition, the `xla` implementation, and both passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options
from jaxlstm._runtime import numerics
from jaxlstm._runtime.axes import Values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def loss(options: Options, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The `xla` implementation. Its slope at the label does not cancel, as `forward`'s may."""
    return forward(options, logits, labels)["loss"]


@loss.defjvp
def _differentiate_loss(options: Options, primals: Any, tangents: Any) -> Any:
    (logits, labels), (dlogits, _) = primals, tangents
    results = forward(options, logits, labels)
    slopes = _slopes(options, logits, labels, results["largest"], results["log_sum"])
    change = numerics.row_sum(slopes * _widened(dlogits, labels), -1)[..., 0]
    return results["loss"], by_label(labels, change)


def forward(options: Options, logits: jax.Array, labels: jax.Array) -> Values:
    """Returns the loss, and the residuals: largest and log_sum."""
    x = _widened(logits, labels)
    largest = numerics.row_largest(x, -1)
    shifted = numerics.minus_largest(x, largest)
    loss = log_sum = numerics.log_sum_exp(shifted, -1)[..., 0]
    # A term whose weight is 0 is left out, since it may be infinite.
    if options.smoothing < 1:
        loss -= (1 - options.smoothing) * jnp.where(_is_label(x, labels), shifted, 0).sum(-1)
    if options.smoothing > 0:  # each term is weighted first, or their sum could overflow
        loss -= (shifted * (options.smoothing / x.shape[-1])).sum(-1)
    return {"loss": by_label(labels, loss), "largest": largest[..., 0], "log_sum": log_sum}


def backward(
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    largest: jax.Array,
    log_sum: jax.Array,
    dloss: jax.Array,
) -> Values:
    """Returns the gradient of the logits, under their name."""
    dlogits = _slopes(options, logits, labels, largest, log_sum) * dloss[..., None]
    return {"logits": by_label(labels[..., None], dlogits).astype(logits.dtype)}


def by_label(labels: jax.Array, value: jax.Array) -> jax.Array:
    """0 in an ignored row, NaN in an invalid one, and otherwise the value."""
    # A product and not a selection makes the NaN, so that the row's gradient is NaN too. It is not
    # written as a constant, which `jax_debug_nans` would report even if every label were valid.
    factor = jnp.sqrt(jnp.where(labels == INVALID, -1, 1).astype(value.dtype))
    return jnp.where(labels == IGNORED, 0, value * factor)


def _slopes(
    options: Options, logits: jax.Array, labels: jax.Array, largest: jax.Array, log_sum: jax.Array
) -> jax.Array:
    """The derivative of each row's loss in each of its logits."""
    x = _widened(logits, labels)
    log_p = numerics.minus_largest(x, largest[..., None]) - log_sum[..., None]
    others = jnp.where(_is_label(x, labels), 0, jnp.exp(log_p))
    # At the label it is p - 1, which would cancel if p is close to 1.
    slope = jnp.where(
        _is_label(x, labels), options.smoothing - numerics.row_sum(others, -1), others
    )
    return slope - options.smoothing / x.shape[-1]


def _widened(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype(numerics.accumulator(logits.dtype))
    return jnp.where(labels[..., None] == IGNORED, 0, wide)


def _is_label(x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == labels[..., None]
