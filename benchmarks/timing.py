"""Checks several functions against each other, times them, and describes the machine."""

import concurrent.futures
import dataclasses
import os
import pathlib
import platform
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

BURST_SECONDS = 0.02
# A library's threads spin for a while after a call, which would slow whichever ran next. Ours and
# XLA's stop within the short pause.
SHORT_PAUSE_SECONDS, LONG_PAUSE_SECONDS = 0.005, 0.05
SPIN_LONG = "PyTorch", "ONNX Runtime", "onednn"

Runners = Mapping[str, Callable[[], Any]]  # each blocks until its work is done


@dataclasses.dataclass(frozen=True)
class Row:
    """What was measured for one piece of work at one size.

    Attributes:
        work: What was run, in words.
        sizes: Each size by its name.
        seconds: The time in each round, for ours and then for each peer.
        memory: The bytes of each compiled program's temporaries and results, where known.
        flops: The operations in the work's matrix products, where they are counted.
        peak: The machine's float32 GFLOP/s, if there are `flops` to compare with it.
        is_left_to_xla: Whether `auto` would take no kernel here.
        part: The part of a script that measured it, as in "lstm/training".
    """

    work: str
    sizes: Mapping[str, int]
    seconds: Mapping[str, Sequence[float]]
    memory: Mapping[str, int] = dataclasses.field(default_factory=dict)
    flops: int = 0
    peak: float | None = None
    is_left_to_xla: bool = False
    part: str = ""

    @property
    def ours(self) -> str:
        return next(iter(self.seconds))

    @property
    def peers(self) -> list[str]:
        return list(self.seconds)[1:]

    @property
    def gflops(self) -> float:
        return self.flops / self.median(self.ours) / 1e9

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def speed_up(self, peer: str) -> float:
        return self.median(peer) / self.median(self.ours)

    def memory_share(self, peer: str) -> float:
        return self.memory[self.ours] / self.memory[peer]


def named(names: str, sizes: Iterable[int]) -> dict[str, int]:
    """`named("T B", (3, 2))` is {"T": 3, "B": 2}."""
    return dict(zip(names.split(), sizes, strict=True))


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
    # np.linalg.norm would wake the threads of NumPy's BLAS, which then spin into the timing.
    return float(np.sqrt(np.square(actual - expected).sum() / (np.square(expected).sum() or 1)))


def check(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    """Raises unless each array of the tree `actual` is within the tolerance. NaN never is."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    if not (error := np.max([relative_error(*pair) for pair in pairs])) <= tolerance:
        raise ArithmeticError(f"{name} is off by {error:.1e}, and the limit is {tolerance:.1e}")


def interleave(runners: Runners, rounds: int) -> dict[str, list[float]]:
    """The seconds of one call in each round. The runners take turns, so that a slow spell of the
    machine hits them all. A turn is a pause, one untimed call, and a burst of timed ones."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    *_, previous = runners
    for _ in range(rounds):
        for name, run in runners.items():
            spins_long = previous.startswith(SPIN_LONG)
            time.sleep(LONG_PAUSE_SECONDS if spins_long else SHORT_PAUSE_SECONDS)
            run()
            burst, end = [], time.perf_counter() + BURST_SECONDS
            while not burst or time.perf_counter() < end:
                start = time.perf_counter()
                run()
                burst.append(time.perf_counter() - start)
            seconds[name].append(statistics.median(burst))
            previous = name
    return seconds


def compile_together(
    programs: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]],
) -> tuple[dict[str, Callable[[], Any]], dict[str, int]]:
    """From functions and their arguments, to runners and the bytes that each holds.

    Compiling takes most of a benchmark's time, so XLA compiles one program while Python traces the
    next. All that is over when this returns.
    """
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        futures = {
            name: threads.submit(jax.jit(function).lower(*args).compile)
            for name, (function, args) in programs.items()
        }
    runners, memory = {}, {}
    for name, (_, args) in programs.items():
        compiled, on_device = futures[name].result(), jax.device_put(args)
        runners[name] = lambda f=compiled, args=on_device: jax.block_until_ready(f(*args))
        analysis = compiled.memory_analysis()
        memory[name] = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    return runners, memory


def compare(
    work: str,
    sizes: Mapping[str, int],
    functions: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    rounds: int,
    tolerance: float,
) -> Row:
    """Compiles, checks and times our function and a peer's, which compute the same from `args`."""
    args = jax.device_put(args)  # once, so that both read the same memory
    runners, memory = compile_together({name: (f, args) for name, f in functions.items()})
    ours, peer = runners.values()
    check(f"{work} at {sizes}", ours(), peer(), tolerance)
    return Row(work, sizes, interleave(runners, rounds), memory)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def machine() -> str:
    if on_gpu():
        return jax.devices()[0].device_kind
    path = pathlib.Path("/proc/cpuinfo")
    info = dict(re.findall(r"^(.+?)\s*: (.*)", path.read_text(), re.M)) if path.exists() else {}
    name = info.get("model name", platform.machine())
    if "cpu family" in info:  # a virtual machine's name often leaves out the generation
        name += f" (family {info['cpu family']}, model {info['model']})"
    return f"{name}, {cores()} cores"


def peak() -> float | None:
    """The float32 GFLOP/s of peak.cc on all the cores. There is none for a GPU."""
    if on_gpu():
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, program = pathlib.Path(__file__).with_name("peak.cc"), f"{folder}/peak"
        flags = "-O3", "-march=native", "-pthread"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(cores())]))
