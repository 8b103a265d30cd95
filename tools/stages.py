"""What each stage of `make gpu-check` runs, and for how long."""

import dataclasses
import os
import pathlib
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence

ROOT = pathlib.Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"  # the package with its compiled modules, ahead of any installed one

# -P keeps the source folder, which has no compiled modules, off the path.
PYTHON = sys.executable, "-P"
WORKERS = min(12, os.cpu_count() or 1)
DTYPES = "bfloat16", "float16", "float32"

# The stages of `quick`, each with the second at which it is stopped. So time that one leaves goes
# to the next, and the headline's times are there within five minutes.
QUICK = {"build": 240, "headline": 300, "kernels": 390, "memcheck": 480}

_IS_FRESH = """
import sys, jaxlstm._cuda as module
assert module.__file__.startswith(sys.argv[1]), "an editable jaxlstm hides this build"
"""
# Tuning XLA's own products would take most of the tests' time.
_UNTUNED = "--xla_gpu_autotune_level=0"

Command = Sequence[object]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Some commands with one time limit.

    Attributes:
        seconds: The limit.
        commands: They run in order until one fails, unless the stage is parallel or a report.
        environment: The stage's own variables.
        is_parallel: Whether the commands run side by side, so that one's crash hides no other.
        is_report: Whether the log is printed as it is written.
    """

    seconds: int
    commands: Sequence[Command]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_parallel: bool = False
    is_report: bool = False


def stages(kernels: Sequence[str], output: pathlib.Path, rehearse: bool) -> dict[str, Stage]:
    """All of them, in order. `kernels` names the recurrent kernels of the build."""
    python = (*PYTHON, "-m", "emulated_gpu", "-P") if rehearse else PYTHON
    headline, grid = ("tiny", "tiny") if rehearse else ("headline", "grid")
    sample = ("--lstm", 3, 2, 8) if rehearse else ("--dtype", "bfloat16")
    loops = ["--only", "gru_with_resets", "layer_norm_lstm", "slstm", "min_gru", "--shape"]
    loops += ["5", "2", "16"] if rehearse else ["128", "32", "128", "--shape", "128", "64", "512"]

    def tool(name: str, *args: object) -> Command:
        return [*python, ROOT / "tools" / f"{name}.py", *args]

    def report(seconds: int, *commands: Command, **environment: str) -> Stage:
        return Stage(seconds, commands, environment, is_report=True)

    checks = [tool("check_kernels", name) for name in (*kernels, "rows")]
    return {
        "build": _build(rehearse),
        "headline": report(
            240, tool("time_layers", headline, "float16"), tool("time_rows", headline, "bfloat16")
        ),
        "kernels": Stage(180, checks, {"XLA_FLAGS": _UNTUNED}, is_parallel=True),
        "memcheck": _sanitizer("memcheck", 300, checks, rehearse),
        "trials": report(
            300,
            tool("check_auto"),
            [*python, "-m", "jaxlstm", "check", "--again", *sample],
            JAXLSTM_TRIALS="1",
            XDG_CACHE_HOME=str(BUILD / "cache"),
        ),
        "racecheck": _sanitizer("racecheck", 360, checks, rehearse),
        "test-layers": _pytest("cuda", ["recurrence"]),
        "test-cells": _pytest("cuda", ["cell", "gru", "cuda_kernels", "cuda_fast"]),
        "test-rows": _pytest("cuda", ["softmax", "cross_entropy", "row_transforms", "cuda_rows"]),
        "test-transforms": _pytest("cuda", ["transforms", "cell_transforms"]),
        "test-graphs": _pytest(
            "cuda and (types or largest or options)",
            ["recurrence", "cuda_kernels", "softmax"],
            "--xla_gpu_graph_min_graph_size=1",
        ),
        **{
            f"time-{dtype}": report(360, tool("time_layers", grid, dtype, "--every-kernel"))
            for dtype in DTYPES
        },
        "time-rows": report(240, tool("time_rows", grid, "bfloat16", "float32")),
        "time-loops": report(240, [*python, ROOT / "benchmarks/loops.py", "training", *loops]),
        **{
            f"table-{dtype}": Stage(
                360, [tool("measure_table", grid, dtype, output / "measured.json")]
            )
            for dtype in DTYPES
        },
    }


def _build(rehearse: bool) -> Stage:
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"]
    settings += [f"-DCMAKE_CUDA_ARCHITECTURES={90 if rehearse else 'native'}"]
    commands = [
        [cmake, "-E", "rm", "-rf", SITE],
        [cmake, "-S", ROOT, "-B", BUILD, *settings, "-DJAXLSTM_CUDA=ON", "-DJAXLSTM_ONEDNN=OFF"],
        [cmake, "--build", BUILD, "--parallel", os.cpu_count()],
        [cmake, "-E", "copy_directory", ROOT / "jaxlstm", SITE / "jaxlstm"],
        [cmake, "--install", BUILD, "--prefix", SITE],
        [*PYTHON, "-m", "jaxlstm"],
        [*PYTHON, "-c", _IS_FRESH, SITE],
    ]
    return Stage(300, commands)


def _sanitizer(tool: str, seconds: int, commands: Sequence[Command], rehearse: bool) -> Stage:
    # XLA provokes API errors on purpose, and its own kernels are not the ones in question.
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=jaxlstm"]
    prefix = [] if rehearse else ["compute-sanitizer", f"--tool={tool}", *flags]
    # With an allocation for each buffer, an overrun does not land in XLA's own pool.
    environment = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": f"{_UNTUNED} --xla_gpu_enable_command_buffer=",
    }
    return Stage(
        seconds, [[*prefix, *command] for command in commands], environment, is_parallel=True
    )


def _pytest(only: str, files: Sequence[str], xla_flags: str = "") -> Stage:
    paths = (ROOT / "tests" / f"test_{name}.py" for name in files)
    command = [*PYTHON, "-m", "pytest", "-v", "--tb=short", "-n", WORKERS, *paths, "-k", only]
    return Stage(360, [command], {"XLA_FLAGS": f"{_UNTUNED} {xla_flags}"})
