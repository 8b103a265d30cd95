"""Loggers that write training speed and metrics through a tensorboardX `SummaryWriter`."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._runtime import arguments

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter  # type: ignore[import-untyped]

__all__ = ["Speedometer", "ValidationLogger"]

PerBatch = ArrayLike | Sequence[ArrayLike]


class Speedometer:
    """Logs samples per second and the mean of each training metric, every so many steps.

    Call it after each step. It waits for the device only when it logs. The first call, which
    follows compilation, logs its metrics with no speed and starts the clock.

    Args:
        writer: Where to write. The caller closes it.
        every: It logs whenever `step` reaches or passes a multiple of this.
        unit: What a sample is called. The speed's tag is `{prefix}/{unit}_per_second`.
        prefix: The group of the tags. A metric's is `{prefix}/{name}`.

    Examples:
        >>> from tensorboardX import SummaryWriter
        >>> with SummaryWriter("runs/example") as writer:
        ...     speedometer = jaxlstm.tensorboard.Speedometer(writer, every=10)
        ...     for step in range(1, 31):
        ...         logged = speedometer(step, {"loss": jnp.float32(1 / step)}, samples=32)
        >>> sorted(logged)
        ['loss', 'samples_per_second']
    """

    def __init__(
        self,
        writer: "SummaryWriter",
        *,
        every: int = 50,
        unit: str = "samples",
        prefix: str = "train",
    ) -> None:
        self._scalars = _Scalars(writer, prefix)
        self._every = arguments.count("every", every)
        self._speed_name = f"{_name('unit', unit)}_per_second"
        self._pending: list[tuple[ArrayLike, dict[str, Any]]] = []
        self._step = 0
        self._since: float | None = None  # when the pending steps began; None while stopped
        self._total_samples = self._total_seconds = 0.0

    def __call__(
        self, step: int, metrics: Mapping[str, ArrayLike], *, samples: ArrayLike
    ) -> dict[str, float] | None:
        """Records a step, and returns the values that it logged, if it did.

        Args:
            step: The step's number, on the host.
            metrics: Results of the step, by name. They are what it waits for, so there must be
                at least one. An array counts as its mean.
            samples: How many samples were processed since the last call. An array, such as a
                ragged batch's lengths, counts as its sum.
        """
        _check(step, metrics)
        if self._speed_name in metrics:
            raise ValueError(f"`metrics` must not hold {self._speed_name!r}, the speed's own name.")
        is_due = step // self._every != self._step // self._every
        self._step = step
        self._pending.append((_snapshot(samples), {n: _snapshot(v) for n, v in metrics.items()}))
        return self._log() if is_due or self._since is None else None

    def start(self) -> None:
        """Starts a stopped clock now, to time the next step too. That step must be compiled."""
        if self._since is None:
            self._since = time.perf_counter()

    def stop(self) -> dict[str, float] | None:
        """Logs and returns what is pending, and stops the clock until the next call or `start`.

        Use it when training ends, and before validating, saving or compiling again.
        """
        values = self._log() if self._pending else None
        self._since = None
        return values

    @property
    def mean_speed(self) -> float:
        """Samples per second over all the timed steps logged so far. NaN if there are none."""
        return self._total_samples / self._total_seconds if self._total_seconds else math.nan

    def _log(self) -> dict[str, float]:
        pending, self._pending = jax.device_get(self._pending), []
        now = time.perf_counter()
        history: dict[str, list[float]] = {}
        for _, metrics in pending:
            for name, value in metrics.items():
                history.setdefault(name, []).append(_metric(name, value).mean())
        values = {name: float(np.mean(means)) for name, means in history.items()}
        samples = float(sum(_amounts("samples", amount).sum() for amount, _ in pending))
        if self._since is not None:
            values[self._speed_name] = samples / (now - self._since)
            self._total_samples += samples
            self._total_seconds += now - self._since
        self._since = now
        return self._scalars.write(self._step, values)


class ValidationLogger:
    """Logs the metrics of a pass over held-out data.

    Args:
        writer: Where to write. The caller closes it.
        prefix: The group of the tags. A metric's is `{prefix}/{name}`.

    Examples:
        >>> from tensorboardX import SummaryWriter
        >>> with SummaryWriter("runs/example") as writer:
        ...     validation = jaxlstm.tensorboard.ValidationLogger(writer)
        ...     validation(100, {"loss": [1.0, 4.0]}, weights=[32, 16])
        {'loss': 2.0}
    """

    def __init__(self, writer: "SummaryWriter", *, prefix: str = "validation") -> None:
        self._scalars = _Scalars(writer, prefix)

    def __call__(
        self, step: int, metrics: Mapping[str, PerBatch], *, weights: PerBatch | None = None
    ) -> dict[str, float]:
        """Logs the mean of each metric, and returns those means.

        Args:
            step: The training step that was validated, on the host.
            metrics: By name, a scalar, an array, or a list with a value for each batch.
            weights: The weight of each value, in the metrics' shape: the batches' sizes, say, or
                a mask. A value of weight 0 has no effect, even if it is NaN.
        """
        _check(step, metrics)
        if weights is not None:
            weights = _amounts("weights", weights)
            if not weights.any():
                raise ValueError("`weights` must have a positive entry, but has none.")
        means = {}
        for name, value in metrics.items():
            value = _metric(name, value)
            if weights is not None:
                arguments.check_shape(_label(name), value, weights.shape, "that of `weights`")
                value = np.where(weights > 0, value, 0)
            means[name] = float(np.average(value, weights=weights))
        return self._scalars.write(step, means)


class _Scalars:
    """One group of a writer's tags."""

    def __init__(self, writer: "SummaryWriter", prefix: str) -> None:
        if not hasattr(writer, "add_scalar"):
            raise TypeError(
                f"`writer` must be a SummaryWriter, but is {writer!r}. For a folder, pass "
                "`tensorboardX.SummaryWriter(folder)`."
            )
        self._writer, self._prefix = writer, _name("prefix", prefix)

    def write(self, step: int, values: dict[str, float]) -> dict[str, float]:
        for name, value in values.items():
            self._writer.add_scalar(f"{self._prefix}/{name}", value, step)
        return values


def _snapshot(value: ArrayLike) -> ArrayLike:
    """The caller may refill a list or a NumPy array before it is logged. JAX's cannot change."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)


def _name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a string, but is {value!r}.")
    if not value:
        raise ValueError(f"`{name}` must not be empty.")
    return value


def _check(step: object, metrics: object) -> None:
    """Checks what can be checked without waiting for the device."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`metrics` must map names to values, but is a {type(metrics).__name__}.")
    if not metrics:
        raise ValueError("`metrics` must hold at least one value, but is empty.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([*metrics.values()])):
        raise TypeError("`metrics` is traced. Call the logger outside `jit` and other transforms.")
    if isinstance(step, bool) or not isinstance(step, int | np.integer):
        raise TypeError(f"`step` must be an integer on the host, but is a {type(step).__name__}.")


def _label(name: str) -> str:
    return f"metrics[{name!r}]"


def _metric(name: str, value: object) -> Any:
    result = _numbers(_label(name), value)
    if not result.size:
        raise ValueError(f"`{_label(name)}` must hold at least one value, but is empty.")
    return result


def _amounts(name: str, value: object) -> np.ndarray:
    result = _numbers(name, value)
    if (is_bad := ~np.isfinite(result) | (result < 0)).any():
        raise ValueError(f"`{name}` must be finite and at least 0, but has {result[is_bad][0]}.")
    return result


def _numbers(name: str, value: object) -> np.ndarray:
    """The value on the host, in float64 so that sums of 16-bit values lose nothing."""
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a real number or an array of them, but is a {type(value).__name__}."
        ) from error
