"""How a loop's variables lie in the buffers of the native code: as [*leading axes, width]."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np

from jaxlstm._loops.types import Var
from jaxlstm._loops.views import Memory
from jaxlstm._runtime import axes, int8

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An argument or a result of the native code.

    Attributes:
        dtype: What it holds. Only sequences keep types that are narrower than 32 bits.
        names: For each of the variable's axes, its name if it is independent.
        order: That in which the variable's axes lie within a row.
        summed: For a contraction's result, the axes of models that it still has to be summed over.
        is_int8_matrix: Whether the row is a whole matrix, in the layout of `_runtime/int8.py`.
    """

    variable: Var
    memory: Memory
    dtype: np.dtype
    names: tuple[str | None, ...]
    order: tuple[int, ...]
    summed: axes.Axes = ()
    is_int8_matrix: bool = False

    def to_rows(self, value: jax.Array, leading: axes.Axes) -> jax.Array:
        """`leading` are some of the variable's axes, after any further ones that `value` has."""
        if self.is_int8_matrix:
            return int8.pack(value).ravel()
        further = value.ndim - len(self.names)
        order = [*map(self.names.index, leading[further:]), *self._within_a_row]
        value = value.transpose([*range(further), *(axis + further for axis in order)])
        return value.reshape(*value.shape[: len(leading)], self.memory.width).astype(self.dtype)

    def from_rows(self, rows: Array, leading: axes.Axes) -> Array:
        """Gives the variable's axes, after those of `leading` that it lacks. NumPy gives a view."""
        within: list[int] = self._within_a_row
        shape: tuple[int, ...] = self.variable.aval.shape
        value = rows.reshape([*rows.shape[:-1], *(shape[axis] for axis in within)])
        order = [self.names.index(name) if name in self.names else -1 for name in leading] + within
        return value.transpose(np.argsort(order, kind="stable").tolist())

    def among(self, names: axes.Axes) -> axes.Axes:
        return tuple(name for name in names if name in self.names)

    @property
    def _within_a_row(self) -> list[int]:
        return [axis for axis in self.order if not self.names[axis]]
