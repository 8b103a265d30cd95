"""The one form of a softmax that every implementation takes.

Its operands are x, a scalar `scale` that multiplies x, and a boolean mask of x's shape if `masked`.
"""

import dataclasses

import numpy as np

from jaxlstm._runtime import sharding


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
    scale_is_traced: bool  # and so may need a gradient

    def operand_axes(self) -> list[sharding.Axes]:
        batch = sharding.batch_axes(self.rank - 1)
        x = (*batch[: self.axis], "classes", *batch[self.axis :])
        return [x, (), x][: 2 + self.masked]
