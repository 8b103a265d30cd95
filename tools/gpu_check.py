"""Builds, tests, sanitises and benchmarks the CUDA kernels, offline.

It uses the JAX, Flax, PyTorch, pytest, nanobind and CMake that are installed, and installs nothing.
Each stage has a time limit, and writes STAGE.log and its line of summary.json as it ends.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence

ROOT = pathlib.Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"  # the package with its compiled modules, ahead of any installed one

SHAPES = [
    (128, batch, units, units) for units in (128, 256, 512, 768, 1024) for batch in (16, 64, 256)
]
LONG_SHAPE = (1024, 16, 768, 768)

IS_FRESH = """
import sys, jaxlstm._cuda as module
assert module.__file__.startswith(sys.argv[1]), "an editable jaxlstm hides this build"
"""
# Tuning XLA's own products would take most of the tests' time.
UNTUNED = "--xla_gpu_autotune_level=0"
# A rehearsal builds the emulator and runs on it, perhaps with few cores.
REHEARSAL_SLOWDOWN = 5

Command = Sequence[object]


@dataclasses.dataclass(frozen=True)
class Stage:
    seconds: int
    commands: Sequence[Command]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


def stages(output: pathlib.Path, rehearse: bool) -> dict[str, Stage]:
    # -P keeps the source folder, which has no compiled modules, off the path.
    python = [sys.executable, "-P"]
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    settings = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"]
    build = [
        [cmake, "-E", "copy_directory", ROOT / "jaxlstm", SITE / "jaxlstm"],
        [cmake, "-S", ROOT, "-B", BUILD, *settings, "-DJAXLSTM_CUDA=ON", "-DJAXLSTM_ONEDNN=OFF"],
        [cmake, "--build", BUILD, "--parallel", os.cpu_count()],
        [cmake, "--install", BUILD, "--prefix", SITE],
        [*python, "-m", "jaxlstm"],
        [*python, "-c", IS_FRESH, SITE],
    ]

    def pytest(*files: str, only: str) -> Command:
        workers = ["-n", min(8, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") else []
        paths = (ROOT / "tests" / f"test_{name}.py" for name in files)
        return [*python, "-m", "pytest", "-v", "--tb=short", *workers, *paths, "-k", only]

    def sanitizer(tool: str) -> Stage:
        # XLA provokes API errors on purpose, and its own kernels are not the ones in question.
        flags = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=jaxlstm"]
        prefix = [] if rehearse else ["compute-sanitizer", f"--tool={tool}", *flags]
        # With an allocation for each buffer, an overrun does not land in XLA's own pool.
        environment = {
            "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
            "XLA_FLAGS": f"{UNTUNED} --xla_gpu_enable_command_buffer=",
        }
        return Stage(90, [[*prefix, *python, ROOT / "tools/sanitizer_cases.py"]], environment)

    def benchmark(dtype: str) -> Stage:
        shapes = [(3, 2, 4, 8)] if rehearse else [LONG_SHAPE, *SHAPES]
        flags = [part for shape in shapes for part in ("--shape", *shape)]
        flags += ["--dtype", dtype, "--mode", "training", "--rounds", 3, "--output", output / dtype]
        peers = ["lax.scan", "jax.experimental.rnn", "PyTorch", "cuda-step", "cuda-cooperative"]
        command = [sys.executable, ROOT / "benchmarks/lstm.py", *flags, "--only", *peers]
        return Stage(240, [command])

    rows = (
        [(8, 50)] if rehearse else [(65536, 1000), (8192, 10_000), (2048, 50_257), (1024, 128_000)]
    )
    softmax = [part for shape in rows for part in ("--shape", *shape)]
    softmax += ["--dtype", "bfloat16", "--work", "softmax", "log_softmax", "cross_entropy"]
    return {
        "build": Stage(300, build),
        "kernels": Stage(
            240,
            [
                pytest(
                    "recurrence",
                    "cell",
                    "gru",
                    "cuda_kernels",
                    "softmax",
                    "cross_entropy",
                    only="cuda",
                )
            ],
            {"XLA_FLAGS": UNTUNED},
        ),
        "graphs": Stage(
            90,
            [
                pytest(
                    "recurrence",
                    "cuda_kernels",
                    "softmax",
                    only="cuda and (types or largest or options)",
                )
            ],
            {"XLA_FLAGS": f"{UNTUNED} --xla_gpu_graph_min_graph_size=1"},
        ),
        "memcheck": sanitizer("memcheck"),
        "racecheck": sanitizer("racecheck"),
        **{f"benchmark-{dtype}": benchmark(dtype) for dtype in ("float16", "bfloat16", "float32")},
        "benchmark-softmax": Stage(
            120, [[sys.executable, ROOT / "benchmarks/softmax.py", *softmax]]
        ),
        "transforms": Stage(
            240,
            [pytest("transforms", "cell_transforms", "row_transforms", only="cuda")],
            {"XLA_FLAGS": UNTUNED},
        ),
    }


def run(stage: Stage, log_path: pathlib.Path, rehearse: bool) -> str:
    """Returns "passed", "failed" or "timed out"."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch and other workers share the card
        "JAXLSTM_REQUIRE": "cuda",
        "JAXLSTM_TEST_ON_GPU": "0" if rehearse else "1",
        "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
        **stage.environment,
    }
    deadline = time.monotonic() + stage.seconds * (REHEARSAL_SLOWDOWN if rehearse else 1)
    with log_path.open("w") as log:
        for command in stage.commands:
            words = list(map(str, command))
            print("$", *words, file=log, flush=True)
            if not shutil.which(words[0]):
                print(f"{words[0]} is not installed", file=log)
                return "failed"
            options = {"stdout": log, "stderr": log, "env": environment, "cwd": ROOT}
            process = subprocess.Popen(words, **options, start_new_session=True)
            try:
                if process.wait(deadline - time.monotonic()):
                    return "failed"
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:  # with its workers, which could hold the card
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="the default is all, in order")
    parser.add_argument("--output", type=pathlib.Path, default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and the emulator")
    args = parser.parse_args()
    output = args.output.resolve()
    known = stages(output, args.rehearse)
    if unknown := set(args.stages) - set(known):
        parser.error(f"the stages are {', '.join(known)}; there is no {', '.join(unknown)}")

    output.mkdir(parents=True, exist_ok=True)
    summary_path = output / "summary.json"
    summary = json.loads(summary_path.read_text()) if args.stages and summary_path.exists() else {}
    all_passed = True
    for name in args.stages or known:
        start = time.monotonic()
        result = run(known[name], output / f"{name}.log", args.rehearse)
        seconds = round(time.monotonic() - start)
        summary[name] = {"result": result, "seconds": seconds, "rehearsal": args.rehearse}
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {result} in {seconds} s" + " (rehearsal)" * args.rehearse, flush=True)
        all_passed &= result == "passed"
        if name == "build" and not all_passed:
            break
    sys.exit(0 if all_passed else f"See the logs in {output}")


if __name__ == "__main__":
    main()
