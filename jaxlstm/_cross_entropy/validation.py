"""Checks the arguments that the cross-entropies share."""

import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._cross_entropy.types import IGNORED, INVALID, Options
from jaxlstm._runtime import arguments, axes, numerics
from jaxlstm._runtime.dispatch import is_symbolic

_REDUCTIONS = "none", "sum", "mean"
# Within this range, a logit divided by the cap keeps its digits in float32.
_LEAST_CAP, _GREATEST_CAP = 1e-18, 1e18


def options(
    implementation: str,
    dtype: np.dtype,
    batch_rank: int,
    smoothing: float,
    z_loss: float,
    class_weights: ArrayLike | None,
) -> Options:
    if not isinstance(smoothing, numbers.Real) or not 0 <= float(smoothing) <= 1:
        raise ValueError(f"`label_smoothing` must be a number in [0, 1], but is {smoothing!r}.")
    if not isinstance(z_loss, numbers.Real) or not 0 <= float(z_loss) < math.inf:
        raise ValueError(f"`z_loss` must be a finite number of at least 0, but is {z_loss!r}.")
    return Options(
        arguments.implementation(implementation),
        dtype,
        batch_rank,
        float(smoothing),
        float(z_loss),
        has_dense_targets=class_weights is not None and float(smoothing) > 0,
    )


def reduction(value: str) -> str:
    if not isinstance(value, str) or value not in _REDUCTIONS:
        raise ValueError(f"`reduction` must be one of {_REDUCTIONS}, but is {value!r}.")
    return value


def chunk_size(value: int | None) -> int | None:
    return None if value is None else arguments.count("chunk_size", value)


def soft_cap(value: float | None) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not _LEAST_CAP <= float(value) <= _GREATEST_CAP:
        raise ValueError(
            f"`soft_cap` must be None or a number from {_LEAST_CAP} to {_GREATEST_CAP}, "
            f"but is {value!r}."
        )
    return float(value)


def logits(value: ArrayLike, axis: int) -> tuple[jax.Array, int, tuple[int, ...]]:
    """Returns the logits, their axis of classes counted from the end, and their other sizes."""
    array = arguments.floats("logits", value)
    if array.ndim == 0:
        raise ValueError("`logits` must have shape [..., V], but is a scalar.")
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"`axis` must be an integer, but is {axis!r}.")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"`axis` is {axis}, which `logits` of shape {array.shape} do not have.")
    place = int(axis) % array.ndim
    return array, place - array.ndim, array.shape[:place] + array.shape[place + 1 :]


def class_weights(value: ArrayLike | None, classes: int, dtype: np.dtype) -> axes.Values:
    """The operand, if there is one, in the type of the sums over logits of `dtype`."""
    if value is None:
        return {}
    weights = arguments.floats("class_weights", value)
    arguments.check_shape("class_weights", weights, (classes,), "a weight for each class")
    return {"class_weights": weights.astype(numerics.accumulator(dtype))}


def ignore(coded: jax.Array, where: ArrayLike | None) -> jax.Array:
    """The labels, with IGNORED wherever `where` is false."""
    if where is None:
        return coded
    is_kept = arguments.booleans("where", where)
    arguments.check_shape("where", is_kept, coded.shape, "a value for each row")
    return jnp.where(is_kept, coded, IGNORED)


def labels(
    value: ArrayLike, like: str, shape: tuple[int, ...], classes: int, ignore_index: int | None
) -> jax.Array:
    """Returns int32 labels that are each a class, IGNORED or INVALID. `like` has their shape."""
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int | np.integer | None):
        raise TypeError(f"`ignore_index` must be an integer or None, but is {ignore_index!r}.")
    if is_symbolic(classes):  # so only the exported program can compare the labels with it
        unbounded = labels(value, like, shape, 2**31 - 1, ignore_index)
        return jnp.where(unbounded < jnp.asarray(classes, jnp.int32), unbounded, INVALID)
    if classes >= 2**31:
        raise ValueError(f"There must be fewer than 2**31 classes, but there are {classes}.")
    # NumPy's labels are judged by NumPy, since JAX would wrap 64-bit values.
    on_host = isinstance(value, np.ndarray | np.generic)
    given = np.asarray(value) if on_host else arguments.array("labels", value)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"`labels` must be integer, but is {given.dtype}.")
    arguments.check_shape("labels", given, shape, f"that of {like}")
    where: Callable[..., ArrayLike] = np.where if on_host else jnp.where
    limits, number = np.iinfo(given.dtype), given.dtype.type
    last = number(min(max(classes - 1, 0), limits.max))
    coded = where((given >= 0) & (given <= last), given.astype(np.int32), INVALID)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        coded = where(given == number(ignore_index), IGNORED, coded)
    return jnp.asarray(coded, jnp.int32)
