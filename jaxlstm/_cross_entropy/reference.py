"""Cross-entropy in plain JAX: the definition, `xla`, and the native calls' twins."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxlstm import _numerics
from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options


def forward(options: Options, logits: jax.Array, labels: jax.Array) -> Sequence[jax.Array]:
    """Returns the loss, and the log-sum-exp in two parts: the largest logit and the rest."""
    x = _widened(logits, labels)
    shifted = _numerics.minus_largest(x, -1)
    log_sum = jnp.log1p(_numerics.sum_of_others(shifted, -1))
    # A term whose weight is 0 is left out, since it may be infinite.
    loss = log_sum[..., 0]
    if options.smoothing < 1:
        loss -= (1 - options.smoothing) * jnp.where(_is_label(x, labels), shifted, 0).sum(-1)
    if options.smoothing > 0:
        loss -= options.smoothing * shifted.mean(-1)
    saved = jnp.concatenate([x.max(-1, keepdims=True), log_sum], axis=-1)
    return _by_label(labels, loss), saved


def backward(
    options: Options, logits: jax.Array, labels: jax.Array, saved: jax.Array, dloss: jax.Array
) -> Sequence[jax.Array]:
    x = _widened(logits, labels)
    log_p = x - saved[..., :1] - saved[..., 1:]
    slope = jnp.where(_is_label(x, labels), jnp.expm1(log_p) + options.smoothing, jnp.exp(log_p))
    dlogits = (slope - options.smoothing / x.shape[-1]) * dloss[..., None]
    return (_by_label(labels[..., None], dlogits).astype(logits.dtype),)


def _widened(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype(_numerics.accumulator(logits.dtype))
    return jnp.where(labels[..., None] == IGNORED, 0, wide)


def _is_label(x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == labels[..., None]


def _by_label(labels: jax.Array, value: jax.Array) -> jax.Array:
    """A product and not a selection makes an invalid row NaN, so that its gradient is NaN too."""
    factor = jnp.where(labels == INVALID, jnp.nan, 1.0).astype(value.dtype)
    return jnp.where(labels == IGNORED, 0, value * factor)
