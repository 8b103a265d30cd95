"""Times whole training steps, optimiser included, against Flax with Optax and against PyTorch."""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import steps_jax
import steps_work
import timing

WORK = {
    "small": functools.partial(steps_work.word_model, 10_000, 200, 20, 20),
    "wide": functools.partial(steps_work.word_model, 33_278, 200, 20, 20),
    "medium": functools.partial(steps_work.word_model, 10_000, 650, 20, 35),
    "tagger": functools.partial(steps_work.tagger, 10_000, 17, 128, 32, 50),
    "ppo": functools.partial(steps_work.ppo, 64, 6, 128, 32, 128),
}
PEERS = "Flax", "PyTorch", "bfloat16"  # the last is jaxlstm in that type
CHECKED_STEPS = 3


def trainer(name: str, work: steps_work.Work, dtype: str) -> Callable[[], float]:
    if name == "PyTorch":
        import steps_pytorch

        return steps_pytorch.trainer(work, dtype)
    library = steps_jax.Flax if name == "Flax" else steps_jax.Ours
    return steps_jax.trainer(library(name if name == "bfloat16" else dtype), work)


def measure(work: steps_work.Work, args: argparse.Namespace) -> dict[str, timing.Timing]:
    runners = {name: trainer(name, work, args.dtype) for name in ("jaxlstm", *args.only)}
    # How far the loss falls depends on every gradient and on the optimiser.
    losses = {name: [run() for _ in range(CHECKED_STEPS)] for name, run in runners.items()}
    for name in args.only:
        is_rounded = "bfloat16" in (name, args.dtype) or timing.on_gpu()
        found, ours = ([own[0], own[0] - own[-1]] for own in (losses[name], losses["jaxlstm"]))
        if not np.allclose(found, ours, rtol=0.1 if is_rounded else 2e-3, atol=0):
            raise SystemExit(f"{name} has the losses {losses[name]}, not {losses['jaxlstm']}")
    return timing.interleave(runners, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--work", nargs="+", choices=WORK, default=list(WORK))
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="to compute in")
    present = PEERS[:2] if importlib.util.find_spec("torch") else PEERS[:1]
    add("--only", nargs="*", choices=PEERS, default=present, help="the peers to time")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(timing.machine(), "\nMedian ms for a step\n")
    table = timing.Table("model", "sizes")
    for name in args.work:
        work = WORK[name]()
        table.add([name, work.sizes], measure(work, args))


if __name__ == "__main__":
    main()
