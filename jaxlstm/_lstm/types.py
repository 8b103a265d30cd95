"""The LSTM's public containers, and the one form that every implementation takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlstm._lstm.cell import Cell
from jaxlstm._runtime import sharding


class LSTMWeights(NamedTuple):
    """The weights of one layer and direction. The gates lie side by side as i, f, g, o.

    Attributes:
        kernel: [D, 4H], applied to the input.
        recurrent_kernel: [H, 4H], applied to h; [P, 4H] if there is a projection.
        bias: [4H], or None.
        peephole: [3, H], or None: how the i and f gates read the old c, and the o gate the new.
        projection: [H, P], or None. It is applied to the cell's output to give h.
    """

    kernel: Any
    recurrent_kernel: Any
    bias: Any = None
    peephole: Any = None
    projection: Any = None


class Carry(NamedTuple):
    """The state between steps, in Flax's order.

    Attributes:
        c: [*batch, H], the cell state. It is float32 when the input has 16 bits.
        h: [*batch, H], the last output, in the input's type; [*batch, P] if it is projected.
    """

    c: jax.Array
    h: jax.Array


# The bits of `Operands.flags`, as in ffi/core/lstm.h.
LIVE = 1  # the step runs
RESET = 2  # the carry is zeroed on reaching the step, whether it runs or not


class Operands(NamedTuple):
    """A checked call. `c` has the accumulator's type, and every other float has that of `x`."""

    x: jax.Array  # [*batch, T, D] or [T, *batch, D]
    kernel: jax.Array
    recurrent_kernel: jax.Array
    vectors: jax.Array  # the bias and then any peepholes: [4H] or [7H]
    c: jax.Array
    h: jax.Array
    flags: Any  # uint8 with x's shape less D; None, in plain JAX only, if all are just LIVE
    reverse: Any  # a boolean scalar; in plain JAX it may be a Python bool
    projection: Any = None  # in plain JAX only

    @classmethod
    def split(cls, args: Sequence[Any]) -> tuple["Operands", Sequence[Any]]:
        """A native call's arguments start with every operand but the projection."""
        count = len(cls._fields) - 1
        return cls(*args[:count]), args[count:]


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: str
    dtype: np.dtype
    batch_rank: int
    time_major: bool
    precision: Any
    cell: Cell
    projected: bool
    single_step: bool
    masking: tuple[str, ...]  # which of `seq_lengths`, `mask` and `reset` were given
    cuda_kernel: str | None  # see `cuda.force`
    input_gradient: bool = True  # whether the backward pass has to form dx

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_rank

    def sequence_axes(self, *last: str) -> sharding.Axes:
        batch = sharding.batch_axes(self.batch_rank)
        return ("time", *batch, *last) if self.time_major else (*batch, "time", *last)

    def operand_axes(self) -> list[sharding.Axes]:
        """Those of every operand but the projection."""
        state = (*sharding.batch_axes(self.batch_rank), "units")
        weights = [("inputs", "gates"), ("units", "gates"), ("vectors",)]
        return [self.sequence_axes("inputs"), *weights, state, state, self.sequence_axes(), ()]
