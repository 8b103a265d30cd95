"""Makes a trial in a child process, since a kernel's fault ruins its process's CUDA context.

The child is `jaxlstm._check.child`. It reads a pickled `Order` from its standard input. It prints
`KERNELS_START` once all else has worked, so that whatever goes wrong after that line is the
kernels' fault. Its last line is `VERDICT` and the verdict in JSON, or `ERROR` and an exception.
"""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from typing import NamedTuple

from jaxlstm._runtime.trials.types import Case, NoVerdict, Setup, Verdict

KERNELS_START = "jaxlstm trial: running the kernels"
VERDICT = "jaxlstm trial: verdict "
ERROR = "jaxlstm trial: error "

TOTAL_SECONDS = 240  # most of which are for compiling on a busy machine
KERNEL_SECONDS = 60  # of those, from `KERNELS_START` on; the driver may have PTX to assemble

# XLA passes on some failures of CUDA and cuBLAS to allocate as INTERNAL, with these names inside.
_OUT_OF_MEMORY = re.compile(
    "RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED|MemoryError|bad_alloc", re.IGNORECASE
)

# By default the parent holds three quarters of the card's memory.
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "default",
    "XLA_CLIENT_MEM_FRACTION": "0.2",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # the older name, which JAX refuses beside the newer
    "JAX_DISABLE_JIT": "0",
    "JAX_DEBUG_NANS": "0",
}


class Order(NamedTuple):
    """What the child is to do.

    Attributes:
        case: What to try.
        setup: The parent's. The child makes no trial if its own is different.
        device: The number of the card, among those that CUDA shows.
        kernel_seconds: How long after `KERNELS_START` the child is to end itself by SIGALRM. So a
            hung kernel frees the card even if the parent has been killed.
    """

    case: Case
    setup: Setup
    device: int
    kernel_seconds: int


def run(case: Case, setup: Setup, device: int) -> Verdict:
    """Waits for the trial's verdict, or raises NoVerdict."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise NoVerdict("this program has no Python interpreter to start")
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "jaxlstm._check.child"],
            input=pickle.dumps(Order(case, setup, device, KERNEL_SECONDS)),
            capture_output=True,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            timeout=TOTAL_SECONDS,
        )
    except OSError as error:
        raise NoVerdict(f"its process could not start ({error})") from error
    except subprocess.TimeoutExpired as error:
        raise NoVerdict(f"it took more than {TOTAL_SECONDS} s") from error
    return _verdict(child)


def _verdict(child: subprocess.CompletedProcess[bytes]) -> Verdict:
    output = child.stdout.decode(errors="replace")
    if verdict := _line_after(VERDICT, output):
        return Verdict.from_json(json.loads(verdict))
    error = _line_after(ERROR, output)
    cause = error[:300] or _cause_of_death(child)
    if KERNELS_START not in output:
        raise NoVerdict(f"it failed before the kernels ran ({cause})")
    if _OUT_OF_MEMORY.search(error or cause):
        raise NoVerdict(f"there was too little free memory ({cause})")
    if -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        raise NoVerdict(f"it was stopped from outside ({cause})")
    if -child.returncode == signal.SIGALRM:
        return Verdict(fault=f"they did not finish in {KERNEL_SECONDS} s")
    return Verdict(fault=f"they crashed ({cause})")


def _line_after(marker: str, output: str) -> str:
    return output.partition(marker)[2].partition("\n")[0]


def _cause_of_death(child: subprocess.CompletedProcess[bytes]) -> str:
    if child.returncode < 0:
        return signal.strsignal(-child.returncode) or f"signal {-child.returncode}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line[:300] or f"exit status {child.returncode}"
