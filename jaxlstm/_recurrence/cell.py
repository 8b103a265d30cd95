"""What a cell has to say about itself, so that the recurrence can run it.

ffi/core/cells/cell.h is the kernels' version, and explains gates, sums, c and h.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._recurrence.activations import Activation
from jaxlstm._runtime.axes import Values

Blocks = Sequence[jax.Array]  # one [..., H] for each gate, sum or peephole
# From some columns of the recurrent kernel, the function that multiplies h by them.
Multiplier = Callable[[slice], Callable[[jax.Array], jax.Array]]

# The slopes of the activations that may be saved, from their results.
_SLOPES: dict[str | None, Callable[[jax.Array], ArrayLike]] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    None: lambda y: 1,
}


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """A cell's arithmetic in plain JAX. A subclass sets the class variables and writes `step`.

    Attributes:
        name: `kName` of the same cell in C++, or None if it has no kernels.
        gates: The number of gates.
        separate_gates: How many of the last gates keep h's product as a sum of its own.
        saved_activations: For each sum, "sigmoid", "tanh" or None: what `Activate` applies to it in
            C++. `step` gets the results. If this is empty, it gets the sums.
        memory_gate: `kMemoryGate` in C++, or None if the cell leaves that out.
        activations: The call's own, for a general cell.
        clip: The call's bound on c, for a general cell.
        extras: The arguments of the call that ruled out the standard cell, for errors.
    """

    name: ClassVar[str | None]
    gates: ClassVar[int]
    separate_gates: ClassVar[int] = 0
    saved_activations: ClassVar[tuple[str | None, ...]] = ()
    memory_gate: ClassVar[int | None] = None

    activations: tuple[Activation, ...] = ()
    clip: float | None = None
    extras: tuple[str, ...] = ()

    @abc.abstractmethod
    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        """The cell's equations. Returns each gate under its letter, the new h, and the new c unless
        that is h. `peepholes` is empty if the call has none."""

    def forward(
        self, gates: Blocks, old_c: jax.Array, peepholes: Blocks
    ) -> tuple[jax.Array, jax.Array]:
        """The new c and h."""
        values = self.step(gates, old_c, peepholes)
        return values.get("c", values["h"]), values["h"]

    def peephole_terms(
        self, gates: Blocks, old_c: jax.Array, peepholes: Blocks, dsums: Blocks
    ) -> Blocks:
        """A step's part of the gradient of each peephole, in a cell that has them."""
        return []

    def make_sums(
        self, multiplier: Multiplier, bias: jax.Array
    ) -> Callable[[jax.Array, jax.Array], Blocks]:
        """The function from x's product, which includes its bias, and the old h to the sums."""
        multiply = multiplier(slice(None))
        return lambda from_x, h: self.add_products(from_x, multiply(h), bias)

    def add_products(self, from_x: jax.Array, from_h: jax.Array, bias: jax.Array) -> Blocks:
        """The sums. `from_x` includes its part of `bias`, and the rest goes to `from_h`."""
        if not self.separate_gates:
            return jnp.split(from_x + from_h, self.gates, -1)
        shared = self.gates - self.separate_gates
        of_x, of_h = (jnp.split(product, self.gates, -1) for product in (from_x, from_h))
        biases = as_blocks(bias.reshape(self.sums, -1)[self.gates :], from_h.ndim)
        return [
            *map(jnp.add, of_x[:shared], of_h[:shared]),
            *of_x[shared:],
            *map(jnp.add, of_h[shared:], biases),
        ]

    def input_part(self, sums: jax.Array) -> jax.Array:
        """From an array with a block for each sum, the blocks that x's product feeds."""
        return jax.lax.slice_in_dim(sums, 0, sums.shape[-1] // self.sums * self.gates, axis=-1)

    def recurrent_part(self, sums: jax.Array) -> jax.Array:
        """Likewise, those that h's product feeds."""
        if not self.separate_gates:
            return sums
        units = sums.shape[-1] // self.sums
        shared = (self.gates - self.separate_gates) * units
        return jnp.concatenate([sums[..., :shared], sums[..., self.gates * units :]], -1)

    def join_parts(self, of_x: jax.Array, of_h: jax.Array | None) -> jax.Array:
        """Undoes those two. `of_h` is None if the cell has no separate gates."""
        if of_h is None:
            return of_x
        shared = of_h.shape[-1] // self.gates * (self.gates - self.separate_gates)
        return jnp.concatenate([of_x, of_h[..., shared:]], -1)

    @property
    def sums(self) -> int:
        return self.gates + self.separate_gates

    def split(self, sums: jax.Array) -> Blocks:
        return jnp.split(sums, self.sums, -1)

    def activate(self, sums: Blocks) -> Blocks:
        """The gates, as `step` takes them and as the backward pass keeps them."""
        pairs = zip(self._saved, sums, strict=True)
        return [total if name is None else Activation(name)(total) for name, total in pairs]

    def pull_back(
        self, gates: Blocks, old_c: jax.Array, peepholes: Blocks, dc: jax.Array, dh: jax.Array
    ) -> tuple[Blocks, jax.Array]:
        """The cotangents of the sums and the old c, from those of the new c and h."""
        _, pull = jax.vjp(lambda gates, c: self.forward(gates, c, peepholes), gates, old_c)
        dgates, old_dc = pull((dc, dh))
        return self._times_slopes(gates, dgates), old_dc

    def push_forward(
        self,
        gates: Blocks,
        old_c: jax.Array,
        peepholes: Blocks,
        dsums: Blocks,
        old_dc: jax.Array,
        dpeepholes: Blocks,
    ) -> tuple[jax.Array, jax.Array]:
        """The tangents of the new c and h, from those of the sums, the old c and the peepholes."""
        tangents = self._times_slopes(gates, dsums), old_dc, dpeepholes
        return jax.jvp(self.forward, (gates, old_c, peepholes), tangents)[1]

    def attributes(self) -> dict[str, object]:
        """The attributes of an FFI call, as ffi/xla/cell_options.h reads them."""
        names, parameters = {}, {"clip": self.clip or math.inf}
        padded = *self.activations, *[Activation("tanh")] * 3  # the cell reads only its own
        for role, activation in zip(("gate", "candidate", "output"), padded, strict=False):
            names[f"{role}_activation"] = activation.name
            alpha, beta, *_ = *activation.parameters, 0, 0
            parameters |= {f"{role}_alpha": alpha, f"{role}_beta": beta}
        with np.errstate(over="ignore"):
            return names | {name: np.float32(number) for name, number in parameters.items()}

    @property
    def _saved(self) -> tuple[str | None, ...]:
        return self.saved_activations or (None,) * self.sums

    def _times_slopes(self, gates: Blocks, factors: Blocks) -> Blocks:
        triples = zip(self._saved, gates, factors, strict=True)
        return [factor * _SLOPES[name](gate) for name, gate, factor in triples]


def as_blocks(rows: jax.Array | None, rank: int) -> Blocks:
    """The rows of a weight of shape [n, H], if there is one, ready to meet arrays of some rank."""
    return [] if rows is None else [jnp.expand_dims(row, range(rank - 1)) for row in rows]
