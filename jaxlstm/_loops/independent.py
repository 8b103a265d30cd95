"""Finds the axes along which a loop is many separate loops.

An axis is followed through the body by the equations' signatures, and never matched by its size. If
nothing touches it, its indices are independent. It is then an axis of *models* if each index has
its own weights, and otherwise an axis of *rows*. `vmap` may put either anywhere.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

import jax

from jaxlstm._loops import equations, signatures
from jaxlstm._loops.buffers import Buffer
from jaxlstm._loops.loop import Loop
from jaxlstm._loops.parts import Part
from jaxlstm._loops.types import Equation, Var
from jaxlstm._runtime import axes, int8
from jaxlstm._runtime.axes import NamedArray
from jaxlstm._runtime.dispatch import typical_size

PRODUCTS = "dot_general", int8.product_p.name
Slot = tuple[Var, int]  # one axis of one value

# Up to this many heads after the rows stay within a row, which saves transposing the sequences.
_MOST_BLOCKS = 16


@dataclasses.dataclass(frozen=True)
class Independent:
    """
    Attributes:
        models, rows: The names of the axes, as `_runtime/axes.py` names mapped and batch axes.
        names: For each value, the name of each of its axes, or None for one within a row.
        touching: The equations that touch one of these axes, and so have to leave the loop.
    """

    models: axes.Axes
    rows: axes.Axes
    sizes: dict[str, int]
    names: dict[Var, tuple[str | None, ...]]
    touching: list[Equation]

    def of(self, *variables: Var) -> list[str]:
        return [name for variable in variables for name in self.names[variable] if name]

    def shape_in_a_row(self, variable: Var) -> tuple[int, ...]:
        """A value's shape with 1 for the independent axes, so the others keep their numbers."""
        pairs = zip(variable.aval.shape, self.names[variable], strict=True)
        return tuple(1 if name else size for size, name in pairs)

    def filled(self, names: axes.Axes) -> axes.Axes:
        """The native code has one axis for all the models, and one for all the rows."""
        return tuple(
            a for group in (self.models, self.rows) if set(group) & set(names) for a in group
        )

    def rows_of(
        self, buffer: Buffer, value: jax.Array, leading: axes.Axes | None = None
    ) -> NamedArray:
        """A value as its buffer has it, repeated along any of `leading` that it lacks."""
        present = buffer.among(self.models + self.rows)
        array = NamedArray(buffer.to_rows(value, present), (*present, "width"))
        names = (*(self.filled(present) if leading is None else leading), "width")
        sizes = self.sizes | {"width": buffer.memory.width}
        return NamedArray(axes.merge(array, [(name,) for name in names], sizes), names)


class _Classes:
    """Sorts the slots into classes, each of which is one axis of the loop."""

    def __init__(self, part: Part) -> None:
        self._parents: dict[Slot, Slot] = {}
        touched: list[tuple[Slot, Equation | None]] = []
        for equation in part.equations:
            touched += [(slot, equation) for slot in self._link(equation, signatures.of(equation))]
        for equation in part.contractions:
            self._link(equation, signatures.of_contraction(equation))
        for old, new in part.carries.items():
            for slot in _slots(old):
                self._join(slot, (new, slot[1]))

        # A value that has one axis twice, as h @ h.T does, relates each index to every other.
        makers = {result: equation for equation in part.equations for result in equation.outvars}
        self.variables = [*part.carries, *part.inputs, *makers]
        for variable in self.variables:
            found = self.of(variable)
            touched += [(root, makers.get(variable)) for root in found if found.count(root) > 1]
        self.touching: dict[Slot, list[Equation | None]] = collections.defaultdict(list)
        for slot, toucher in touched:
            self.touching[self.root(slot)].append(toucher)

    def root(self, slot: Slot) -> Slot:
        while (parent := self._parents.get(slot, slot)) != slot:
            self._parents[slot] = self._parents.get(parent, parent)
            slot = parent
        return slot

    def of(self, variable: Var) -> list[Slot]:
        return list(map(self.root, _slots(variable)))

    def _join(self, first: Slot, second: Slot) -> None:
        self._parents[self.root(second)] = self.root(first)

    def _link(self, equation: Equation, signature: signatures.Signature) -> list[Slot]:
        """Joins the slots that share a label, and returns those that are touched."""
        firsts: dict[Hashable, Slot] = {}
        touched = []
        for variable, labels in zip([*equation.invars, *equation.outvars], signature, strict=True):
            for slot in _slots(variable):
                if (label := labels[slot[1]]) is None:
                    touched.append(slot)
                else:
                    self._join(firsts.setdefault(label, slot), slot)
        return touched


def _slots(variable: Var) -> list[Slot]:
    return [(variable, axis) for axis, size in enumerate(variable.aval.shape) if size != 1]


def _size(slot: Slot) -> int:
    return slot[0].aval.shape[slot[1]]


def find(loop: Loop, part: Part, may_leave: Callable[[Equation], bool]) -> Independent:
    """The axes of the largest carry that no equation touches, except ones that `may_leave`."""
    classes = _Classes(part)
    sequences = [variable for variable in part.inputs if variable in loop.moving]
    anchor = max(part.carries or sequences, key=equations.size_of, default=None)
    candidates = [
        root
        for root in (classes.of(anchor) if anchor else [])
        if all(toucher and may_leave(toucher) for toucher in classes.touching[root])
    ]

    # For each product with a fixed matrix, the axes of its moving operand and of that matrix.
    operands, matrices = [], []
    for equation in part.equations:
        if equation.primitive.name in PRODUCTS and not loop.moving.issuperset(equation.invars):
            matrix, operand = sorted(equation.invars[:2], key=loop.moving.__contains__)
            operands.append(set(classes.of(operand)))
            matrices.append(set(classes.of(matrix)))
    # Vectors run along a row, so the units of an elementwise recurrence had better stay in it.
    if candidates and anchor and candidates[-1] == classes.of(anchor)[-1]:
        candidates = candidates[: None if any(candidates[-1] in o for o in operands) else -1]

    models: list[Slot] = []
    rows: list[Slot] = []
    carriers = operands or [set(classes.of(variable)) for variable in (*part.carries, *sequences)]
    for root in candidates:
        weights = [matrix for matrix in matrices if root in matrix]
        # A matrix that has every axis, as attention's memory does, belongs to one row.
        is_of_rows = len(weights) < len(matrices) and all(m.issuperset(candidates) for m in weights)
        if weights and not is_of_rows:
            models += [root] * (not rows or typical_size(_size(root)) > _MOST_BLOCKS)
        elif all(root in carrier for carrier in carriers if not carrier.isdisjoint(rows)):
            rows.append(root)  # or else something would have to be repeated along it

    names = dict(zip(models, axes.new_mapped_axes(len(models)), strict=True))
    names |= zip(rows, axes.batch_axes(len(rows)), strict=True)
    return Independent(
        tuple(names[root] for root in models),
        tuple(names[root] for root in rows),
        {name: _size(root) for root, name in names.items()},
        {
            variable: tuple(
                names.get(classes.root((variable, a))) for a in range(variable.aval.ndim)
            )
            for variable in (*loop.xs, *classes.variables, *equations.results_of(part.contractions))
        },
        [toucher for root in names for toucher in classes.touching[root] if toucher],
    )
