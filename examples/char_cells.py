"""Two cells that have no kernel of their own, for `char_lm.py`. `jaxlstm.scan` fuses either."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxlstm

Carry = tuple[jax.Array, ...]  # its last array is h


class LayerNormLSTM(nnx.Module):
    """Normalises the gates' sums, and c on its way to the output (Ba, Kiros and Hinton, 2016)."""

    carry_arrays = 2

    def __init__(self, inputs: int, units: int, rngs: nnx.Rngs) -> None:
        self.from_x = nnx.Linear(inputs, 4 * units, use_bias=False, rngs=rngs)
        self.from_h = nnx.Linear(units, 4 * units, use_bias=False, rngs=rngs)
        self.norm_sums = nnx.LayerNorm(4 * units, rngs=rngs)
        self.norm_c = nnx.LayerNorm(units, rngs=rngs)

    def __call__(self, carry: Carry, x: jax.Array) -> tuple[Carry, jax.Array]:
        c, h = carry
        i, f, g, o = jnp.split(self.norm_sums(self.from_x(x) + self.from_h(h)), 4, -1)
        c = nnx.sigmoid(f + 1) * c + nnx.sigmoid(i) * jnp.tanh(g)
        h = nnx.sigmoid(o) * jnp.tanh(self.norm_c(c))
        return (c, h), h


class SLSTM(nnx.Module):
    """An exponential input gate, and h's weights in blocks, from xLSTM (Beck and others, 2024)."""

    carry_arrays, heads = 4, 4

    def __init__(self, inputs: int, units: int, rngs: nnx.Rngs) -> None:
        size = units // self.heads
        self.from_x = nnx.Linear(inputs, 4 * units, rngs=rngs)
        self.blocks = nnx.Param(rngs.params.normal((self.heads, size, 4 * size)) * size**-0.5)

    def __call__(self, carry: Carry, x: jax.Array) -> tuple[Carry, jax.Array]:
        c, n, m, h = carry
        by_head = h.reshape(*h.shape[:-1], self.heads, -1)
        from_h = jnp.einsum("...hd,hdn->...hn", by_head, self.blocks[...])
        sums = from_h + self.from_x(x).reshape(from_h.shape)
        i, f, z, o = (gate.reshape(h.shape) for gate in jnp.split(sums, 4, -1))
        log_forget = m + nnx.log_sigmoid(f)
        m = jnp.maximum(i, log_forget)  # which keeps both exponentials at most 1
        keep, write = jnp.exp(log_forget - m), jnp.exp(i - m)
        c, n = keep * c + write * jnp.tanh(z), keep * n + write
        h = nnx.sigmoid(o) * c / n
        return (c, n, m, h), h


CELLS = {"layer_norm": LayerNormLSTM, "slstm": SLSTM}


class Stack(nnx.Module):
    """Layers of one of those cells, with the methods of `jaxlstm.nnx.LSTM` that the model uses."""

    def __init__(
        self, cell: str, inputs: int, units: int, layers: int, implementation: str, rngs: nnx.Rngs
    ) -> None:
        widths = [inputs] + [units] * (layers - 1)
        self.cells = nnx.List(CELLS[cell](width, units, rngs) for width in widths)
        self.units, self.implementation = units, implementation

    def __call__(self, x: jax.Array) -> jax.Array:
        """From [B, T, D], the last layer's outputs."""
        xs = x.swapaxes(0, 1)
        for cell, carry in zip(self.cells, self.initialize_carry((len(x),)), strict=True):
            _, xs = jaxlstm.scan(cell, carry, xs, implementation=self.implementation)
        return xs.swapaxes(0, 1)

    def step(self, carries: list[Carry], x: jax.Array) -> tuple[list[Carry], jax.Array]:
        following = []
        for cell, carry in zip(self.cells, carries, strict=True):
            carry, x = cell(carry, x)
            following.append(carry)
        return following, x

    def initialize_carry(self, batch: tuple[int, ...] = ()) -> list[Carry]:
        return [(jnp.zeros((*batch, self.units)),) * cell.carry_arrays for cell in self.cells]
