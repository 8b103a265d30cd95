"""The public cross-entropy functions."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._cross_entropy import chunked, dispatch, gradient, reference
from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options
from jaxlstm._runtime import arguments, axes, numerics, sharding


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    implementation: str = "auto",
) -> jax.Array:
    """The softmax cross-entropy of each row with its integer label.

    Args:
        logits: Floats [..., V].
        labels: Integers [...]. One outside [0, V) makes its row's loss and gradient NaN.
        ignore_index: A label whose rows have a loss and a gradient of 0.
        label_smoothing: The share of the target, in [0, 1], that is spread evenly over all classes.
        implementation: "auto", "xla", "simd" or "cuda", as in `lstm`.

    Returns:
        The losses [...], in float32, or in float64 if the logits are.
    """
    logits = arguments.floats("logits", logits)
    if logits.ndim == 0:
        raise ValueError("`logits` must have shape [..., V], but is a scalar.")
    labels = _check_labels(labels, "logits", logits.shape[:-1], logits.shape[-1], ignore_index)
    options = _options(implementation, logits.dtype, labels.ndim, label_smoothing)
    return _run(options, {"logits": logits, "labels": labels})


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    chunk_size: int = 128,
    precision: jax.lax.PrecisionLike = None,
    implementation: str = "auto",
) -> jax.Array:
    """`cross_entropy(x @ kernel + bias, labels)`, with neither pass holding all the logits.

    Args:
        x: Floats [..., D]. The kernel and bias are cast to its type. Logits are at least float32.
        kernel: [D, V].
        labels: As in `cross_entropy`.
        bias: [V], or None.
        ignore_index: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        chunk_size: The most rows whose logits exist at once.
        precision: As in `jax.lax.dot`.
        implementation: As in `cross_entropy`.
    """
    x, kernel = arguments.floats("x", x), arguments.floats("kernel", kernel)
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"`x` must have shape [..., D] and `kernel` [D, V], but they have {x.shape} and "
            f"{kernel.shape}."
        )
    classes = kernel.shape[1]
    bias = jnp.zeros(classes, x.dtype) if bias is None else arguments.floats("bias", bias)
    arguments.check_shape("bias", bias, (classes,), f"to match `kernel` of shape {kernel.shape}")
    labels = _check_labels(labels, "x", x.shape[:-1], classes, ignore_index)
    options = dataclasses.replace(
        _options(implementation, numerics.accumulator(x.dtype), labels.ndim, label_smoothing),
        chunk_size=arguments.count("chunk_size", chunk_size),
        precision=arguments.precision(precision),
    )
    weights = {"kernel": kernel.astype(x.dtype), "bias": bias.astype(x.dtype)}
    return _run(options, {"x": x, "labels": labels, **weights})


@functools.partial(jax.jit, static_argnums=0)
def _run(options: Options, values: axes.Values) -> jax.Array:
    may_be_native = dispatch.request(options).may_be_native()  # which raises if it is refused
    operands, labels = sharding.align(axes.named(values, options.axes_of)), values["labels"]
    loss = axes.ArrayType(options.axes_of("loss"), numerics.accumulator(options.dtype))
    if labels.size == 0 or axes.sizes(operands)["classes"] == 0:  # so no label is a class
        coded = jnp.where(labels == IGNORED, IGNORED, INVALID)
        return reference.by_label(coded, jnp.ones_like(labels, loss.dtype))
    if may_be_native:
        op = gradient.CROSS_ENTROPY if "logits" in operands else gradient.LINEAR_CROSS_ENTROPY
        return op(options, operands)["loss"].value
    if "logits" in operands:
        return reference.loss(options, **axes.values(operands))

    def in_chunks(operands: axes.Arrays) -> axes.Arrays:
        return chunked.forward(lambda *args: {"loss": reference.loss(*args)}, options, operands, {})

    return sharding.run_automatic(in_chunks, operands, {"loss": loss})["loss"].value


def _options(implementation: Any, dtype: np.dtype, batch_rank: int, smoothing: Any) -> Options:
    if not isinstance(smoothing, numbers.Real) or not 0 <= float(smoothing) <= 1:
        raise ValueError(f"`label_smoothing` must be a number in [0, 1], but is {smoothing!r}.")
    return Options(arguments.implementation(implementation), dtype, batch_rank, float(smoothing))


def _check_labels(
    labels: Any, other: str, shape: tuple[int, ...], classes: int, ignore_index: Any
) -> jax.Array:
    """Returns int32 labels that are each a class, IGNORED or INVALID."""
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int | np.integer | None):
        raise TypeError(f"`ignore_index` must be an integer or None, but is {ignore_index!r}.")
    if classes >= 2**31:
        raise ValueError(f"There must be fewer than 2**31 classes, but there are {classes}.")
    # NumPy's labels are judged by NumPy, since JAX would wrap 64-bit values.
    on_host = isinstance(labels, np.ndarray | np.generic)
    labels = labels if on_host else arguments.array("labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"`labels` must be integer, but is {labels.dtype}.")
    arguments.check_shape("labels", labels, shape, f"that of `{other}` without its last axis")
    where: Any = np.where if on_host else jnp.where
    limits, number = np.iinfo(labels.dtype), labels.dtype.type
    last = number(min(max(classes - 1, 0), limits.max))
    coded = where((labels >= 0) & (labels <= last), labels.astype(np.int32), INVALID)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        coded = where(labels == number(ignore_index), IGNORED, coded)
    return jnp.asarray(coded, jnp.int32)
