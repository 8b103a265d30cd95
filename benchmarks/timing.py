"""Times several functions against each other, and describes the machine that did it."""

import dataclasses
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping

# Each library leaves its threads spinning for a while, which would slow whichever ran next.
PAUSE_SECONDS = 0.05
BURST_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median over the rounds, and their interquartile range as a share of it."""

    milliseconds: float
    spread: float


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


def processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()}, {cores()} cores"
