"""How each primitive relates the axes of its operands to those of its results.

A signature is like the subscripts of `einsum`. Axes with one label are the same axis, and each
index along it is treated alone. An axis labelled None is *touched*: it is contracted, reduced, cut,
joined or permuted. Labels on axes of size 1 mean nothing.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence

from jaxlstm._loops.types import Equation, Var

Labels = list[Hashable | None]
Signature = list[Labels]  # for each operand, and then for each result


def of(equation: Equation) -> Signature:
    """For a primitive that translate.py has a rule for. One that is not listed is elementwise."""
    return _RULES.get(equation.primitive.name, _elementwise)(equation)


def of_contraction(equation: Equation) -> Signature:
    """For a term of a sum, whose contracted axes are summed whether they are rows or not."""
    if equation.primitive.name == "dot_general":
        return _dot_general(equation, is_summed=True)
    every = _labels(equation.invars[0])
    return [every, [axis for axis in every if axis not in equation.params["axes"]]]


def _labels(variable: Var, touched: Collection[int] = ()) -> Labels:
    return [None if axis in touched else axis for axis in range(variable.aval.ndim)]


def _all(equation: Equation, touched: Collection[int] = ()) -> Signature:
    return [_labels(variable, touched) for variable in (*equation.invars, *equation.outvars)]


def _elementwise(equation: Equation) -> Signature:
    return _all(equation)


def _side_by_side(equation: Equation) -> Signature:
    """Each result is its operand, and has nothing to do with the others."""
    each = [[(i, axis) for axis in _labels(v)] for i, v in enumerate(equation.invars)]
    return [*each, *each]  # type: ignore[list-item]


def _resized(equation: Equation) -> Signature:
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    return _all(equation, [axis for axis, size in enumerate(after) if size != before[axis]])


def _pad(equation: Equation) -> Signature:
    return _all(
        equation, [i for i, widths in enumerate(equation.params["padding_config"]) if any(widths)]
    )


def _without(axes: Sequence[int], whole: Var) -> tuple[Labels, Labels]:
    """The labels of an array of which some axes are touched, and of one that lacks those."""
    labels = _labels(whole, axes)
    return labels, [label for label in labels if label is not None]


def _reduction(equation: Equation) -> Signature:
    return list(_without(equation.params["axes"], equation.invars[0]))


def _stack(equation: Equation) -> Signature:
    whole, piece = _without([equation.params["axis"]], equation.outvars[0])
    return [piece] * len(equation.invars) + [whole]


def _unstack(equation: Equation) -> Signature:
    whole, piece = _without([equation.params["axis"]], equation.invars[0])
    return [whole] + [piece] * len(equation.outvars)


def _reshape(equation: Equation) -> Signature:
    """An axis survives if the axes before it have as many indices as they had, and so has it."""

    def extents(variable: Var) -> list[tuple[int, int]]:
        shape = variable.aval.shape
        return list(zip(itertools.accumulate(shape, operator.mul), shape, strict=True))

    before, after = extents(equation.invars[0]), extents(equation.outvars[0])
    return [
        [extent if extent in after else None for extent in before],
        [extent if extent in before else None for extent in after],
    ]


def _dot_general(equation: Equation, is_summed: bool = False) -> Signature:
    contracted, batch = equation.params["dimension_numbers"]
    sides: list[Labels] = []
    result: Labels = [("batch", i) for i in range(len(batch[0]))]
    for side, operand in enumerate(equation.invars):
        labels: Labels = [(side, axis) for axis in range(operand.aval.ndim)]
        result += [
            labels[a] for a in range(len(labels)) if a not in (*contracted[side], *batch[side])
        ]
        for i, axis in enumerate(batch[side]):
            labels[axis] = "batch", i
        for i, axis in enumerate(contracted[side]):
            labels[axis] = ("summed", i) if is_summed else None
        sides.append(labels)
    return [*sides, result]


def _int8_product(equation: Equation) -> Signature:
    rows = _labels(equation.invars[0], [equation.invars[0].aval.ndim - 1])
    return [rows, [None, None], [None], rows]


def _gather(equation: Equation) -> Signature:
    (table, indices), (result,) = equation.invars, equation.outvars
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    of_indices: Labels = [*(("index", axis) for axis in range(indices.aval.ndim - 1)), None]
    of_table = _labels(table, [a for a, size in enumerate(sizes) if size != table.aval.shape[a]])
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, axis_of_indices in pairs:
        of_table[axis] = of_indices[axis_of_indices]
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    offsets = (label for axis, label in enumerate(of_table) if axis not in dropped)
    batches = iter(of_indices)
    axes = range(result.aval.ndim)
    return [
        of_table,
        of_indices,
        [next(offsets if a in numbers.offset_dims else batches) for a in axes],
    ]


_RULES: dict[str, Callable[[Equation], Signature]] = {
    "broadcast_in_dim": lambda e: [list(e.params["broadcast_dimensions"]), _labels(e.outvars[0])],
    "transpose": lambda e: [_labels(e.invars[0]), list(e.params["permutation"])],
    "concatenate": lambda e: _all(e, [e.params["dimension"]]),
    "split": lambda e: _all(e, [e.params["axis"]]),
    "rev": lambda e: _all(e, e.params["dimensions"]),
    "optimization_barrier": _side_by_side,
    "pad": _pad,
    "stack": _stack,
    "unstack": _unstack,
    "dot_general": _dot_general,
    "jaxlstm_int8_rows": _int8_product,
    "gather": _gather,
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    **dict.fromkeys(["slice", "dynamic_slice"], _resized),
    **dict.fromkeys(
        ["reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"], _reduction
    ),
    **dict.fromkeys(["argmax", "argmin"], _reduction),
}
