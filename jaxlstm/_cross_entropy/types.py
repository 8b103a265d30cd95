"""The one form of a cross-entropy that every implementation takes.

Its operands are the logits, and int32 labels that are each a class, IGNORED or INVALID. A linear
one has x, a kernel and a bias in place of the logits.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxlstm._runtime import axes

IGNORED = -1  # as in ffi/core/softmax.h
INVALID = -2

WEIGHTS: dict[str, axes.Axes] = {"kernel": ("inputs", "classes"), "bias": ("classes",)}

# What each other array has after the batch axes. A gradient goes by the name of its operand.
ROWS: dict[str, axes.Axes] = {
    "x": ("inputs",),
    "logits": ("classes",),
    "labels": (),
    "loss": (),
    "dloss": (),
    # The residuals are a row's log-sum-exp in two parts, since adding them could round one away.
    "largest": (),  # the largest logit
    "log_sum": (),  # the log-sum-exp of the logits less that one
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call. The last two are for a linear one only."""

    implementation: str
    dtype: np.dtype  # of the logits
    batch_rank: int
    smoothing: float
    chunk_size: int = 0
    precision: Any = None

    def axes_of(self, name: str) -> axes.Axes:
        return WEIGHTS[name] if name in WEIGHTS else axes.batch_axes(self.batch_rank) + ROWS[name]
