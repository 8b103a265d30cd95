"""An output projection and its cross-entropy, a chunk of rows at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED
from jaxlstm._runtime import numerics


def projected_loss(
    loss_of: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    labels: jax.Array,
    chunk_size: int,
    precision: Any,
) -> jax.Array:
    """`loss_of(x @ kernel + bias, labels)`. The backward pass forms each chunk's logits again."""
    rows, wide = math.prod(labels.shape), numerics.accumulator(x.dtype)
    fewest = max(1, -(-rows // chunk_size))
    # Padding would move rows between devices, so a count that divides them is better if it is near.
    count = next((n for n in range(fewest, 2 * fewest + 1) if rows % n == 0), fewest)
    height = -(-rows // count)

    def chunks(array: jax.Array, fill: int) -> jax.Array:
        flat = array.reshape(rows, *array.shape[labels.ndim :])
        padding = [(0, height * count - rows)] + [(0, 0)] * (flat.ndim - 1)
        # A chunk takes every n-th row, so that a sharded batch shards each chunk.
        padded = jnp.pad(flat, padding, constant_values=fill)
        return padded.reshape(height, count, *flat.shape[1:]).swapaxes(0, 1)

    # Narrowed inside the loop, so that their gradients are summed in the wide type.
    wide_kernel, wide_bias = kernel.astype(wide), bias.astype(wide)

    # The loop keeps the passes apart, unless there is one chunk, whose logits XLA may then reuse.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, labels = chunk
        x = jnp.where(labels[:, None] == IGNORED, 0, x)  # or NaN there would reach the kernel
        product = jnp.matmul(
            x, wide_kernel.astype(x.dtype), precision=precision, preferred_element_type=wide
        )
        return loss_of(product + wide_bias[None], labels)

    losses = jax.lax.map(one, (chunks(x, 0), chunks(labels, IGNORED)))
    return losses.T.ravel()[:rows].reshape(labels.shape)
