"""The one form in which every implementation takes a call of an LSTM or a GRU.

Both carry two arrays from step to step. `h` is the last output, in the type of x, and is what the
recurrent kernel multiplies. `memory` meets no matrix and is never rounded: it is an LSTM's c, and a
GRU's h before rounding. The C++ code calls it c.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._recurrence.cell import Cell
from jaxlstm._runtime import axes
from jaxlstm._runtime.arguments import Precision
from jaxlstm._runtime.numerics import accumulator

# The bits of `Operands.flags`, as in ffi/core/recurrence.h.
LIVE = 1  # the step runs
RESET = 2  # the carry is zeroed on reaching the step, whether it runs or not


class Operands(NamedTuple):
    """A checked call. `bias`, `peephole` and `memory` have the accumulator's type, and the other
    floats have that of `x`. The tables below give the axes.

    The matrices of a float32 call may all have one 16-bit type instead, which a short call on
    `simd` reads as it is. Everything else takes them from `Options.widened`.

    In a quantised call each int8 matrix is the `values` of a `QuantizedMatrix`, and has its scales.
    """

    x: jax.Array
    kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array
    memory: jax.Array
    h: jax.Array
    flags: jax.Array | None = None  # a byte for each step of each row; None if all are just LIVE
    reverse: jax.Array | None = None  # a boolean scalar; None if `Options.reverse` gives it
    peephole: jax.Array | None = None
    projection: jax.Array | None = None
    kernel_scales: jax.Array | None = None
    recurrent_kernel_scales: jax.Array | None = None
    projection_scales: jax.Array | None = None

    def present(self) -> axes.Values:
        return {name: value for name, value in self._asdict().items() if value is not None}


MATRICES = ("kernel", "recurrent_kernel", "projection")
WEIGHTS = ("kernel", "recurrent_kernel", "bias", "peephole", "projection")
SCALES = tuple(f"{name}_scales" for name in MATRICES)
PRIMAL_OF = {f"d{name}": name for name in ("x", "memory", "h", *WEIGHTS)}  # each operand's tangent

# The axes of every array in either pass. A gradient goes by the name of its operand. The axis
# "gates" has a block of H for each gate, and "sums" has one for each sum.
_SEQUENCES: dict[str, axes.Axes] = {  # after the batch axes and time
    "x": ("inputs",),
    "flags": (),
    "y": ("outputs",),
    "dy": ("outputs",),
    "gates": ("sums",),  # a residual: what `Cell.activate` returns
    "old_memory": ("units",),  # a residual: the memory that the step read
    "old_h": ("outputs",),
    "from_x": ("gates",),  # x times the kernel, as CUDA takes it
    "dsums": ("sums",),
    "d_from_x": ("gates",),
    "d_from_h": ("gates",),
    "peephole_terms": ("peepholes", "units"),  # each step's part of the peepholes' gradient
    "unprojected": ("units",),  # the cell's output, before a projection
    "d_projected": ("outputs",),  # the whole cotangent of the step's h, after a projection
}
_STATES: dict[str, axes.Axes] = {  # after the batch axes
    "memory": ("units",),
    "h": ("outputs",),
    "final_memory": ("units",),
    "final_h": ("outputs",),
    "final_dmemory": ("units",),
    "final_dh": ("outputs",),
    "row_dbias": ("sums",),  # each row's part of the bias's gradient
}
_SHARED: dict[str, axes.Axes] = {  # by all the rows
    "kernel": ("inputs", "gates"),
    "recurrent_kernel": ("outputs", "gates"),
    "bias": ("sums",),
    "peephole": ("peepholes", "units"),
    "projection": ("units", "outputs"),
    "reverse": (),
    "kernel_scales": ("gates",),
    "recurrent_kernel_scales": ("gates",),
    "projection_scales": ("outputs",),
}
_INT8: dict[str, axes.Axes] = {  # a matrix that is in int8
    "kernel": ("gate_groups", "unit_strips", "input_quads", "strip", "quad"),
    "recurrent_kernel": ("gate_groups", "unit_strips", "output_quads", "strip", "quad"),
    "projection": ("one_group", "output_strips", "unit_quads", "strip", "quad"),
}


def is_training(operands: axes.Arrays, results: axes.Types) -> bool:
    """Whether a pass saves residuals or reads them."""
    return "gates" in operands or "gates" in results


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: str
    dtype: np.dtype
    batch_rank: int
    time_major: bool
    reverse: bool | None  # None if it is an operand
    precision: Precision
    cell: Cell
    projected: bool
    checkpoint_every: int | None
    masking: tuple[str, ...]  # which of `seq_lengths`, `mask` and `reset` were given
    cuda_kernel: str | None  # see `cuda.force`
    int8_matrices: tuple[str, ...]  # none, all, or all but the kernel
    return_sequences: bool

    @property
    def quantized(self) -> bool:
        return bool(self.int8_matrices)

    @property
    def has_highest_precision(self) -> bool:
        return isinstance(self.precision, tuple) and jax.lax.Precision.HIGHEST in self.precision

    @property
    def outputs(self) -> tuple[str, ...]:
        """What the forward pass gives a caller. last_output.py finds a last y from the carry."""
        return (
            ("y", "final_memory", "final_h")
            if self.return_sequences
            else ("final_memory", "final_h")
        )

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_rank

    @property
    def batch_axes(self) -> axes.Axes:
        return axes.batch_axes(self.batch_rank)

    def layout(self, name: str, rows: axes.Axes) -> list[axes.Axes]:
        """The axes of the named array in groups, of which `rows` stands for the batch."""
        name = PRIMAL_OF.get(name, name)
        if name in self.int8_matrices:
            return [(axis,) for axis in _INT8[name]]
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
        is_wide = name in ("memory", "final_memory", "old_memory", "gates", "row_dbias", *WEIGHTS)
        dtype = accumulator(self.dtype) if is_wide else self.dtype
        return axes.ArrayType(mapped + self.axes_of(name), dtype)

    def attributes(self, operands: axes.Arrays) -> dict[str, object]:
        """The attributes that every FFI call has."""
        layout = {"time_major": self.time_major, "peepholes": "peephole" in operands}
        return layout | self.cell.attributes()

    def named(self, values: axes.Values) -> axes.Arrays:
        return axes.named(values, self.axes_of)

    def widened(self, operands: axes.Arrays) -> axes.Arrays:
        """The operands, with any 16-bit matrices in the call's type."""
        matrices = axes.select(operands, *(n for n in MATRICES if n not in self.int8_matrices))
        return operands | jax.tree.map(lambda matrix: matrix.astype(self.dtype), matrices)

    def with_flags_and_direction(self, operands: axes.Arrays) -> axes.Arrays:
        """Native code takes both as arrays, even if the call has neither."""
        sizes = axes.sizes(operands)
        flags = jnp.full([sizes[axis] for axis in self.axes_of("flags")], LIVE, jnp.uint8)
        return self.named({"flags": flags, "reverse": jnp.asarray(bool(self.reverse))}) | operands


# A way to run a call, which gives at least `Options.outputs`. run.py chooses one.
Route = Callable[[Options, Operands], axes.Values]
