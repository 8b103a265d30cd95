"""What a trial runs, where it runs, and what it finds."""

import dataclasses
import reprlib
import sys
from typing import Any, NamedTuple

MODES = ("inference", "training")

# The kernels must take at most this share of xla's time.
_WINNING_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class Case:
    """A call on which to try the kernels. It stands for every call with the same `name`.

    Attributes:
        function: "softmax", "log_softmax", "cross_entropy", or the name of a cell.
        dtype: The name of the input's type.
        rows: The size of the batch, for each model.
        width: A recurrent layer's H, or the number of classes.
        steps: A recurrent layer's T.
        models: The number of sets of weights, or directions, that `vmap` runs at once.
        columns: The number of elements after the axis of a softmax.
        traits: The options that change the code that runs, such as "masked".
        kernel: The recurrent kernel that the call would run.
    """

    function: str
    dtype: str
    rows: int
    width: int
    steps: int = 1
    models: int = 1
    columns: int = 1
    traits: tuple[str, ...] = ()
    kernel: str | None = None

    @property
    def name(self) -> str:
        """Describes the class of calls, as in "gru float16 width<=384 rows<=64 steps>=32"."""
        top = _next_power_of_two(self.width)
        width = top * 3 // 4 if self.width <= top * 3 // 4 else top
        words = [self.function, self.dtype, *self.traits, f"width<={width}"]
        if self.width % 8:  # so that rows do not start on 16-byte boundaries
            words.append("unaligned")
        sizes = {"rows": self.rows, "models": self.models, "columns": self.columns}
        words += [f"{axis}<={_next_power_of_two(n)}" for axis, n in sizes.items() if n > 1]
        if self.steps > 1:
            words.append(f"steps>={self.steps}")
        return " ".join([*words, f"kernel={self.kernel}"] if self.kernel else words)


class Setup(NamedTuple):
    """All that a verdict depends on, besides its case.

    Attributes:
        card: The name of the GPU.
        driver: The version of its driver.
        build: A digest of the CUDA module's file.
        jaxlib: The version of jaxlib, on which the speed of `xla` depends.
    """

    card: str
    driver: str
    build: str
    jaxlib: str


class Times(NamedTuple):
    """The milliseconds that a call takes on each implementation."""

    cuda: float
    xla: float

    def __str__(self) -> str:
        return f"{self.cuda:.3g} ms against {self.xla:.3g} ms"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a trial found: a fault, or else times.

    Attributes:
        fault: What the kernels did wrong, as in "they crashed".
        times: For each of `MODES`, if there is no fault. Training is both passes together.
    """

    fault: str | None = None
    times: dict[str, Times] = dataclasses.field(default_factory=dict)

    def implementation(self, mode: str) -> str:
        """The one that `auto` takes."""
        if self.fault is not None:
            return "xla"
        times = self.times[mode]
        return "cuda" if times.cuda <= _WINNING_SHARE * times.xla else "xla"

    def __str__(self) -> str:
        if self.fault is not None:
            return f"the kernels failed, as {self.fault}"
        parts = (
            f"{self.times[mode]} in {mode}, which therefore runs on {self.implementation(mode)}"
            for mode in MODES
        )
        return "the kernels agreed with xla, and took " + ", and ".join(parts)

    def to_json(self) -> dict[str, object]:
        if self.fault is not None:
            return {"fault": self.fault}
        return {mode: self.times[mode]._asdict() for mode in MODES}

    @classmethod
    def from_json(cls, value: Any) -> "Verdict":
        """Raises ValueError unless `value` is as `to_json` makes it."""
        match value:
            case {"fault": str(fault)}:
                return cls(fault=fault)
            case {"inference": inference, "training": training}:
                return cls(times={"inference": _times(inference), "training": _times(training)})
        raise ValueError(f"{reprlib.repr(value)} is not a verdict")


class NoVerdict(Exception):
    """A trial showed nothing about the kernels: it could not start, say, or had too little room."""


class Lowering(NamedTuple):
    """The circumstances in which JAX lowers a program.

    Attributes:
        backend: The client that is to compile it, which need not have real devices.
        for_export: Whether `jax.export` is to serialise it.
    """

    backend: Any
    for_export: bool


def _times(value: Any) -> Times:
    match value:
        # A tool that rewrites JSON may turn 2.0 into 2.
        case {"cuda": float(cuda) | int(cuda), "xla": float(xla) | int(xla)}:
            if all(0 < time < sys.float_info.max for time in (cuda, xla)):
                return Times(float(cuda), float(xla))
    raise ValueError(f"{reprlib.repr(value)} is not a pair of times")


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
