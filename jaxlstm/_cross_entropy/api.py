"""The public cross-entropy functions."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._cross_entropy import chunked, dispatch, gradient, reference, validation, weighting
from jaxlstm._cross_entropy.layout import ROW_AXIS
from jaxlstm._cross_entropy.types import IGNORED, INVALID, ROWS, Options
from jaxlstm._runtime import arguments, axes, numerics, sharding, temporaries
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray
from jaxlstm._runtime.dispatch import is_symbolic


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    implementation: Implementation = "auto",
    reduction: str = "none",
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    z_loss: float = 0.0,
    axis: int = -1,
) -> jax.Array:
    """The softmax cross-entropy of each row with its integer label.

    Args:
        logits: Floats [..., V].
        labels: Integers [...]. One outside [0, V) makes its row's loss and gradient NaN.
        ignore_index: A label whose rows have a loss and a gradient of 0.
        label_smoothing: The share of the target, in [0, 1], that is spread evenly over all classes.
        implementation: "auto", "xla", "simd" or "cuda", as in `lstm`.
        reduction: "none", "sum" or "mean". The mean divides by the number of rows that are not
            ignored, or by the sum of their labels' weights. It is 0 if that is.
        class_weights: Floats [V], which multiply each class's part of the loss, as in PyTorch.
        where: Booleans [...]. A row where it is false is ignored, whatever its label and logits.
        z_loss: Each row's loss gains this times the square of its logits' log-sum-exp.
        axis: The axis of `logits` that has the classes. The labels have the others.

    Returns:
        The losses [...] or their reduction, in float32, or in float64 if the logits are.

    Example:
        >>> logits, labels = jnp.zeros((3, 10)), jnp.array([7, 2, -1])
        >>> loss = jaxlstm.cross_entropy(logits, labels, ignore_index=-1, reduction="mean")
        >>> print(f"{loss:.3f}")  # log(10)
        2.303
    """
    logits, axis, rows = validation.logits(logits, axis)
    classes = logits.shape[axis]
    other = "`logits` without its " + ("last axis" if axis == -1 else f"axis {logits.ndim + axis}")
    labels = validation.labels(labels, other, rows, classes, ignore_index)
    options = validation.options(
        implementation, logits.dtype, len(rows), label_smoothing, z_loss, class_weights
    )
    values = {"logits": logits, "labels": validation.ignore(labels, where)}
    values |= validation.class_weights(class_weights, classes, logits.dtype)
    return _run(_for_logits(options, logits, axis), validation.reduction(reduction), values)


def soft_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    implementation: Implementation = "auto",
    reduction: str = "none",
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    z_loss: float = 0.0,
    axis: int = -1,
) -> jax.Array:
    """The cross-entropy of each row with a distribution: `-sum(targets * log_softmax(logits))`.

    `targets` are floats with the logits' shape, and need not sum to 1. A class whose target is 0
    adds nothing, even if its logit is -inf. The other arguments are those of `cross_entropy`.
    As in PyTorch, the mean divides by the number of rows even if there are class weights.

    Example:
        >>> student, teacher = jnp.zeros((3, 10)), jnp.ones((3, 10))
        >>> jaxlstm.soft_cross_entropy(student, jaxlstm.softmax(teacher)).shape
        (3,)
    """
    logits, axis, rows = validation.logits(logits, axis)
    targets = arguments.floats("targets", targets)
    arguments.check_shape("targets", targets, logits.shape, "that of `logits`")
    options = validation.options(
        implementation, logits.dtype, len(rows), label_smoothing, z_loss, class_weights
    )
    options = dataclasses.replace(_for_logits(options, logits, axis), has_dense_targets=True)
    labels = validation.ignore(jnp.zeros(rows, jnp.int32), where)
    weights = validation.class_weights(class_weights, logits.shape[axis], logits.dtype)
    if (weights or options.smoothing) and targets.size != 0:
        targets = reference.widened(options, targets, labels)
        targets = weighting.dense_targets(options, targets, weights.get("class_weights"))
    elif targets.dtype != logits.dtype:
        targets = targets.astype(numerics.accumulator(logits.dtype))
    values = {"logits": logits, "labels": labels, "targets": targets}
    return _run(options, validation.reduction(reduction), values)


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
    reduction: str = "none",
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    z_loss: float = 0.0,
    transposed: bool = False,
    soft_cap: float | None = None,
) -> jax.Array:
    """`cross_entropy(x @ kernel + bias, labels)`, holding only a bounded number of the logits.

    A `reduction` is faster than reducing the result, since the gradients are then formed together
    with the loss. The arguments that are not listed here are those of `cross_entropy`.

    Args:
        x: Floats [..., D]. The kernel and bias are cast to its type. Logits are at least float32.
        kernel: [D, V].
        bias: [V], or None.
        chunk_size: The most rows whose logits exist at once. With None, chunks grow from 128 rows
            to suit the platform.
        precision: As in `jax.lax.dot`. `simd` always has the highest.
        transposed: Whether `kernel` is [V, D], as an embedding's table is.
        soft_cap: With a number, the logits become `soft_cap * tanh(logits / soft_cap)`, after the
            bias is added.

    Example:
        >>> x, kernel, labels = jnp.ones((3, 8)), jnp.zeros((8, 10)), jnp.array([7, 2, 0])
        >>> loss = jaxlstm.linear_cross_entropy(x, kernel, labels, reduction="mean")
        >>> print(f"{loss:.3f}")  # log(10)
        2.303
    """
    x, kernel = arguments.floats("x", x), arguments.floats("kernel", kernel)
    transposed = arguments.flag("transposed", transposed)
    shape = kernel.shape[::-1] if transposed else kernel.shape
    if kernel.ndim != 2 or x.shape[-1:] != shape[:1]:
        raise ValueError(
            f"`x` must have shape [..., D] and `kernel` {'[V, D]' if transposed else '[D, V]'}, "
            f"but they have {x.shape} and {kernel.shape}."
        )
    rows, classes, wide = x.shape[:-1], shape[1], numerics.accumulator(x.dtype)
    bias = jnp.zeros(classes, x.dtype) if bias is None else arguments.floats("bias", bias)
    arguments.check_shape("bias", bias, (classes,), f"to match `kernel` of shape {kernel.shape}")
    labels = validation.labels(labels, "`x` without its last axis", rows, classes, ignore_index)
    options = dataclasses.replace(
        validation.options(implementation, wide, len(rows), label_smoothing, z_loss, class_weights),
        transposed=transposed,
        soft_cap=validation.soft_cap(soft_cap),
        chunk_size=validation.chunk_size(chunk_size),
        precision=arguments.precision(precision),
    )
    values = {"x": x, "kernel": kernel, "bias": bias, "labels": validation.ignore(labels, where)}
    values |= validation.class_weights(class_weights, classes, wide)
    return _run(options, validation.reduction(reduction), values)


def cross_entropy_in_chunks(
    logits_of: jax.tree_util.Partial,
    classes: int,
    x: jax.Array,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    implementation: Implementation = "auto",
    reduction: str = "none",
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
) -> jax.Array:
    """`linear_cross_entropy` for a layer whose product is another op, as a quantised one's is.

    `logits_of(x, implementation)` takes any rows of x to their logits, and holds the weights.
    """
    rows, wide = x.shape[:-1], numerics.accumulator(x.dtype)
    labels = validation.labels(labels, "`x` without its last axis", rows, classes, ignore_index)
    options = dataclasses.replace(
        validation.options(implementation, wide, len(rows), label_smoothing, z_loss, class_weights),
        soft_cap=validation.soft_cap(soft_cap),
        chunk_size=validation.chunk_size(chunk_size),
    )
    values = {"x": x, "labels": validation.ignore(labels, where)}
    values |= validation.class_weights(class_weights, classes, wide)
    return _run_in_chunks(options, validation.reduction(reduction), classes, logits_of, values)


def _for_logits(options: Options, logits: jax.Array, axis: int) -> Options:
    is_temporary = temporaries.is_temporary(logits)
    return dataclasses.replace(options, axis=axis, logits_are_temporary=is_temporary)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_in_chunks(
    options: Options,
    reduction: str,
    classes: int,
    logits_of: jax.tree_util.Partial,
    values: axes.Values,
) -> jax.Array:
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
            return _run(dataclasses.replace(options, batch_rank=logits.ndim - 1), "none", known)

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
    row = ArrayType(options.axes_of("loss"), options.dtype)
    return _reduced(reduction, _by_row(losses_of, operands, row), operands, row)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(options: Options, reduction: str, values: axes.Values) -> jax.Array:
    may_be_native = dispatch.request(options).may_be_native()  # which raises if it is refused
    operands = sharding.align(axes.named(values, options.axes_of))
    labels = operands["labels"].value
    row = ArrayType(options.axes_of("loss"), numerics.accumulator(options.dtype))
    if labels.size == 0 or axes.sizes(operands)["classes"] == 0:  # so no label is a class
        coded = jnp.where(labels == IGNORED, IGNORED, INVALID)
        losses = reference.by_label(coded, jnp.ones_like(labels, row.dtype))
        return losses if reduction == "none" else losses.sum()
    if "kernel" in operands and reduction != "none":
        return _linear_total(options, reduction, operands, row)
    if "kernel" in operands:
        losses = gradient.LOSSES(options, operands)["loss"].value
    elif may_be_native:
        losses = _of_logits(options, operands, row)
    else:
        losses = _by_row(functools.partial(weighting.plain_loss, options), operands, row)
    return _reduced(reduction, losses, operands, row)


def _of_logits(options: Options, operands: Arrays, row: ArrayType) -> jax.Array:
    if "class_weights" not in operands or options.has_dense_targets or options.z_loss:
        return gradient.LOSSES(options, operands)["loss"].value

    # The weights only scale each loss, so neither a map nor a gradient of them need see the logits.
    def weighted(given: axes.Values) -> jax.Array:
        weights = weighting.label_weights(given["labels"], given["class_weights"])
        return reference.weighted(weights, given["loss"])

    unweighted = gradient.LOSSES(options, axes.select(operands, "logits", "labels"))
    return _by_row(weighted, axes.select(operands, "labels", "class_weights") | unweighted, row)


def _reduced(reduction: str, losses: jax.Array, operands: Arrays, row: ArrayType) -> jax.Array:
    if reduction == "none":
        return losses
    return losses.sum() * _share_of_a_row(operands, row) if reduction == "mean" else losses.sum()


def _linear_total(options: Options, reduction: str, operands: Arrays, row: ArrayType) -> jax.Array:
    share = _share_of_a_row(operands, row) if reduction == "mean" else jnp.ones((), row.dtype)
    # The op scales the gradients as it forms them, which saves a pass over each.
    constant = jax.lax.stop_gradient(share)
    dloss = jnp.where(operands["labels"].value == IGNORED, 0, constant)
    total = gradient.TOTAL(options, operands | {"dloss": NamedArray(dloss, row.axes)})["loss"].value
    if reduction == "mean" and "class_weights" in operands:  # a factor of 1, with a derivative
        total *= 1 + (share - constant) / jnp.where(constant == 0, 1, constant)
    return total


def _share_of_a_row(operands: Arrays, row: ArrayType) -> jax.Array:
    """What a mean multiplies the sum by."""
    if "class_weights" in operands:
        given = axes.select(operands, "labels", "class_weights")
        total = _by_row(lambda values: weighting.label_weights(**values), given, row).sum()
    else:
        total = (operands["labels"].value != IGNORED).sum().astype(row.dtype)
    return jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))


def _by_row(
    function: Callable[[axes.Values], jax.Array], operands: Arrays, row: ArrayType
) -> jax.Array:
    """Runs plain JAX that gives a value for each row, on any kind of mesh."""

    def named(operands: Arrays) -> Arrays:
        return {"loss": NamedArray(function(axes.values(operands)), row.axes)}

    return sharding.run_automatic(named, operands, {"loss": row})["loss"].value
