"""Writes the instructions that compute views from other views.

ffi/cpu/simd/loop/kernels.h is the other side, and says what each operation does.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlstm._loops.views import Memory, Shape, Storage, View, merged_axes

PRODUCTS = ("product", "transposed_product", "int8_product")
SUMS = ("sum_of_outer_products", "sum_of_rows")

# An instruction walks two axes. Any others are unrolled, into at most this many instructions.
_MOST_UNROLLED = 64

Axis = tuple[int, Shape]  # its size, and its stride in each operand


class TooManyAxesError(Exception):
    """An operation cannot be written in a few instructions."""


class Place(NamedTuple):
    memory: Memory
    offset: int
    outer_stride: int = 0
    inner_stride: int = 1


@dataclasses.dataclass(eq=False)
class Instruction:
    operation: str
    outer: int
    inner: int
    to: Place
    sources: tuple[Place, ...]
    depth: int = 1
    stride: int = 0


class Writer:
    """A list of instructions, in which each element of scratch is written once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants = Memory(1, Storage.ARGUMENT, is_constant=True)
        self.words = [0]  # the constants' bits
        self._results: dict[tuple[object, ...], View] = {}  # so that nothing is computed twice

    def constant(self, value: float | int) -> View:
        """A scalar, which is a float32 or an int32 as its Python type says."""
        word = int(np.float32(value).view(np.int32)) if isinstance(value, float) else int(value)
        if word not in self.words:
            self.words.append(word)
            self.constants.width += 1
        return View(self.constants, self.words.index(word), (), ())

    def map(self, operation: str, *operands: View | float | int) -> View:
        """An elementwise operation, on scalars and views of one rank that broadcast."""
        views = [x if isinstance(x, View) else self.constant(x) for x in operands]
        shape = np.broadcast_shapes(*(view.shape for view in views))
        views = [view.broadcast(shape) for view in views]
        # Where every operand repeats, one result will do.
        for axis in range(len(shape)):
            if not any(view.strides[axis] for view in views):
                views = [view.sliced(axis, 0, 1) for view in views]
        if (key := (operation, *views)) not in self._results:
            self._results[key] = View.new(views[0].shape)
            self.write(operation, self._results[key], *views)
        return self._results[key].broadcast(shape)

    def write(self, operation: str, to: View, *sources: View) -> None:
        """An elementwise operation into a given view. Only `copy` takes one that has gaps."""
        *others, inner = merged_axes([to, *sources]) or [(1, (1,) * (len(sources) + 1))]
        gaps = [stride not in (0, 1) for stride in inner[1][1:]]
        if operation != "copy" and any(gaps):
            pairs = zip(sources, gaps, strict=True)
            return self.write(operation, to, *(self.copy(x) if gap else x for x, gap in pairs))
        self._unroll(operation, [to, *sources], inner, others)

    def copy(self, view: View) -> View:
        self.write("copy", to := View.new(view.shape), view)
        return to

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return view.reshaped(shape) or self.reshape(self.copy(view), shape)

    def lines(self, view: View, shape: Sequence[int]) -> View:
        """Reshapes it so that its last axis is dense, as a product's operands must be."""
        view = self.reshape(view, shape)
        return view if view.strides[-1] == 1 or view.shape[-1] == 1 else self.copy(view)

    def concatenate(self, views: Sequence[View], axis: int) -> View:
        sizes = [view.shape[axis] for view in views]
        whole = View.new([*views[0].shape[:axis], sum(sizes), *views[0].shape[axis + 1 :]])
        for view, start in zip(views, itertools.accumulate(sizes, initial=0), strict=False):
            self.write("copy", whole.sliced(axis, start, view.shape[axis]), view)
        return whole

    def reduce(self, operation: str, axes: Sequence[int], *sources: View) -> View:
        """ "dot" of two views of one shape, or another reduction of one. The axes go."""
        kept = [axis for axis in range(len(sources[0].shape)) if axis not in axes]
        result = View.new([sources[0].shape[axis] for axis in kept])
        views = [result.broadcast(sources[0].shape, kept), *sources]
        others, reduced = merged_axes(views, kept), merged_axes(views, axes)
        (line, *more) = reduced or [(1, (0,) * len(views))]
        if not more and set(line[1]) <= {0, 1}:
            self._unroll(f"{operation}_inner", views, line, others)
        elif not more and operation == "dot" and others and set(others[-1][1]) <= {0, 1}:
            self._unroll("dot_outer", views, others[-1], others[:-1], outer=line)
        else:
            copies = (self.copy(source.transposed([*kept, *axes])) for source in sources)
            return self.reduce(operation, range(len(kept), len(views[0].shape)), *copies)
        return result

    def look_up(self, first: View, index: View, entries: int, stride: int) -> View:
        """The entry that each index picks, of `entries` that start at `first`."""
        views = [result := View.new(first.shape), first, index]
        others = merged_axes(views)
        inner = others.pop() if others and others[-1][1][2] == 0 else (1, (1, 1, 0))
        self._unroll("look_up", views, inner, others, depth=entries, stride=stride)
        return result

    def product(self, rows: View, matrix: View, is_transposed: bool) -> View:
        """[blocks, lines, K] times [blocks, K, N], or times the transpose of [blocks, N, K]."""
        blocks, lines, depth = rows.shape
        result = View.new([blocks, lines, matrix.shape[1 if is_transposed else 2]])
        operation = PRODUCTS[is_transposed]
        self._by_block(operation, lines, result.shape[2], depth, result, rows, matrix)
        return result

    def int8_product(self, lines: View, matrix: View, scales: View) -> View:
        """[lines, K] times a matrix as `int8.pack` gives it, which has a scale for each column."""
        (count, depth), (columns,) = lines.shape, scales.shape
        result = View.new([count, columns])
        to, *sources = (
            Place(v.memory, v.offset, v.strides[0]) for v in (result, lines, matrix, scales)
        )
        self.instructions.append(
            Instruction("int8_product", count, columns, to, tuple(sources), depth)
        )
        return result

    def add_up(self, total: View, left: View | None, right: View) -> None:
        """Sums the outer products of [blocks, lines, K] and [blocks, lines, N], or the latter."""
        _, lines, columns = right.shape
        depth = 1 if left is None else left.shape[2]
        self._by_block(SUMS[left is None], lines, columns, depth, total, left or right, right)

    def _by_block(self, operation: str, outer: int, inner: int, depth: int, *views: View) -> None:
        if views[0].shape[0] > _MOST_UNROLLED:
            raise TooManyAxesError
        for block in range(views[0].shape[0]):
            to, *sources = (
                Place(view.memory, view.offset + block * view.strides[0], view.strides[1])
                for view in views
            )
            self.instructions.append(
                Instruction(operation, outer, inner, to, tuple(sources), depth)
            )

    def _unroll(
        self,
        operation: str,
        views: Sequence[View],
        inner: Axis,
        others: Sequence[Axis],
        outer: Axis | None = None,
        **entries: int,
    ) -> None:
        unrolled = sorted(others)
        outer = outer or (unrolled.pop() if unrolled else (1, (0,) * len(views)))
        if math.prod(size for size, _ in unrolled) > _MOST_UNROLLED:
            raise TooManyAxesError
        for index in itertools.product(*(range(size) for size, _ in unrolled)):
            places = []
            for k, view in enumerate(views):
                offset = sum(
                    i * strides[k] for i, (_, strides) in zip(index, unrolled, strict=True)
                )
                places.append(Place(view.memory, view.offset + offset, outer[1][k], inner[1][k]))
            self.instructions.append(
                Instruction(operation, outer[0], inner[0], places[0], tuple(places[1:]), **entries)
            )
