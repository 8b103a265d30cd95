"""Cross-entropy in plain JAX: the definition, `xla`, and the native calls' twins."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options
from jaxlstm._runtime import numerics


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def loss(options: Options, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The `xla` implementation. Its slope at the label does not cancel, as `forward`'s may."""
    return forward(options, logits, labels)[0]


@loss.defjvp
def _differentiate_loss(options: Options, primals: Any, tangents: Any) -> Any:
    logits, labels = primals
    value, saved = forward(options, logits, labels)
    terms = _slopes(options, logits, labels, saved) * _widened(tangents[0], labels)
    return value, _by_label(labels, numerics.row_sum(terms, -1)[..., 0])


def forward(options: Options, logits: jax.Array, labels: jax.Array) -> Sequence[jax.Array]:
    """Returns the loss, and the log-sum-exp in two parts: the largest logit and the rest."""
    x = _widened(logits, labels)
    largest = numerics.row_largest(x, -1)
    shifted = numerics.minus_largest(x, largest)
    log_sum = numerics.log_sum_exp(shifted, -1)
    # A term whose weight is 0 is left out, since it may be infinite.
    loss = log_sum[..., 0]
    if options.smoothing < 1:
        loss -= (1 - options.smoothing) * jnp.where(_is_label(x, labels), shifted, 0).sum(-1)
    if options.smoothing > 0:
        loss -= options.smoothing * shifted.mean(-1)
    return _by_label(labels, loss), jnp.concatenate([largest, log_sum], axis=-1)


def backward(
    options: Options, logits: jax.Array, labels: jax.Array, saved: jax.Array, dloss: jax.Array
) -> Sequence[jax.Array]:
    dlogits = _slopes(options, logits, labels, saved) * dloss[..., None]
    return (_by_label(labels[..., None], dlogits).astype(logits.dtype),)


def _slopes(options: Options, logits: jax.Array, labels: jax.Array, saved: jax.Array) -> jax.Array:
    """The derivative of each row's loss in each of its logits."""
    x = _widened(logits, labels)
    log_p = numerics.minus_largest(x, saved[..., :1]) - saved[..., 1:]
    slope = jnp.where(_is_label(x, labels), jnp.expm1(log_p) + options.smoothing, jnp.exp(log_p))
    return slope - options.smoothing / x.shape[-1]


def _widened(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype(numerics.accumulator(logits.dtype))
    return jnp.where(labels[..., None] == IGNORED, 0, wide)


def _is_label(x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == labels[..., None]


def _by_label(labels: jax.Array, value: jax.Array) -> jax.Array:
    """A product and not a selection makes an invalid row NaN, so that its gradient is NaN too."""
    factor = jnp.where(labels == INVALID, jnp.nan, 1.0).astype(value.dtype)
    return jnp.where(labels == IGNORED, 0, value * factor)
