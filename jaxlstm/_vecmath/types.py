"""What is static about a call of an elementwise function."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Options:
    implementation: str
    function: str
    dtype: np.dtype
