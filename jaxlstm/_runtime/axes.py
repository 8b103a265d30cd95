"""Arrays that carry the names of their axes. Every op passes its operands as a dict of these.

Arrays that share an axis name share that axis. Two kinds of name mean something to the runtime:

- Batch axes, from `batch_axes`, are the leading axes that the user's input had.
- Mapped axes are added by `vmap`, in front, to the operands that it maps and to every result. An
  operand that lacks a mapped axis is shared along it, and is never copied.

A result that lacks a batch axis or a mapped axis is a sum over it, as a weight's gradient is.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._runtime.numerics import accumulator

Axes = tuple[str, ...]
Item = TypeVar("Item")

_BATCH, _MAPPED = "batch", "mapped"
_SLOW_TO_SUM = 1 << 14  # elements in each term: see `sum_examples_on_cpu`


class ArrayType(NamedTuple):
    """An array that is yet to be computed. Its sizes are those of the operands' axes."""

    axes: Axes
    dtype: np.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NamedArray:
    value: jax.Array
    axes: Axes = dataclasses.field(metadata={"static": True})

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.axes, self.value.dtype)

    def astype(self, dtype: DTypeLike) -> "NamedArray":
        return NamedArray(self.value.astype(dtype), self.axes)


Arrays = dict[str, NamedArray]
Types = Mapping[str, ArrayType]
Values = dict[str, jax.Array]
Sizes = Mapping[str, int]  # here and elsewhere, a symbolic size of `jax.export` passes for an int


def batch_axes(count: int) -> Axes:
    return tuple(f"{_BATCH}{i}" for i in range(count))


def new_mapped_axes(count: int) -> Axes:
    return tuple(f"{_MAPPED}{i}" for i in reversed(range(count)))


def is_mapped(axis: str) -> bool:
    return axis.startswith(_MAPPED)


def is_batch_or_mapped(axis: str) -> bool:
    return axis.startswith((_BATCH, _MAPPED))


def mapped_axes(arrays: Iterable[NamedArray | ArrayType]) -> Axes:
    """The mapped axes that any of the arrays has, outermost first."""
    found = {axis for array in arrays for axis in array.axes if is_mapped(axis)}
    return tuple(sorted(found, key=_depth, reverse=True))


def _depth(mapped_axis: str) -> int:
    return int(mapped_axis.removeprefix(_MAPPED))


def add_mapped_axis(arrays: Arrays, positions: Sequence[int | None]) -> tuple[str, Arrays]:
    """For a batching rule: names the axis that `vmap` maps, and moves it to the front.

    `positions` says where that axis is in each leaf of `arrays`. Returns its name, and the arrays.
    """
    # Some of an op's operands may lack the lower numbers, so a count could give a name twice.
    axis = f"{_MAPPED}{max(map(_depth, mapped_axes(arrays.values())), default=-1) + 1}"
    return axis, {
        name: array
        if position is None
        else NamedArray(jnp.moveaxis(array.value, position, 0), (axis, *array.axes))
        for (name, array), position in zip(sorted(arrays.items()), positions, strict=True)
    }


def select(arrays: Mapping[str, Item], *names: str) -> dict[str, Item]:
    """Those of the named arrays, or types, that are present."""
    return {name: arrays[name] for name in names if name in arrays}


def named(values: Values, axes_of: Callable[[str], Axes]) -> Arrays:
    return {name: NamedArray(value, axes_of(name)) for name, value in values.items()}


def values(arrays: Arrays) -> Values:
    return {name: array.value for name, array in arrays.items()}


def sizes(arrays: Arrays) -> Sizes:
    """The size of every axis that the arrays have."""
    return {
        axis: size
        for array in arrays.values()
        for axis, size in zip(array.axes, array.value.shape, strict=True)
    }


def count(axes: Iterable[str], sizes: Sizes) -> int:
    """How many indices the axes have together."""
    return math.prod(sizes[axis] for axis in axes)


def over_mapped_axes(
    function: Callable[[Values], Values], arrays: Arrays, axes_of: Callable[[str], Axes]
) -> Arrays:
    """Applies a function that knows of no mapped axes. Each result gets all of them.

    `axes_of` gives the other axes of a result, from its name.
    """
    mapped = mapped_axes(arrays.values())
    for depth, axis in reversed(list(enumerate(mapped))):
        # The maps around this one have taken their axes away.
        left = {name: [a for a in arrays[name].axes if a not in mapped[:depth]] for name in arrays}
        positions = {
            name: axes.index(axis) if axis in axes else None for name, axes in left.items()
        }
        function = jax.vmap(function, (positions,))
    return named(function(values(arrays)), lambda name: mapped + axes_of(name))


def merge(array: NamedArray, groups: Sequence[Axes], sizes: Sizes) -> jax.Array:
    """The array with one axis for each group of axes. It is repeated along any that it lacks."""
    order = _flatten(groups)
    present = [axis for axis in order if axis in array.axes]
    whole = jax.lax.broadcast_in_dim(
        array.value.transpose([array.axes.index(axis) for axis in present]),
        [sizes[axis] for axis in order],
        [order.index(axis) for axis in present],
    )
    return whole.reshape(merged_shape(groups, sizes))


def broadcast(array: NamedArray, names: Axes, sizes: Sizes) -> NamedArray:
    """The array with these axes. It is repeated along any that it lacks."""
    return NamedArray(merge(array, [(axis,) for axis in names], sizes), names)


def expanded(array: NamedArray, names: Axes) -> jax.Array:
    """The array with an axis of size 1 for each name that it lacks. Its own are in that order."""
    return jnp.expand_dims(array.value, [i for i, a in enumerate(names) if a not in array.axes])


def merged_shape(groups: Sequence[Axes], sizes: Sizes) -> tuple[int, ...]:
    return tuple(count(group, sizes) for group in groups)


def split(value: jax.Array, groups: Sequence[Axes], sizes: Sizes) -> NamedArray:
    """Undoes `merge`."""
    order = _flatten(groups)
    return NamedArray(value.reshape([sizes[axis] for axis in order]), order)


def to_type(array: NamedArray, wanted: ArrayType) -> NamedArray:
    """Sums over the axes that are not wanted, and then puts the rest in order and casts."""
    value, kept = array.value, [axis for axis in array.axes if axis in wanted.axes]
    if summed := [i for i, axis in enumerate(array.axes) if axis not in wanted.axes]:
        value = value.sum(summed, accumulator(value.dtype))
    ordered = value.transpose([kept.index(axis) for axis in wanted.axes])
    return NamedArray(ordered.astype(wanted.dtype), wanted.axes)


def sum_examples_on_cpu(array: NamedArray, wanted: ArrayType) -> NamedArray:
    """Does the part of `to_type` at which XLA is slow on a CPU.

    It sums large arrays along a leading axis 10 to 30 times more slowly than it multiplies them by
    a vector of ones.
    """
    while array.axes and is_mapped(array.axes[0]) and array.axes[0] not in wanted.axes:
        value, rest = array.value, math.prod(array.value.shape[1:])
        if value.dtype != jnp.float32 or not isinstance(rest, int) or rest < _SLOW_TO_SUM:
            break
        ones = jnp.ones(value.shape[:1], value.dtype)
        array = NamedArray(jnp.tensordot(ones, value, 1, precision="highest"), array.axes[1:])
    return array


def contract(
    left: NamedArray, right: NamedArray, wanted: ArrayType, precision: jax.lax.PrecisionLike
) -> NamedArray:
    """The product of two arrays, summed over every axis that is not wanted."""
    axes = wanted.axes

    def without_lone_sums(array: NamedArray, other: NamedArray) -> NamedArray:
        needed = tuple(axis for axis in array.axes if axis in axes or axis in other.axes)
        return to_type(array, ArrayType(needed, array.value.dtype))

    def positions(names: Sequence[str]) -> tuple[list[int], list[int]]:
        return [left.axes.index(a) for a in names], [right.axes.index(a) for a in names]

    left, right = without_lone_sums(left, right), without_lone_sums(right, left)
    both = [axis for axis in left.axes if axis in right.axes]
    kept = [axis for axis in both if axis in axes]
    product = jax.lax.dot_general(
        left.value,
        right.value,
        (positions([axis for axis in both if axis not in axes]), positions(kept)),
        precision=precision,
        preferred_element_type=wanted.dtype,
    )
    unshared = (axis for axis in left.axes + right.axes if axis not in both)
    return to_type(NamedArray(product, (*kept, *unshared)), wanted)


def _flatten(groups: Sequence[Axes]) -> Axes:
    return tuple(axis for group in groups for axis in group)
