"""What the mapped axes of a cross-entropy stand for, and how a linear one joins axes into rows.

Only an axis along which the kernel or its gradient differs makes separate *models*. Along any
other, the examples share the matrix products, even if each has its own bias or class weights.
"""

import dataclasses

import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED, ROWS, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Axes, NamedArray, Sizes, Types

(ROW_AXIS,) = axes.batch_axes(1)


def mapped_in(operands: Arrays, results: Types, *names: str) -> Axes:
    """The mapped axes of the named operands and of their gradients."""
    sides = axes.select(operands, *names), axes.select(results, *names)
    return axes.mapped_axes([*sides[0].values(), *sides[1].values()])


def sharing(operands: Arrays, results: Types, *names: str) -> Axes:
    """The mapped axes along which the named operands, and their gradients, are all shared."""
    differing = mapped_in(operands, results, *names)
    return tuple(axis for axis in axes.mapped_axes(operands.values()) if axis not in differing)


def sharing_a_product(operands: Arrays, results: Types) -> Axes:
    """The mapped axes along which one product of x and the kernel serves every example."""
    rows = "x" if "x" in operands else "logits"
    return sharing(operands, axes.select(results, "kernel"), rows, "kernel")


def without_ignored(array: NamedArray, labels: NamedArray, also: Axes = ()) -> NamedArray:
    """Zeroes each row that is ignored by all the examples that share it.

    The array first gains those of the mapped axes in `also` that the labels have.
    """
    kept = tuple(axis for axis in labels.axes if axis in array.axes + also)
    shared = [i for i, axis in enumerate(labels.axes) if axis not in kept]
    is_ignored = NamedArray((labels.value == IGNORED).all(shared), kept)
    unmapped = (axis for axis in array.axes if not axes.is_mapped(axis))
    names = (*axes.mapped_axes([array, is_ignored]), *unmapped)
    zeroed = jnp.where(axes.expanded(is_ignored, names), 0, axes.expanded(array, names))
    return NamedArray(zeroed, names)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some axes, joined into one that is called ROW_AXIS. Other mapped axes stay in front of it."""

    joined: Axes
    sizes: Sizes

    def merge(self, name: str, array: NamedArray) -> NamedArray:
        apart = tuple(axis for axis in axes.mapped_axes([array]) if axis not in self.joined)
        value = axes.merge(array, self._groups(apart, name), self.sizes)
        return NamedArray(value, (*apart, ROW_AXIS, *ROWS[name]))

    def split(self, name: str, array: NamedArray) -> NamedArray:
        return axes.split(array.value, self._groups(axes.mapped_axes([array]), name), self.sizes)

    def _groups(self, apart: Axes, name: str) -> list[Axes]:
        return [*((axis,) for axis in apart), self.joined, *((axis,) for axis in ROWS[name])]


def rounded_weights(options: Options, operands: Arrays) -> Arrays:
    """The kernel and the bias in the type of x.

    They are cast within a pass, so that their gradients are not rounded to that type.
    """
    return {name: operands[name].astype(options.x_dtype) for name in ("kernel", "bias")}
