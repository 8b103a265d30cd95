"""Builds, tests, sanitises and times the CUDA kernels, offline. docs/gpu-check.md has the stages.

It uses the JAX, Flax, PyTorch, pytest, nanobind and CMake that are installed, and installs nothing.
Each stage has a time limit, and writes STAGE.log and its line of summary.json as it ends.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import stages

# A rehearsal builds the emulator and runs on it, perhaps with few cores.
REHEARSAL_SLOWDOWN = 10
LINES_OF_A_FAILURE = 25
FINDING = "* "  # starts a line of a log that is printed even if its stage passes

PASSED, FAILED, TIMED_OUT = "passed", "failed", "timed out"

running: set[subprocess.Popen] = set()


def shared_environment(rehearse: bool) -> dict[str, str]:
    paths = [stages.SITE, stages.ROOT / "tests", stages.ROOT / "benchmarks"]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, os.getenv("PYTHONPATH")]))),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch and other workers share the card
        "JAXLSTM_REQUIRE": "cuda",
        "JAXLSTM_TRIALS": "0",
        "JAXLSTM_TEST_ON_GPU": "0" if rehearse else "1",
        "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
    }


def kill(process: subprocess.Popen) -> None:
    """With its workers, which could hold the card."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_command(
    command: stages.Command, environment: Mapping[str, str], log: IO[str], deadline: float
) -> str:
    words = list(map(str, command))
    print("$", shlex.join(words), file=log, flush=True)
    if not shutil.which(words[0]):
        print(f"{words[0]} is not installed", file=log, flush=True)
        return FAILED
    options = {"stdout": log, "stderr": log, "env": environment, "cwd": stages.ROOT}
    process = subprocess.Popen(words, **options, start_new_session=True)
    running.add(process)
    try:
        return FAILED if process.wait(deadline - time.monotonic()) else PASSED
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        kill(process)
        process.wait()
        running.remove(process)


def run_in_parallel(
    commands: Sequence[stages.Command],
    environment: Mapping[str, str],
    log: IO[str],
    deadline: float,
) -> str:
    """The log gets each command's output in one piece, and ends with those that did not pass."""

    def run(command: stages.Command) -> tuple[str, str]:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            result = run_command(command, environment, output, deadline)
            output.seek(0)
            return result, output.read()

    pool = concurrent.futures.ThreadPoolExecutor(stages.WORKERS)
    try:
        outcomes = sorted(pool.map(run, commands), key=lambda outcome: outcome[0] != PASSED)
    finally:  # Ctrl-C reaches only this thread
        pool.shutdown(wait=False, cancel_futures=True)
        for process in list(running):
            kill(process)
    log.writelines(f"{output}That {result}.\n\n" for result, output in outcomes)
    return outcomes[-1][0]


@contextlib.contextmanager
def printing(log_path: pathlib.Path) -> Iterator[None]:
    """Prints a log while it is written, so that a run that is cut short has shown what it found."""
    has_ended = threading.Event()

    def follow() -> None:
        with log_path.open(errors="replace") as log:
            while not has_ended.wait(0.2):
                print(log.read(), end="", flush=True)
            print(log.read(), end="", flush=True)

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def run_stage(
    stage: stages.Stage, environment: dict[str, str], log_path: pathlib.Path, seconds: float
) -> str:
    environment, deadline = environment | dict(stage.environment), time.monotonic() + seconds
    with log_path.open("w") as log:
        if stage.is_parallel:
            return run_in_parallel(stage.commands, environment, log, deadline)
        results = (run_command(command, environment, log, deadline) for command in stage.commands)
        if stage.is_report:  # each of whose commands stands alone
            with printing(log_path):
                results = iter(list(results))
        return next((result for result in results if result != PASSED), PASSED)


def built_kernels(environment: Mapping[str, str]) -> list[str]:
    code = "import jaxlstm._cuda as module; print(*module.kernels)"
    return subprocess.check_output([*stages.PYTHON, "-c", code], env=environment, text=True).split()


def parse_arguments() -> argparse.Namespace:
    """`stages` becomes the whole list to run, which always starts with the build."""
    known = list(stages.stages([], pathlib.Path(), False))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"quick, or any of {', '.join(known)}; the default is all")
    add("--output", type=pathlib.Path, default=stages.ROOT / "runs" / "gpu-check")
    add("--rehearse", action="store_true", help="use the CPU and the emulator")
    args = parser.parse_args()
    if unknown := set(args.stages) - {"quick", *known}:
        parser.error(f"the stages are quick, {', '.join(known)}; there is no {', '.join(unknown)}")
    args.is_quick = args.stages == ["quick"]
    named = (
        stage for name in args.stages for stage in (stages.QUICK if name == "quick" else [name])
    )
    args.stages = list(dict.fromkeys(["build", *(named if args.stages else known)]))
    args.output = args.output.resolve()
    return args


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    environment, slowdown = shared_environment(args.rehearse), REHEARSAL_SLOWDOWN**args.rehearse
    known = stages.stages([], args.output, args.rehearse)
    summary_path = args.output / "summary.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    first_start = time.monotonic()
    for name in args.stages:
        stage, log_path, start = known[name], args.output / f"{name}.log", time.monotonic()
        limit = stage.seconds * slowdown
        if args.is_quick:
            limit = first_start + stages.QUICK[name] * slowdown - start
        result = run_stage(stage, environment, log_path, limit)
        seconds = round(time.monotonic() - start)
        summary[name] = {"result": result, "seconds": seconds, "rehearsal": args.rehearse}
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        if not stage.is_report:
            lines = log_path.read_text(errors="replace").splitlines()
            findings = [line for line in lines if line.startswith(FINDING)]
            for line in findings + lines[-LINES_OF_A_FAILURE:] * (result != PASSED):
                print(line)
        print(f"{name}: {result} in {seconds} s" + " (rehearsal)" * args.rehearse, flush=True)
        if name == "build":
            if result != PASSED:
                sys.exit(f"See {log_path}")
            known = stages.stages(built_kernels(environment), args.output, args.rehearse)
    if failed := [name for name in args.stages if summary[name]["result"] != PASSED]:
        sys.exit(f"See the logs of {', '.join(failed)} in {args.output}")


if __name__ == "__main__":
    main()
