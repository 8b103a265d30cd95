"""Arrays within one row, as strided views. Slicing, transposing and broadcasting move no data."""

import dataclasses
import enum
import math
from collections.abc import Sequence

Shape = tuple[int, ...]


class Storage(enum.IntEnum):
    """As in ffi/cpu/simd/loop/program.h."""

    TILE = 0
    STEP = 1
    CHUNK = 2
    ARGUMENT = 3
    RESULT = 4


@dataclasses.dataclass(eq=False)
class Memory:
    """Room for `width` elements in each row. Scratch has no storage until it is scheduled."""

    width: int
    storage: Storage | None = None
    is_constant: bool = False


@dataclasses.dataclass(frozen=True)
class View:
    memory: Memory
    offset: int
    shape: Shape
    strides: Shape  # 0 along an axis of size 1

    @classmethod
    def new(cls, shape: Sequence[int], storage: Storage | None = None) -> "View":
        """All of a new memory, in the order of its axes."""
        strides = (math.prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape))
        return cls(Memory(math.prod(shape), storage), 0, tuple(shape), tuple(strides))

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie side by side, in order."""
        return [strides for _, strides in merged_axes([self])] in ([], [(1,)])

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(values[a] for a in order) for values in (self.shape, self.strides))
        return View(self.memory, self.offset, shape, strides)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> "View":
        """As `lax.broadcast_in_dim`. By default the axes keep their numbers."""
        strides = dict(
            zip(range(len(self.shape)) if axes is None else axes, self.strides, strict=True)
        )
        return View(
            self.memory,
            self.offset,
            tuple(shape),
            tuple(strides.get(a, 0) for a in range(len(shape))),
        )

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step * (size > 1)
        offset = self.offset + start * self.strides[axis]
        return View(self.memory, offset, tuple(shape), tuple(strides))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if that would take a copy."""
        runs, strides = merged_axes([self]), []
        left, stride = 1, 0  # of the run that is being cut into axes, from its inner end
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride * (size > 1))
            left, stride = left // size, stride * size
        return View(self.memory, self.offset, tuple(shape), tuple(reversed(strides)))


def merged_axes(
    views: Sequence[View], axes: Sequence[int] | None = None
) -> list[tuple[int, Shape]]:
    """The fewest axes that walk views of one shape in order: each one's size, and every stride."""
    merged: list[tuple[int, Shape]] = []
    for axis in range(len(views[0].shape)) if axes is None else axes:
        size, strides = views[0].shape[axis], tuple(view.strides[axis] for view in views)
        if merged and size > 1 and merged[-1][1] == tuple(stride * size for stride in strides):
            size *= merged.pop()[0]
        if size > 1:
            merged.append((size, strides))
    return merged
