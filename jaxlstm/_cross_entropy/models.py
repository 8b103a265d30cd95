"""Brings a linear cross-entropy under any `vmap` to one model at a time, with one axis of rows.

A mapped axis along which the weights and their gradients are shared joins the rows. So it costs
what a batch axis does.
"""

from collections.abc import Callable

from jaxlstm._cross_entropy.types import ROWS, WEIGHTS, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values


def for_each(
    function: Callable[[Values], Values], options: Options, operands: Arrays, results: Types
) -> Arrays:
    """Calls a function of the weights and of [rows, ...] arrays, which returns such arrays too."""
    weights, sizes = axes.select(operands, *WEIGHTS), axes.sizes(operands)
    models = axes.mapped_axes([*weights.values(), *axes.select(results, *WEIGHTS).values()])
    shared = (axis for axis in axes.mapped_axes(operands.values()) if axis not in models)
    rows = (*shared, *axes.batch_axes(options.batch_rank))

    def groups(name: str, own_models: axes.Axes) -> list[axes.Axes]:
        return [*((axis,) for axis in own_models), rows, *((axis,) for axis in ROWS[name])]

    def merged(name: str, array: NamedArray) -> NamedArray:
        own = tuple(axis for axis in models if axis in array.axes)
        return NamedArray(axes.merge(array, groups(name, own), sizes), (*own, "rows", *ROWS[name]))

    by_row = axes.select(operands, *ROWS)
    if "logits" in by_row and not set(rows) <= set(by_row["logits"].axes):
        # Merging would repeat them, as under `jacrev`, so they are formed again.
        del by_row["logits"]
    by_row = {name: merged(name, array) for name, array in by_row.items()}
    # They are cast here, within the pass, so that their gradients are not rounded to x's type.
    for name in ("kernel", "bias"):
        value = weights[name].value.astype(operands["x"].value.dtype)
        weights[name] = NamedArray(value, weights[name].axes)
    found = axes.over_mapped_axes(function, weights | by_row, options.axes_of)
    return {
        name: axes.split(array.value, groups(name, models), sizes) if name in ROWS else array
        for name, array in found.items()
    }
