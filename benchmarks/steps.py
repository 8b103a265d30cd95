"""Times whole training steps, optimiser included, against Flax with Optax and against PyTorch."""

import argparse
from collections.abc import Callable, Iterator, Sequence

import layouts
import numpy as np
import report
import steps_jax
import steps_work
import timing
from timing import Row

MODELS = {
    "small": ("Word model", steps_work.word_model, (10_000, 200, 20, 20)),
    "wide": ("Word model", steps_work.word_model, (33_278, 200, 20, 20)),
    "medium": ("Word model", steps_work.word_model, (10_000, 650, 20, 35)),
    "tagger": ("Tagger", steps_work.tagger, (10_000, 17, 128, 32, 50)),
    "ppo": ("PPO", steps_work.ppo, (64, 6, 128, 32, 128)),
}
QUICK_SIZE = 17  # the largest, under --quick
IN_BFLOAT16 = "jaxlstm in bfloat16"
CHECKED_STEPS = 3


def trainers(work: steps_work.Work) -> dict[str, Callable[[], float]]:
    import steps_pytorch  # here, so that laying out kept times does not wait for PyTorch

    runners = {
        "jaxlstm": steps_jax.trainer(steps_jax.Ours("float32"), work),
        "Flax": steps_jax.trainer(steps_jax.Flax(), work),
        "PyTorch": steps_pytorch.trainer(work),
    }
    if work.model == "words":
        runners[IN_BFLOAT16] = steps_jax.trainer(steps_jax.Ours("bfloat16"), work)
    return runners


def models(options: argparse.Namespace) -> Iterator[Row]:
    for label, build, sizes in map(MODELS.get, options.only or MODELS):
        work = build(*(min(size, QUICK_SIZE) if options.quick else size for size in sizes))
        runners = trainers(work)
        losses = {name: [run() for _ in range(CHECKED_STEPS)] for name, run in runners.items()}
        # How far the loss falls depends on every gradient and on the optimiser.
        falls = {name: [first, first - last] for name, (first, *_, last) in losses.items()}
        for name in runners:
            tolerance = 0.1 if name == IN_BFLOAT16 or timing.on_gpu() else 2e-3
            if not np.allclose(falls[name], falls["jaxlstm"], rtol=tolerance, atol=0):
                raise ArithmeticError(
                    f"{name} has the losses {losses[name]}, not {losses['jaxlstm']}"
                )
        yield Row(label, work.sizes, timing.interleave(runners, options.rounds))


def layout(rows: Sequence[Row]) -> list[layouts.Line]:
    lines = [{"Model": row.work} | layouts.in_full(row) for row in rows]
    for line, row in zip(lines, rows, strict=True):
        if line.pop(f"Against {IN_BFLOAT16}", None):
            line["Our time in bfloat16"] = layouts.duration(row, IN_BFLOAT16)
    return lines


PARTS = {"models": models}
TABLES = {"steps": report.Table(["models"], layout)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, help="the models to time")
    report.main(parser, PARTS, TABLES, only=["small", "tagger", "ppo"])
