"""One row of the benchmark of idioms."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Program = Callable[..., Any]
Shapes = Sequence[Sequence[int]] | None  # None stands for a group's own

_RNG = np.random.default_rng(0)


class Case(NamedTuple):
    """Two programs that take the same arguments and give the same results.

    Cases with the same `work` share a line of the table. `against` names the peer.
    """

    work: str
    sizes: Sequence[int]
    ours: Program
    peer: Program
    args: Sequence[Any]
    against: str = "plain JAX"


Cases = Iterator[Case]


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32) * np.float32(scale)


def labels(classes: int, *shape: int) -> np.ndarray:
    return _RNG.integers(0, classes, shape, np.int32)
