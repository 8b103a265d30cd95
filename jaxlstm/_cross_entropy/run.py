"""Runs a checked call: picks the op that gives its losses, and reduces them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import chunked, dispatch, gradient, reference, weighting
from jaxlstm._cross_entropy.layout import ROW_AXIS
from jaxlstm._cross_entropy.types import IGNORED, INVALID, ROWS, Options
from jaxlstm._runtime import axes, numerics, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray
from jaxlstm._runtime.dispatch import is_symbolic


@functools.partial(jax.jit, static_argnums=(0, 1))
def loss(options: Options, reduction: str, values: axes.Values) -> jax.Array:
    """`values` are the operands, under the names that types.py lists."""
    may_be_native = dispatch.request(options).may_be_native()  # which raises if it is refused
    operands = sharding.align(axes.named(values, options.axes_of))
    labels = operands["labels"].value
    per_row = ArrayType(options.axes_of("loss"), numerics.accumulator(options.dtype))
    if labels.size == 0 or axes.sizes(operands)["classes"] == 0:  # so no label is a class
        coded = jnp.where(labels == IGNORED, IGNORED, INVALID)
        losses = reference.by_label(coded, jnp.ones_like(labels, per_row.dtype))
        return losses if reduction == "none" else losses.sum()
    if "kernel" in operands and reduction != "none":
        return _linear_total(options, reduction, operands, per_row)
    if "kernel" in operands:
        losses = gradient.LOSSES(options, operands)["loss"].value
    elif may_be_native:
        losses = _of_logits(options, operands, per_row)
    else:
        losses = _by_row(functools.partial(weighting.plain_loss, options), operands, per_row)
    return _reduced(reduction, losses, operands, per_row)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def loss_in_chunks(
    options: Options,
    reduction: str,
    classes: int,
    logits_of: jax.tree_util.Partial,
    values: axes.Values,
) -> jax.Array:
    """The loss of an output layer whose product is another op, `logits_of`."""
    # The layer's arrays become operands, since a function cannot close over them on every mesh.
    leaves, structure = jax.tree.flatten(logits_of)
    layer = {
        f"layer{i}": NamedArray(leaf, tuple(f"layer{i}_{axis}" for axis in range(leaf.ndim)))
        for i, leaf in enumerate(leaves)
    }

    def losses_of(given: axes.Values) -> jax.Array:
        def one_chunk(chunk: axes.Values) -> jax.Array:
            product = jax.tree.unflatten(structure, [given[name] for name in layer])
            logits = reference.capped(product(chunk["x"], options.implementation), options.soft_cap)
            known = axes.select(given | chunk, "labels", "class_weights") | {"logits": logits}
            return loss(dataclasses.replace(options, batch_rank=logits.ndim - 1), "none", known)

        by_row, rows = axes.select(given, "x", "labels"), given["labels"].size
        most_rows = options.most_rows(rows, classes)
        if not is_symbolic(rows) and rows <= most_rows:
            return one_chunk(by_row)
        flat = {
            name: NamedArray(
                jax.lax.collapse(array, 0, options.batch_rank), (ROW_AXIS, *ROWS[name])
            )
            for name, array in by_row.items()
        }
        losses = jax.lax.map(one_chunk, axes.values(chunked.to_chunks(flat, most_rows)))
        joined = chunked.from_chunks(NamedArray(losses, (ROW_AXIS,)), rows)
        return joined.value.reshape(given["labels"].shape)

    operands = sharding.align(axes.named(values, options.axes_of) | layer)
    per_row = ArrayType(options.axes_of("loss"), options.dtype)
    return _reduced(reduction, _by_row(losses_of, operands, per_row), operands, per_row)


def _of_logits(options: Options, operands: Arrays, per_row: ArrayType) -> jax.Array:
    if "class_weights" not in operands or options.has_dense_targets or options.z_loss:
        return gradient.LOSSES(options, operands)["loss"].value

    # The weights only scale each loss, so neither a map nor a gradient of them need see the logits.
    def weighted(given: axes.Values) -> jax.Array:
        weights = weighting.label_weights(given["labels"], given["class_weights"])
        return reference.weighted(weights, given["loss"])

    unweighted = gradient.LOSSES(options, axes.select(operands, "logits", "labels"))
    return _by_row(weighted, axes.select(operands, "labels", "class_weights") | unweighted, per_row)


def _reduced(reduction: str, losses: jax.Array, operands: Arrays, per_row: ArrayType) -> jax.Array:
    if reduction == "none":
        return losses
    return (
        losses.sum() * _share_of_a_row(operands, per_row) if reduction == "mean" else losses.sum()
    )


def _linear_total(
    options: Options, reduction: str, operands: Arrays, per_row: ArrayType
) -> jax.Array:
    share = (
        _share_of_a_row(operands, per_row) if reduction == "mean" else jnp.ones((), per_row.dtype)
    )
    # The op scales the gradients as it forms them, which saves a pass over each.
    constant = jax.lax.stop_gradient(share)
    dloss = jnp.where(operands["labels"].value == IGNORED, 0, constant)
    total = gradient.TOTAL(options, operands | {"dloss": NamedArray(dloss, per_row.axes)})[
        "loss"
    ].value
    if reduction == "mean" and "class_weights" in operands:  # a factor of 1, with a derivative
        total *= 1 + (share - constant) / jnp.where(constant == 0, 1, constant)
    return total


def _share_of_a_row(operands: Arrays, per_row: ArrayType) -> jax.Array:
    """What a mean multiplies the sum by."""
    if "class_weights" in operands:
        given = axes.select(operands, "labels", "class_weights")
        total = _by_row(lambda values: weighting.label_weights(**values), given, per_row).sum()
    else:
        total = (operands["labels"].value != IGNORED).sum().astype(per_row.dtype)
    return jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))


def _by_row(
    function: Callable[[axes.Values], jax.Array], operands: Arrays, per_row: ArrayType
) -> jax.Array:
    """Runs plain JAX that gives a value for each row, on any kind of mesh."""

    def named(operands: Arrays) -> Arrays:
        return {"loss": NamedArray(function(axes.values(operands)), per_row.axes)}

    return sharding.run_automatic(named, operands, {"loss": per_row})["loss"].value
