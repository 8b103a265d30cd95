"""The one form of a cross-entropy that every implementation takes.

Its operands are the logits, and int32 labels that are each a class, IGNORED or INVALID.
"""

import dataclasses

import numpy as np

from jaxlstm._runtime import sharding

IGNORED = -1  # as in ffi/core/softmax.h
INVALID = -2


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: str
    dtype: np.dtype
    batch_rank: int
    smoothing: float

    def axes(self, *last: str) -> sharding.Axes:
        return (*sharding.batch_axes(self.batch_rank), *last)
