"""The process that makes one trial. `_runtime/trials/process.py` starts it, and says how."""

import json
import pickle
import resource
import signal
import sys

import jax

from jaxlstm._check.trial import Trial
from jaxlstm._runtime import extension
from jaxlstm._runtime.trials import machine, process
from jaxlstm._runtime.trials.types import NoVerdict


def main() -> None:
    order: process.Order = pickle.load(sys.stdin.buffer)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is to leave no core file behind
    jax.config.update("jax_platforms", extension.PLATFORMS["cuda"])
    jax.config.update("jax_cuda_visible_devices", str(order.device))
    if (setup := machine.setup(jax.devices()[0])) != order.setup:
        raise NoVerdict(f"it found {setup}, and not {order.setup}")
    trial = Trial(order.case)
    print(process.KERNELS_START, flush=True)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(order.kernel_seconds)
    print(process.VERDICT + json.dumps(trial.judge().to_json()), flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print(f"{process.ERROR}{type(error).__name__}:", *str(error).split(), flush=True)
        sys.exit(1)
