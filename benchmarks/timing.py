"""Times several functions against each other, and describes the machine that did it."""

import dataclasses
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

# Each library leaves its threads spinning for a while, which would slow whichever ran next.
PAUSE_SECONDS = 0.05
BURST_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median over the rounds, and their interquartile range as a share of it."""

    milliseconds: float
    spread: float

    def __str__(self) -> str:
        return f"{self.milliseconds:.3g} ±{self.spread / 2:.0%}"


class Table:
    """Prints rows of timings as they come, with the first one's speed-up over each peer."""

    def __init__(self, *labels: str) -> None:
        self.labels = labels

    def add(self, labels: Sequence[str], times: Mapping[str, Timing]) -> None:
        ours, *peers = (name for name in times if name != "copy")
        if self.labels:  # the header, once
            header = [*self.labels, *times, *(f"against {peer}" for peer in peers)]
            print("| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
            self.labels = ()
        ratios = (f"{times[peer].milliseconds / times[ours].milliseconds:.2f}x" for peer in peers)
        print("| " + " | ".join([*labels, *map(str, times.values()), *ratios]) + " |", flush=True)


def jitted(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """A function that queues some calls, one by default, and waits for the last one's results."""
    compiled, on_device = jax.jit(function), jax.device_put(args)

    def run(calls: int = 1) -> Any:
        for _ in range(calls):
            results = compiled(*on_device)
        return jax.block_until_ready(results)

    return run


def relative_error(actual: Any, expected: Any) -> float:
    """As a share of the norm of `expected`. `actual` may be a PyTorch tensor."""
    if hasattr(actual, "cpu"):
        actual = actual.double().cpu()
    actual, expected = (np.asarray(a).astype(np.float64) for a in (actual, expected))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def interleave(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Takes the functions in turn, so that a slow spell of the machine hits them all.

    Each must block until its work is done. A turn is one untimed call, then a burst of timed ones.
    """
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(PAUSE_SECONDS)
            function()
            burst: list[float] = []
            while sum(burst) < BURST_SECONDS:
                start = time.perf_counter()
                function()
                burst.append(time.perf_counter() - start)
            samples[name].append(statistics.median(burst))

    def summary(seconds: list[float]) -> Timing:
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        return Timing(1e3 * median, (high - low) / median)

    return {name: summary(seconds) for name, seconds in samples.items()}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def machine() -> str:
    if on_gpu():
        return jax.devices()[0].device_kind
    info = pathlib.Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()}, {cores()} cores"
