"""An output projection and its cross-entropy, a chunk of rows at a time.

Both passes take x, the kernel, the bias and the labels, with any mapped axes. A mapped axis along
which the weights are shared joins the rows, so that a chunk is no larger under `vmap`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.types import IGNORED, ROWS, WEIGHTS, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic

Pass = Callable[..., Values]  # of the cross-entropy: `reference.forward`, or the like

# Differentiating a loop would store the logits of all its chunks, so each forms them again. The
# loop keeps the passes apart, unless there is one chunk, whose logits XLA may then reuse.
_without_storing = functools.partial(jax.checkpoint, prevent_cse=False)


def forward(loss_forward: Pass, options: Options, operands: Arrays, results: Types) -> Arrays:
    """What `loss_forward` returns for the logits, `x @ kernel + bias`."""

    def one_model(weights: Values, chunks: Values) -> Values:
        def one_chunk(chunk: Values) -> Values:
            return loss_forward(options, _logits(options, weights | chunk), chunk["labels"])

        return jax.lax.map(_without_storing(one_chunk), chunks)

    return _in_chunks(one_model, options, operands, results)


def backward(loss_backward: Pass, options: Options, operands: Arrays, wanted: Types) -> Arrays:
    """The wanted gradients. `operands` also has the residuals, and dloss."""

    def one_model(weights: Values, chunks: Values) -> Values:
        def one_chunk(totals: Values, chunk: Values) -> tuple[Values, Values]:
            given = weights | chunk
            logits, pull_back = jax.vjp(
                lambda varied: _logits(options, given | varied), axes.select(given, *wanted)
            )
            rest = axes.select(chunk, "labels", "largest", "log_sum", "dloss")
            (found,) = pull_back(loss_backward(options, logits, **rest)["logits"])
            return {name: totals[name] + found[name] for name in totals}, axes.select(found, "x")

        zeros = jax.tree.map(jnp.zeros_like, axes.select(weights, *wanted))
        totals, by_row = jax.lax.scan(_without_storing(one_chunk), zeros, chunks)
        return totals | by_row

    return _in_chunks(one_model, options, operands, wanted)


def _logits(options: Options, given: Values) -> jax.Array:
    # A NaN in an ignored row must not reach the kernel's gradient.
    x = jnp.where(given["labels"][:, None] == IGNORED, 0, given["x"])
    kernel = given["kernel"].astype(x.dtype)
    product = jnp.matmul(
        x, kernel, precision=options.precision, preferred_element_type=options.dtype
    )
    return product + given["bias"][None]


def _in_chunks(
    function: Callable[[Values, Values], Values], options: Options, operands: Arrays, results: Types
) -> Arrays:
    """Calls `function(weights, chunks)` for each model. Chunks are [chunk, row of the chunk, ...].

    The weights are widened, so that their gradients are summed over the chunks in the wide type.
    """
    weights, sizes = axes.select(operands, *WEIGHTS), axes.sizes(operands)
    models = axes.mapped_axes([*weights.values(), *axes.select(results, *WEIGHTS).values()])
    shared = (axis for axis in axes.mapped_axes(operands.values()) if axis not in models)
    rows = (*shared, *axes.batch_axes(options.batch_rank))
    row_count = axes.count(rows, sizes)
    count, height = _divide(row_count, options.chunk_size)

    def groups(name: str, own_models: axes.Axes) -> list[axes.Axes]:
        return [*((axis,) for axis in own_models), rows, *((axis,) for axis in ROWS[name])]

    def merged(name: str, array: NamedArray) -> NamedArray:
        own = tuple(axis for axis in models if axis in array.axes)
        return NamedArray(axes.merge(array, groups(name, own), sizes), (*own, "rows", *ROWS[name]))

    def resize(array: jax.Array, added: Any, fill: int = 0) -> jax.Array:
        widths = [(0, added, 0)] + [(0, 0, 0)] * (array.ndim - 1)
        return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)

    def to_chunks(name: str, array: jax.Array) -> jax.Array:
        # A chunk takes every n-th row, so that a batch that XLA has sharded shards each chunk.
        padded = resize(array, height * count - row_count, IGNORED if name == "labels" else 0)
        return padded.reshape(height, count, *array.shape[1:]).swapaxes(0, 1)

    def from_chunks(array: jax.Array) -> jax.Array:
        return resize(jax.lax.collapse(array.swapaxes(0, 1), 0, 2), row_count - height * count)

    def one_model(given: Values) -> Values:
        found = function(
            {name: given[name].astype(options.dtype) for name in WEIGHTS},
            {name: to_chunks(name, given[name]) for name in given if name in ROWS},
        )
        return {name: from_chunks(a) if name in ROWS else a for name, a in found.items()}

    by_row = {name: merged(name, array) for name, array in operands.items() if name in ROWS}
    found = axes.over_mapped_axes(one_model, weights | by_row, options.axes_of)
    return {
        name: axes.split(array.value, groups(name, models), sizes) if name in ROWS else array
        for name, array in found.items()
    }


def _divide(rows: Any, chunk_size: int) -> tuple[Any, Any]:
    """The number of chunks, and the rows in each."""
    fewest = (rows + chunk_size - 1) // chunk_size
    if is_symbolic(rows):
        return fewest, chunk_size
    fewest = max(fewest, 1)
    # Padding would move rows between devices, so a count that divides them is better if it is near.
    count = next((n for n in range(fewest, 2 * fewest + 1) if rows % n == 0), fewest)
    return count, -(-rows // count)
