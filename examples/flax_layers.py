"""Copies of our layers made of Flax's own RNN and Optax's loss, for `word_lm.py --flax`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxlstm


class LSTM(nnx.Module):
    """A stack of `nnx.RNN`, with the weights of a `jaxlstm.nnx.LSTM`."""

    def __init__(self, fused: jaxlstm.nnx.LSTM, layers: int, dropout: float, dtype: Any) -> None:
        self.hidden = fused.hidden_features
        self.dropout = nnx.Dropout(dropout)
        self.layers = nnx.List[nnx.RNN]()
        for index in range(layers):
            source = getattr(fused, f"layer_{index}")
            in_features = source.kernel.shape[0]
            cell = nnx.OptimizedLSTMCell(in_features, self.hidden, dtype=dtype, rngs=nnx.Rngs(0))
            cell.dense_i.kernel = source.kernel
            cell.dense_h.kernel, cell.dense_h.bias = source.recurrent_kernel, source.bias
            self.layers.append(nnx.RNN(cell, return_carry=True, rngs=False))

    def initialize_carry(self, batch: int) -> tuple:
        return tuple((jnp.zeros((batch, self.hidden)),) * 2 for _ in self.layers)

    def __call__(self, x: jax.Array, carry: tuple, return_carry: bool, **dropout: Any) -> Any:
        finals = []
        for index, layer in enumerate(self.layers):
            final, x = layer(self.dropout(x, **dropout) if index else x, initial_carry=carry[index])
            finals.append(final)
        return (tuple(finals), x) if return_carry else x


class SoftmaxOutput(nnx.Module):
    """A dense layer and Optax's loss, with the weights of a `jaxlstm.nnx.SoftmaxOutput`."""

    def __init__(self, fused: jaxlstm.nnx.SoftmaxOutput, dtype: Any) -> None:
        self.embedding, self.kernel, self.bias = fused.embedding, fused.kernel, fused.bias
        self.dtype = dtype

    def loss(self, x: jax.Array, labels: jax.Array, ignore_index: int, reduction: str) -> jax.Array:
        assert self.bias is not None
        table: Any = self.embedding.embedding[...].T if self.embedding else self.kernel
        x, kernel = x.astype(self.dtype), table[...].astype(self.dtype)
        logits = jnp.matmul(x, kernel, preferred_element_type=jnp.float32) + self.bias[...]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return getattr(jnp, reduction)(losses, where=labels != ignore_index)
