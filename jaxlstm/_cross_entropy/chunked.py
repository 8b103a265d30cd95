"""An output layer from XLA's products and a cross-entropy's passes, a chunk of rows at a time.

The operands decide which of three things a call does:

- Without dloss, it is the forward pass.
- With dloss, it also forms the gradients while it has the logits.
- With dloss, and the logits and residuals that a forward pass kept, it forms only the gradients.

A mapped axis joins the rows if x has it and no weight does. Every chunk has the whole of any other,
so that nothing is repeated along it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import by_row, layout, reference
from jaxlstm._cross_entropy.layout import ROW_AXIS
from jaxlstm._cross_entropy.types import IGNORED, ROWS, WEIGHTS, Options, Passes
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, ArrayType, Axes, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic

# Differentiating a loop would store the logits of all its chunks, so each forms them again.
_without_storing = functools.partial(jax.checkpoint, prevent_cse=False)


def run(passes: Passes, options: Options, operands: Arrays, results: Types) -> Arrays:
    sizes, mapped = axes.sizes(operands), axes.mapped_axes(operands.values())
    apart = layout.mapped_in(operands, results, *WEIGHTS)
    apart += layout.sharing_a_product(operands, results)
    joined = (*(a for a in mapped if a not in apart), *axes.batch_axes(options.batch_rank))
    rows, count = layout.Rows(joined, sizes), axes.count(joined, sizes)
    flat = dataclasses.replace(options, batch_rank=1, logits_are_temporary=True)

    def in_a_chunk(name: str) -> ArrayType:
        outer = tuple(axis for axis in axes.mapped_axes([results[name]]) if axis not in joined)
        return ArrayType(outer + flat.axes_of(name), options.dtype)

    weights = axes.select(operands, *WEIGHTS) | layout.rounded_weights(options, operands)
    types = {name: in_a_chunk(name) for name in results}

    def step(totals: Values, chunk: Arrays) -> tuple[Values, Arrays]:
        found = _one_chunk(passes, flat, weights | chunk, types)
        totals = {name: total + found[name].value for name, total in totals.items()}
        return totals, axes.select(found, *ROWS)

    zeros = {
        name: jnp.zeros_like(weights[name].value, options.dtype, [sizes[a] for a in result.axes])
        for name, result in axes.select(types, *WEIGHTS).items()
    }
    merged = {name: rows.merge(name, array) for name, array in axes.select(operands, *ROWS).items()}
    chunks = to_chunks(merged, _most_rows(options, operands, results, joined))
    totals, by_chunk = jax.lax.scan(_without_storing(step), zeros, chunks)
    found = axes.named(totals, lambda name: types[name].axes)
    return found | {name: rows.split(name, from_chunks(a, count)) for name, a in by_chunk.items()}


def _most_rows(options: Options, operands: Arrays, results: Types, joined: Axes) -> int:
    """How much of the joined axes a chunk may take."""
    sizes, models = axes.sizes(operands), layout.mapped_in(operands, results, "kernel")
    rows = axes.count(joined, sizes)
    beside = axes.count(set(axes.mapped_axes(operands.values())) - {*models, *joined}, sizes)
    if is_symbolic(rows, beside):
        return options.most_rows(rows * beside, sizes["classes"])
    if "logits" in operands or "logits" in results:  # so they all exist at once anyway
        return max(rows, 1)
    return max(options.most_rows(rows * beside, sizes["classes"]) // max(beside, 1), 1)


def to_chunks(arrays: Arrays, most_rows: int) -> Arrays:
    """Stacks chunks of the rows for `lax.scan`. The rows that fill them are ignored."""
    rows = axes.sizes(arrays)[ROW_AXIS]
    count, height = _divide(rows, most_rows)

    def divided(name: str, array: NamedArray) -> NamedArray:
        # A chunk takes every n-th row, so that a batch that XLA has sharded shards each chunk.
        axis, shape = array.axes.index(ROW_AXIS), array.value.shape
        padded = _resize(array.value, axis, height * count - rows, IGNORED * (name == "labels"))
        split = padded.reshape(*shape[:axis], height, count, *shape[axis + 1 :])
        return NamedArray(jnp.moveaxis(split, axis + 1, 0), array.axes)

    return {name: divided(name, array) for name, array in arrays.items()}


def from_chunks(chunks: NamedArray, rows: int) -> NamedArray:
    """Undoes `to_chunks` for one array."""
    axis = chunks.axes.index(ROW_AXIS)
    padded = jax.lax.collapse(jnp.moveaxis(chunks.value, 0, axis + 1), axis, axis + 2)
    return NamedArray(_resize(padded, axis, rows - padded.shape[axis]), chunks.axes)


def _one_chunk(passes: Passes, options: Options, given: Arrays, results: Types) -> Arrays:
    if "x" in given:  # A NaN in an ignored row must not reach the kernel's gradient.
        models = layout.mapped_in(given, results, "kernel")
        given = given | {"x": layout.without_ignored(given["x"], given["labels"], models)}
    found = {} if "logits" in given else {"logits": _logits(options, given)}
    if "dloss" in given or "logits" in results:
        found = jax.tree.map(passes.materialise, found)
    of_rows = axes.select(given | found, "logits", "labels", "class_weights")
    if "largest" not in given:
        found = by_row.forward(passes, options, of_rows) | found
    if "dloss" in given:
        of_rows |= axes.select(given | found, "largest", "log_sum", "dloss")
        found |= _gradients(passes, options, given | found, of_rows, results)
    if "logits" in results:  # which `vmap` of a derivative may want for each example
        found["logits"] = axes.broadcast(found["logits"], results["logits"].axes, axes.sizes(given))
    return {name: axes.to_type(found[name], result) for name, result in results.items()}


def _logits(options: Options, given: Arrays) -> NamedArray:
    x, kernel, bias = given["x"], given["kernel"], given["bias"]
    product = axes.contract(x, kernel, _like_logits(options, x, kernel), options.precision)
    names = _like_logits(options, product, bias).axes
    logits = axes.expanded(product, names) + axes.expanded(bias, names).astype(options.dtype)
    return NamedArray(reference.capped(logits, options.soft_cap), names)


def _gradients(
    passes: Passes, options: Options, given: Arrays, of_rows: Arrays, results: Types
) -> Arrays:
    logits, labels = given["logits"], given["labels"]
    of_layer = axes.select(results, "x", "kernel", "bias").values()
    wanted = {"logits": _like_logits(options, logits, *of_layer)}
    found = by_row.backward(
        passes, options, of_rows, wanted | axes.select(results, "class_weights")
    )
    dlogits = axes.to_type(found.pop("logits"), wanted["logits"])
    if options.soft_cap is not None:
        capped = axes.expanded(layout.without_ignored(logits, labels, dlogits.axes), dlogits.axes)
        slope = reference.slope_of_the_cap(capped, options.soft_cap)
        dlogits = NamedArray(dlogits.value * slope, dlogits.axes)
    # The gradient of most logits is too small for float16.
    dtype = jnp.bfloat16 if options.x_dtype == jnp.bfloat16 else options.dtype
    narrow = dlogits.astype(dtype)
    if "x" in results:
        dx = axes.contract(narrow, given["kernel"].astype(dtype), results["x"], options.precision)
        found["x"] = layout.without_ignored(dx, labels)
    if "kernel" in results:
        x = given["x"].astype(dtype)
        factors = (narrow, x) if options.transposed else (x, narrow)  # so it needs no transpose
        found["kernel"] = axes.contract(*factors, results["kernel"], options.precision)
    return found | {"bias": dlogits}  # which the caller sums


def _like_logits(options: Options, *arrays: NamedArray | ArrayType) -> ArrayType:
    """The type of logits that have the mapped axes of these arrays."""
    return ArrayType(axes.mapped_axes(arrays) + options.axes_of("logits"), options.dtype)


def _resize(array: jax.Array, axis: int, added: int, fill: int = 0) -> jax.Array:
    widths = [(0, added if i == axis else 0, 0) for i in range(array.ndim)]
    return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)


def _divide(rows: int, most_rows: int) -> tuple[int, int]:
    """The number of chunks, and the rows in each."""
    fewest = (rows + most_rows - 1) // most_rows
    if is_symbolic(rows):
        return fewest, most_rows
    fewest = max(fewest, 1)
    # Padding would move rows between devices, so a count that divides them is better if it is near.
    count = next((n for n in range(fewest, 2 * fewest + 1) if rows % n == 0), fewest)
    return count, -(-rows // count)
