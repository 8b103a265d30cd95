"""The LSTM's public containers, and the one form that every implementation takes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._lstm.cell import Cell
from jaxlstm._runtime import axes
from jaxlstm._runtime.numerics import accumulator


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


for _container in (LSTMWeights, Carry):
    jax.export.register_namedtuple_serialization(
        _container, serialized_name=f"jaxlstm.{_container.__name__}"
    )

# The bits of `Operands.flags`, as in ffi/core/lstm.h.
LIVE = 1  # the step runs
RESET = 2  # the carry is zeroed on reaching the step, whether it runs or not


class Operands(NamedTuple):
    """A checked call. `c` has the accumulator's type, and every other float has that of `x`."""

    x: jax.Array
    kernel: jax.Array
    recurrent_kernel: jax.Array
    vectors: jax.Array  # the bias and then any peepholes: [4H] or [7H]
    c: jax.Array
    h: jax.Array
    flags: jax.Array | None = None  # a byte for each step of each row; None if all are just LIVE
    reverse: jax.Array | None = None  # a boolean scalar; None if `Options.reverse` gives it
    projection: jax.Array | None = None  # in plain JAX only

    def present(self) -> axes.Values:
        return {name: value for name, value in self._asdict().items() if value is not None}


WEIGHTS = ("kernel", "recurrent_kernel", "vectors")  # those that native code takes

# The axes of every array in either pass. A gradient goes by the name of its operand.
_SEQUENCES: dict[str, axes.Axes] = {  # after the batch axes and time
    "x": ("inputs",),
    "flags": (),
    "y": ("outputs",),
    "dy": ("outputs",),
    "projected": ("gates",),  # the input's part of the gates' pre-activations
    "dz": ("gates",),  # the gradient of those pre-activations
    "gates": ("gates",),  # a residual: what `Cell.advance` keeps
    "old_c": ("units",),  # a residual: the c that the step read
    "old_h": ("outputs",),
    "vector_terms": ("vectors",),  # each step's part of the gradient of `vectors`
}
_STATES: dict[str, axes.Axes] = {  # after the batch axes
    "c": ("units",),
    "h": ("outputs",),
    "final_c": ("units",),
    "final_h": ("outputs",),
    "final_dc": ("units",),
    "final_dh": ("outputs",),
}
_SHARED: dict[str, axes.Axes] = {  # by all the rows
    "kernel": ("inputs", "gates"),
    "recurrent_kernel": ("outputs", "gates"),
    "vectors": ("vectors",),
    "peephole": ("peepholes",),
    "projection": ("units", "outputs"),
    "reverse": (),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: str
    dtype: np.dtype
    batch_rank: int
    time_major: bool
    reverse: bool | None  # None if it is an operand
    precision: Any
    cell: Cell
    projected: bool
    checkpoint_every: int | None
    masking: tuple[str, ...]  # which of `seq_lengths`, `mask` and `reset` were given
    cuda_kernel: str | None  # see `cuda.force`

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_rank

    @property
    def batch_axes(self) -> axes.Axes:
        return axes.batch_axes(self.batch_rank)

    def layout(self, name: str, rows: axes.Axes) -> list[axes.Axes]:
        """The axes of the named array in groups, of which `rows` stands for the batch."""
        if name in _SHARED:
            return [(axis,) for axis in _SHARED[name]]
        if name in _STATES:
            return [rows, _STATES[name]]
        leading = [("time",), rows] if self.time_major else [rows, ("time",)]
        return leading + [(axis,) for axis in _SEQUENCES[name]]

    def axes_of(self, name: str) -> axes.Axes:
        """The axes of the named array, besides any mapped ones."""
        return tuple(axis for group in self.layout(name, self.batch_axes) for axis in group)

    def type_of(self, name: str, mapped: axes.Axes) -> axes.ArrayType:
        """The type in which the passes compute the named array."""
        is_wide = name in ("c", "final_c", "old_c", "gates", *WEIGHTS)
        dtype = accumulator(self.dtype) if is_wide else self.dtype
        return axes.ArrayType(mapped + self.axes_of(name), dtype)

    def named(self, values: axes.Values) -> axes.Arrays:
        return axes.named(values, self.axes_of)

    def with_flags_and_direction(self, operands: axes.Arrays) -> axes.Arrays:
        """Native code takes both as arrays, even if the call has neither."""
        sizes = axes.sizes(operands)
        flags = jnp.full([sizes[axis] for axis in self.axes_of("flags")], LIVE, jnp.uint8)
        return self.named({"flags": flags, "reverse": jnp.asarray(bool(self.reverse))}) | operands
