"""What the recurrence needs to know of an LSTM or a GRU. Any other cell is a `jaxlstm.scan`.

A step has four *sums* of products and biases for each unit. An LSTM's are those of its gates i, f,
g and o. A GRU has three gates, but the last is *separate*: r scales h's part of n, so that part
is a sum of its own. ffi/core/cells/cell.h is the kernels' version.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._recurrence.activations import Activation
from jaxlstm._runtime.axes import Values

SUMS = 4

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
    """A cell's arithmetic in plain JAX. The methods here are those of a cell with no separate gate.

    Attributes:
        name: `kName` of the same cell in C++, or None if it has no kernels.
        gates: The number of gates.
        saved_activations: For each sum, "sigmoid", "tanh" or None: what `Activate` applies to it in
            C++. `step` gets the results, and the backward pass keeps them.
        memory_gate: `kMemoryGate` in C++, or None if the cell leaves that out.
        activations: The call's own, for a general cell.
        clip: The call's bound on the memory, for a general cell.
        extras: The arguments of the call that ruled out the standard cell, for errors.
    """

    name: ClassVar[str | None]
    gates: ClassVar[int]
    saved_activations: ClassVar[tuple[str | None, ...]] = (None,) * SUMS
    memory_gate: ClassVar[int | None] = None

    activations: tuple[Activation, ...] = ()
    clip: float | None = None
    extras: tuple[str, ...] = ()

    @abc.abstractmethod
    def step(self, gates: Blocks, old_memory: jax.Array, peepholes: Blocks) -> Values:
        """The cell's equations. Returns each gate under its letter, the new h, and an LSTM's
        new c. `peepholes` is empty if the call has none."""

    def forward(
        self, gates: Blocks, old_memory: jax.Array, peepholes: Blocks
    ) -> tuple[jax.Array, jax.Array]:
        """The new memory and h."""
        values = self.step(gates, old_memory, peepholes)
        return values.get("c", values["h"]), values["h"]

    def peephole_terms(
        self, gates: Blocks, old_memory: jax.Array, peepholes: Blocks, dsums: Blocks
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
        return self.split(from_x + from_h)

    def input_part(self, sums: jax.Array) -> jax.Array:
        """From an array with a block for each sum, the blocks that x's product feeds."""
        return sums

    def recurrent_part(self, sums: jax.Array) -> jax.Array:
        """Likewise, those that h's product feeds."""
        return sums

    @property
    def has_separate_gate(self) -> bool:
        return self.gates < SUMS

    def split(self, sums: jax.Array) -> Blocks:
        return jnp.split(sums, SUMS, -1)

    def activate(self, sums: Blocks) -> Blocks:
        """The gates, as `step` takes them and as the backward pass keeps them."""
        pairs = zip(self.saved_activations, sums, strict=True)
        return [total if name is None else Activation(name)(total) for name, total in pairs]

    def pull_back(
        self,
        gates: Blocks,
        old_memory: jax.Array,
        peepholes: Blocks,
        dmemory: jax.Array,
        dh: jax.Array,
    ) -> tuple[Blocks, jax.Array]:
        """The cotangents of the sums and the old memory, from those of the new memory and h."""
        _, pull = jax.vjp(functools.partial(self.forward, peepholes=peepholes), gates, old_memory)
        dgates, old_dmemory = pull((dmemory, dh))
        return self._times_slopes(gates, dgates), old_dmemory

    def push_forward(
        self,
        gates: Blocks,
        old_memory: jax.Array,
        peepholes: Blocks,
        dsums: Blocks,
        old_dmemory: jax.Array,
        dpeepholes: Blocks,
    ) -> tuple[jax.Array, jax.Array]:
        """The new memory's and h's tangents, from those of the sums, old memory and peepholes."""
        tangents = self._times_slopes(gates, dsums), old_dmemory, dpeepholes
        return jax.jvp(self.forward, (gates, old_memory, peepholes), tangents)[1]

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

    def _times_slopes(self, gates: Blocks, factors: Blocks) -> Blocks:
        triples = zip(self.saved_activations, gates, factors, strict=True)
        return [factor * _SLOPES[name](gate) for name, gate, factor in triples]


def as_blocks(rows: jax.Array | None, rank: int) -> Blocks:
    """The rows of a weight of shape [n, H], if there is one, ready to meet arrays of some rank."""
    return [] if rows is None else [jnp.expand_dims(row, range(rank - 1)) for row in rows]
