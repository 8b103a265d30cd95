"""An output layer from XLA's products and a cross-entropy's passes, a chunk of rows at a time.

The operands decide which of three things a call does:

- Without the residuals, it is the forward pass.
- With dloss too, it also forms the gradients while it has the logits.
- With the residuals and dloss, it is the backward pass. It forms the logits unless they were kept.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import models, weighting
from jaxlstm._cross_entropy.types import IGNORED, ROWS, WEIGHTS, Options, Passes
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic

# Differentiating a loop would store the logits of all its chunks, so each forms them again.
_without_storing = functools.partial(jax.checkpoint, prevent_cse=False)


def run(passes: Passes, options: Options, operands: Arrays, results: Types) -> Arrays:
    def one_model(given: Values) -> Values:
        weights, rows = axes.select(given, *WEIGHTS), given["labels"].shape[0]
        most_rows = options.most_rows(rows, given["bias"].shape[0])

        def step(totals: Values, chunk: Values) -> tuple[Values, Values]:
            found = axes.select(_one_chunk(passes, options, weights | chunk, results), *results)
            return {name: totals[name] + found[name] for name in totals}, axes.select(found, *ROWS)

        zeros = {n: jnp.zeros_like(weights[n], options.dtype) for n in results if n in weights}
        chunks = to_chunks(axes.select(given, *ROWS), most_rows)
        totals, by_row = jax.lax.scan(_without_storing(step), zeros, chunks)
        return totals | {name: from_chunks(array, rows) for name, array in by_row.items()}

    return models.for_each(one_model, options, operands, results)


def to_chunks(by_row: Values, most_rows: int) -> Values:
    """From [rows, ...] to [chunks, rows of a chunk, ...]. The rows that fill them are ignored."""
    rows = by_row["labels"].shape[0]
    count, height = _divide(rows, most_rows)

    def divided(name: str, array: jax.Array) -> jax.Array:
        # A chunk takes every n-th row, so that a batch that XLA has sharded shards each chunk.
        padded = _resize(array, height * count - rows, IGNORED if name == "labels" else 0)
        return padded.reshape(height, count, *padded.shape[1:]).swapaxes(0, 1)

    return {name: divided(name, array) for name, array in by_row.items()}


def from_chunks(chunks: jax.Array, rows: int) -> jax.Array:
    """Undoes `to_chunks` for one array."""
    padded = jax.lax.collapse(chunks.swapaxes(0, 1), 0, 2)
    return _resize(padded, rows - padded.shape[0])


def _one_chunk(passes: Passes, options: Options, given: Values, results: Types) -> Values:
    def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts.replace("K", "vd" if options.transposed else "dv"),
            left,
            right,
            precision=options.precision,
            preferred_element_type=options.dtype,
        )

    # A NaN in an ignored row must not reach the kernel's gradient.
    x, kernel = jnp.where(given["labels"][:, None] == IGNORED, 0, given["x"]), given["kernel"]
    found = {}
    if "logits" not in given:
        found["logits"] = product("rd,K->rv", x, kernel) + given["bias"].astype(options.dtype)[None]
    if "largest" not in given:
        found |= weighting.forward(passes, options, given | found)
    if "dloss" not in given:
        return found
    gradients = weighting.backward(passes, options, given | found, results)
    dlogits = gradients.pop("logits")
    # The gradient of most logits is too small for float16.
    operand = jnp.bfloat16 if x.dtype == jnp.bfloat16 else options.dtype
    x, kernel, narrow = (array.astype(operand) for array in (x, kernel, dlogits))
    dx = jnp.where(given["labels"][:, None] == IGNORED, 0, product("rv,K->rd", narrow, kernel))
    dkernel = product("rd,rv->K", x, narrow)
    return found | gradients | {"x": dx, "kernel": dkernel, "bias": dlogits.sum(0)}


def _resize(array: jax.Array, added_rows: int, fill: int = 0) -> jax.Array:
    widths = [(0, added_rows, 0)] + [(0, 0, 0)] * (array.ndim - 1)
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
