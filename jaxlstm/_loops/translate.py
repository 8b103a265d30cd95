"""Turns the core of a loop into instructions for one row."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxlstm._loops import arranging, elementwise
from jaxlstm._loops.buffers import Buffer
from jaxlstm._loops.elementwise import KINDS
from jaxlstm._loops.independent import Independent
from jaxlstm._loops.instructions import TooManyAxesError, Writer
from jaxlstm._loops.loop import Loop, Refusal
from jaxlstm._loops.parts import Part
from jaxlstm._loops.types import Equation, Var
from jaxlstm._loops.views import Storage, View
from jaxlstm._runtime import int8
from jaxlstm._runtime.dispatch import is_symbolic


def lack(equation: Equation) -> str | None:
    """Why there are no instructions for an equation, if there are none."""
    types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    for aval in types:
        name = aval.dtype.name if isinstance(aval, jax.core.ShapedArray) else str(aval)
        if name not in KINDS:
            return f"has no native instructions for {name}"
    if any(0 in aval.shape for aval in types):
        return "has an empty array"
    if equation.primitive.name == "dot_general":
        precision = equation.params["precision"]
        is_plain = precision is None or type(precision) is tuple  # a `DotAlgorithm` is a subclass
        has_rule = is_plain and all(KINDS[aval.dtype.name] == "f" for aval in types)
    else:
        has_rule = equation.primitive is int8.product_p or (
            bool(equation.invars)
            and bool(elementwise.rule_for(equation) or arranging.rule_for(equation))
        )
    return None if has_rule else "has no native instructions"


class Translation:
    """The instructions, and the buffers that they name.

    Attributes:
        carries: The core's, and then one for each of its totals. A step updates them in place.
        arguments: The sequences, and the values that do not move.
        outputs: The values that are stacked.
        sums: The results of the contractions.
    """

    def __init__(
        self, loop: Loop, part: Part, independent: Independent, after_sums: Sequence[Equation] = ()
    ) -> None:
        """`after_sums` are the equations that will read the sums."""
        self.writer, self.independent = Writer(), independent
        self.carries: list[Buffer] = []
        self.arguments: list[Buffer] = []
        self.outputs: list[Buffer] = []
        self.sums: list[Buffer] = []
        self._loop = loop
        self._views: dict[Var, View] = {}
        self._arguments: dict[tuple[object, ...], View] = {}
        self._transposed = {e.invars[0] for e in after_sums if e.primitive.name == "transpose"}

        for old in part.carries:
            self._views[old] = self._add(self.carries, old, Storage.RESULT)
        for equation in (*part.equations, *part.contractions):
            try:
                self._add_up(equation) if equation in part.contractions else self._run(equation)
            except TooManyAxesError:
                raise Refusal.of(equation, "has too many axes within a row") from None
        for variable in part.outputs:
            to = self._add(self.outputs, variable, Storage.RESULT, is_sequence=True)
            self.writer.write(elementwise.storing(variable.aval.dtype), to, self._view(variable))
        self._update_carries(part)

    def _update_carries(self, part: Part) -> None:
        w, updates = self.writer, []
        for old, new in part.carries.items():
            updates.append(
                (self._views[old], elementwise.rounded(w, self._view(new), old.aval.dtype))
            )
        for variable in part.totals:
            total = self._add(self.carries, variable, Storage.RESULT)
            updates.append((total, w.map("add", total, self._view(variable))))
        # One carry may become another, so each is read before any is overwritten.
        updates = [
            (to, w.copy(x) if x.memory.storage == Storage.RESULT else x) for to, x in updates
        ]
        for to, value in updates:
            w.write("copy", to, value)

    def _shape(self, variable: Var) -> tuple[int, ...]:
        shape = self.independent.shape_in_a_row(variable)
        if variable.aval.dtype.name not in KINDS or is_symbolic(*shape) or 0 in shape:
            raise Refusal(f"no native instruction can hold its {variable.aval.str_short()}")
        return shape

    def _add(
        self,
        buffers: list[Buffer],
        variable: Var,
        storage: Storage,
        order: Sequence[int] = (),
        is_sequence: bool = False,
    ) -> View:
        """A view of a new buffer, with its axes in the order in which they lie."""
        shape, dtype = self._shape(variable), variable.aval.dtype
        order = tuple(order or range(len(shape)))
        view = View.new([shape[axis] for axis in order], storage)
        dtype = dtype if is_sequence else elementwise.word_type(dtype)
        buffers.append(
            Buffer(variable, view.memory, dtype, self.independent.names[variable], order)
        )
        return view

    def _argument(self, variable: Var, order: Sequence[int] = ()) -> View:
        key = self._loop.aliases.get(variable, variable), self.independent.names[variable], *order
        if key not in self._arguments:
            moves = variable in self._loop.moving
            self._arguments[key] = self._add(
                self.arguments, variable, Storage.ARGUMENT, order, moves
            )
        return self._arguments[key]

    def sequence(self, variable: Var) -> Buffer:
        """The buffer of one of the xs, whether or not an instruction reads it."""
        memory = self._argument(variable).memory
        return next(buffer for buffer in self.arguments if buffer.memory is memory)

    def _view(self, variable: Var) -> View:
        if variable in self._views:
            return self._views[variable]
        literal = self._loop.known.get(self._loop.aliases.get(variable, variable))
        dtype = variable.aval.dtype
        if not self._shape(variable) and literal is not None and not isinstance(literal, jax.Array):
            number = np.asarray(literal).astype(dtype).astype(elementwise.word_type(dtype))
            return self.writer.constant(number.item())
        view = self._argument(variable)
        return (
            elementwise.loaded(self.writer, view, dtype) if variable in self._loop.moving else view
        )

    def _run(self, equation: Equation) -> None:
        results: View | Sequence[View]
        if equation.primitive.name == "dot_general":
            results = self._dot_general(equation)
        elif equation.primitive is int8.product_p:
            results = self._int8_product(equation)
        elif rule := elementwise.rule_for(equation):
            results = rule(self.writer, equation, *map(self._view, equation.invars))
        else:
            results = self._arrange(equation)
        views = [results] if isinstance(results, View) else results
        for variable, view in zip(equation.outvars, views, strict=True):
            self._views[variable] = view.broadcast(self._shape(variable))

    def _arrange(self, equation: Equation) -> View | Sequence[View]:
        rule = arranging.rule_for(equation)
        assert rule is not None
        shape = self._shape(equation.outvars[0])
        return rule(self.writer, equation, shape, *map(self._view, equation.invars))

    def _sides(self, product: Equation) -> list["_Side"]:
        contracted, batch = product.params["dimension_numbers"]
        return [
            _Side(operand, self._shape(operand), list(batch[i]), list(contracted[i]))
            for i, operand in enumerate(product.invars)
        ]

    def _dot_general(self, equation: Equation) -> View:
        left, right = sides = self._sides(equation)
        matrix, rows = sorted(sides, key=lambda side: side.variable in self._loop.moving)
        is_shared = set(self.independent.rows).isdisjoint(self.independent.of(matrix.variable))
        is_matrix = min(matrix.count(matrix.free), matrix.count(matrix.contracted)) > 1
        if matrix.variable in self._loop.moving or not is_shared or not is_matrix:
            return self._product_within_a_row(left, right)

        # The matrix is packed from whichever of two layouts it has already.
        is_transposed = max(matrix.contracted) > max(matrix.free)
        groups = matrix.batch, *[matrix.contracted, matrix.free][:: -1 if is_transposed else 1]
        stored = self._argument(matrix.variable, [axis for group in groups for axis in group])
        result = self.writer.product(
            self._grouped(rows, rows.batch, rows.free, rows.contracted),
            self.writer.reshape(stored, list(map(matrix.count, groups))),
            is_transposed,
        )
        sizes = [*rows.sizes(rows.batch + rows.free), *matrix.sizes(matrix.free)]
        order = _result_order(left, right, is_swapped=rows is right)
        return self.writer.reshape(result, sizes).transposed(np.argsort(order).tolist())

    def _int8_product(self, equation: Equation) -> View:
        x, matrix, scales = equation.invars
        if matrix in self._loop.moving or scales in self._loop.moving:
            raise Refusal.of(equation, "has other int8 weights in each step")
        depth, columns = matrix.aval.shape
        if (key := (self._loop.aliases[matrix], "int8")) not in self._arguments:
            whole = self._arguments[key] = View.new(
                [int8.packed_size(depth, columns)], Storage.ARGUMENT
            )
            buffer = Buffer(matrix, whole.memory, matrix.aval.dtype, (None, None), (0, 1))
            self.arguments.append(dataclasses.replace(buffer, is_int8_matrix=True))
        rows = self._view(x)
        lines = self.writer.lines(rows, [math.prod(rows.shape[:-1]), depth])
        result = self.writer.int8_product(lines, self._arguments[key], self._argument(scales))
        return self.writer.reshape(result, self._shape(equation.outvars[0]))

    def _grouped(self, side: "_Side", *groups: list[int]) -> View:
        """An operand with one axis for each group of its axes."""
        ordered = self._view(side.variable).transposed([axis for group in groups for axis in group])
        return self.writer.lines(ordered, list(map(side.count, groups)))

    def _product_within_a_row(self, left: "_Side", right: "_Side") -> View:
        kept = [*left.sizes(left.batch + left.free), *right.sizes(right.free)]
        shape = [*kept, *left.sizes(left.contracted)]
        batch, summed = range(len(left.batch)), range(len(kept), len(shape))
        views, start = [], len(batch)
        for side in left, right:
            ordered = self._view(side.variable).transposed(side.batch + side.free + side.contracted)
            views.append(
                ordered.broadcast(shape, [*batch, *range(start, start + len(side.free)), *summed])
            )
            start += len(side.free)
        if left.count(left.contracted) == 1:
            return self.writer.reshape(self.writer.map("mul", *views), kept)
        return self.writer.reduce("dot", summed, *views)

    def _add_up(self, contraction: Equation) -> None:
        (result,), w = contraction.outvars, self.writer
        sides = self._sides(contraction) if contraction.primitive.name == "dot_general" else []
        if sides and all(side.count(side.free) > 1 for side in sides):
            # JAX forms a weight's gradient transposed, and XLA can cancel two transposes.
            is_swapped = result in self._transposed
            total = self._add(
                self.sums, result, Storage.RESULT, _result_order(sides[0], sides[1], is_swapped)
            )
            left, right = (
                self._grouped(side, side.batch, side.contracted, side.free)
                for side in sides[:: -1 if is_swapped else 1]
            )
            w.add_up(w.reshape(total, [left.shape[0], left.shape[2], right.shape[2]]), left, right)
        else:
            term = self._product_within_a_row(*sides) if sides else self._arrange(contraction)
            assert isinstance(term, View)
            total = self._add(self.sums, result, Storage.RESULT)
            flat = 1, 1, total.memory.width
            w.add_up(w.reshape(total, flat), None, w.lines(term, flat))
        lost = set(self.independent.of(*contraction.invars)) - set(self.independent.of(result))
        summed = tuple(axis for axis in self.independent.models if axis in lost)
        self.sums[-1] = dataclasses.replace(self.sums[-1], summed=summed)


def sums_every_row(independent: Independent, contraction: Equation) -> bool:
    """Whether the native sums, which always run over all the rows, give a contraction's total."""
    kept, rows = independent.of(*contraction.outvars), set(independent.rows)
    has_rows = rows.issubset(independent.of(*contraction.invars))
    return has_rows and rows.isdisjoint(kept) and len(set(kept)) == len(kept)


@dataclasses.dataclass(frozen=True)
class _Side:
    """An operand of a `dot_general`, with its shape in a row and the roles of its axes."""

    variable: Var
    shape: tuple[int, ...]
    batch: list[int]
    contracted: list[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.batch + self.contracted]

    def sizes(self, axes: Sequence[int]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes(axes))


def _result_order(left: _Side, right: _Side, is_swapped: bool) -> list[int]:
    """The axes of a product's result, in the order that they have if its operands are swapped."""
    batch, middle = len(left.batch), len(left.batch) + len(left.free)
    free = [range(batch, middle), range(middle, middle + len(right.free))][
        :: -1 if is_swapped else 1
    ]
    return [*range(batch), *free[0], *free[1]]
