"""The public cross-entropy functions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._cross_entropy import reference, run, validation, weighting
from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime import arguments, numerics, temporaries
from jaxlstm._runtime.arguments import Implementation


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

    Examples:
        >>> logits, labels = jnp.zeros((3, 10)), jnp.array([7, 2, -1])
        >>> loss = jaxlstm.cross_entropy(logits, labels, ignore_index=-1, reduction="mean")
        >>> print(f"{loss:.3f}")  # log(10)
        2.303
    """
    logits, axis, rows = validation.logits(logits, axis)
    classes = logits.shape[axis]
    like = "`logits` without its " + ("last axis" if axis == -1 else f"axis {logits.ndim + axis}")
    labels = validation.labels(labels, like, rows, classes, ignore_index)
    options = validation.options(
        implementation, logits.dtype, len(rows), label_smoothing, z_loss, class_weights
    )
    values = {"logits": logits, "labels": validation.ignore(labels, where)}
    values |= validation.class_weights(class_weights, classes, logits.dtype)
    return run.loss(_for_logits(options, logits, axis), validation.reduction(reduction), values)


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

    Examples:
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
    return run.loss(options, validation.reduction(reduction), values)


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

    Examples:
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
        x_dtype=x.dtype,
        transposed=transposed,
        soft_cap=validation.soft_cap(soft_cap),
        chunk_size=validation.chunk_size(chunk_size),
        precision=arguments.precision(precision),
    )
    values = {"x": x, "kernel": kernel, "bias": bias, "labels": validation.ignore(labels, where)}
    values |= validation.class_weights(class_weights, classes, wide)
    return run.loss(options, validation.reduction(reduction), values)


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
    return run.loss_in_chunks(options, validation.reduction(reduction), classes, logits_of, values)


def _for_logits(options: Options, logits: jax.Array, axis: int) -> Options:
    is_temporary = temporaries.is_temporary(logits)
    return dataclasses.replace(options, axis=axis, logits_are_temporary=is_temporary)
