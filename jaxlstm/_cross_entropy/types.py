"""The one form of a cross-entropy that every implementation takes.

Its operands are the logits, int32 labels that are each a class, IGNORED or INVALID, and perhaps
class weights. A linear one has x, a kernel and a bias in place of the logits. A soft one has
targets too, and its labels only tell which rows are ignored.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._runtime import axes
from jaxlstm._runtime.dispatch import is_symbolic

IGNORED = -1  # as in ffi/core/softmax.h
INVALID = -2

WEIGHTS: dict[str, axes.Axes] = {
    "kernel": ("inputs", "classes"),
    "bias": ("classes",),
    "class_weights": ("classes",),
}

# What each other array has besides the batch axes. A gradient goes by the name of its operand.
ROWS: dict[str, axes.Axes] = {
    "x": ("inputs",),
    "logits": ("classes",),
    "targets": ("classes",),
    "labels": (),
    "loss": (),
    "dloss": (),
    "dlse": (),  # the cotangent of a row's log-sum-exp
    "at_label": (),  # this and the next are parts of a gradient: see by_row.py
    "spread": (),
    # The residuals are a row's log-sum-exp in two parts, since adding them could round one away.
    "largest": (),  # the largest logit
    "log_sum": (),  # the log-sum-exp of the logits less that one
}
RESIDUALS = "largest", "log_sum"

# How many logits a linear cross-entropy holds by default. A GPU needs larger products to be busy.
_LOGITS_ON_A_CPU, _LOGITS_ELSEWHERE = 1 << 24, 1 << 27
# Every chunk reads the kernel and writes its gradient, which fewer rows than this do not repay.
_FEWEST_ROWS = 128


class Passes(NamedTuple):
    """An implementation of `reference.forward` and `reference.backward`."""

    forward: Callable[..., axes.Values]
    backward: Callable[..., jax.Array]
    # For logits that both passes will read.
    materialise: Callable[[jax.Array], jax.Array] = lambda logits: logits


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call. Those from `x_dtype` on are for a linear one only."""

    implementation: str
    dtype: np.dtype  # of the logits
    batch_rank: int
    smoothing: float
    z_loss: float
    has_dense_targets: bool  # soft ones, or class weights that smoothing spreads over every row
    axis: int = -1  # of the classes in the logits, counted from the end
    logits_are_temporary: bool = False  # so `simd` may write their gradient over them
    has_residuals: bool = True  # if not, `simd` leaves them out of a forward pass
    x_dtype: DTypeLike = np.float32  # the type in which the products are formed
    transposed: bool = False
    soft_cap: float | None = None
    chunk_size: int | None = None
    precision: jax.lax.PrecisionLike = None

    def axes_of(self, name: str) -> axes.Axes:
        if name in WEIGHTS:
            return WEIGHTS[name][::-1] if self.transposed else WEIGHTS[name]
        batch, place = axes.batch_axes(self.batch_rank), self.batch_rank + 1 + self.axis
        return batch[:place] + ROWS[name] + batch[place:]

    def most_rows(self, rows: int, classes: int) -> int:
        """The most rows whose logits may exist at once, in a call of these sizes."""
        if self.chunk_size is not None:
            return self.chunk_size
        if is_symbolic(rows, classes):
            return _FEWEST_ROWS
        logits = _LOGITS_ON_A_CPU if jax.default_backend() == "cpu" else _LOGITS_ELSEWHERE
        return max(logits // max(classes, 1), _FEWEST_ROWS)
