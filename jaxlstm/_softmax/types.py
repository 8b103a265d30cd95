"""The one form of a softmax that every implementation takes.

Its operands are x, a scalar `scale` that multiplies x, and a boolean `mask` if `masked`.
"""

import dataclasses

import numpy as np

from jaxlstm._runtime import axes


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: str
    log: bool
    x_dtype: np.dtype
    y_dtype: np.dtype
    rank: int
    axis: int  # not negative
    masked: bool
    scaled: bool  # whether the scale may be other than 1
    x_is_temporary: bool  # so `simd` may overwrite it, and dy, which is likely to be one too

    def axes_of(self, name: str) -> axes.Axes:
        """Every array but the scale has the shape of x."""
        batch = axes.batch_axes(self.rank - 1)
        return () if name == "scale" else (*batch[: self.axis], "classes", *batch[self.axis :])
