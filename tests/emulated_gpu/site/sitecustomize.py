"""Python runs this as it starts. It installs the emulated GPU, and plants what TRIAL_FAULT names.

These faults are the ones that the emulator lacks, since they would take the tests' process down.
"""

import os
import signal
import time
from unittest import mock

import emulated_gpu
import jax

from jaxlstm._recurrence import cuda, reference


def run_before(module, name, action):
    """Every compiled program that uses the function will first call `action`."""
    real = getattr(module, name)

    def function(*args, **options):
        jax.debug.callback(action)
        return real(*args, **options)

    setattr(module, name, function)


with mock.patch("builds.cmake", return_value=os.environ["EMULATOR_BUILD"]):
    emulated = emulated_gpu.installed()
    emulated.__enter__()

match os.environ.get("TRIAL_FAULT"):
    case "segfault":
        run_before(cuda, "backward", lambda: signal.raise_signal(signal.SIGSEGV))
    case "hang":
        run_before(cuda, "backward", lambda: time.sleep(3600))
    case "slow-xla":  # without which the emulator would never win
        run_before(reference, "run", lambda: time.sleep(0.25))
