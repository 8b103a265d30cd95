"""Makes the trials of one type on this card, and adds their verdicts to the shipped table.

They all run in this process, which is many times faster than a process each.
"""

import argparse
import concurrent.futures
import itertools
import pathlib
import shutil
import sys

import jax
import timing

from jaxlstm._check import calls
from jaxlstm._check.trial import Trial
from jaxlstm._runtime.trials import machine, table
from jaxlstm._runtime.trials.types import Case

ROOT = pathlib.Path(__file__).resolve().parents[1]
SHIPPED = ROOT / "jaxlstm/_runtime/trials/measured.json"
AT_ONCE = 12  # trials that are compiled side by side, and that hold the card's memory together


def grid(dtype: str) -> list[Case]:
    """The most common calls come first, in case the time runs out."""
    layers = itertools.product(
        [(1, ()), (1, ("masked",)), (2, ("masked",))],
        ["lstm", "gru"],
        [128, 256, 512, 768, 1024],
        [16, 64, 256],
    )
    rows = itertools.product(
        ["softmax", "log_softmax", "cross_entropy"], [1024, 4096, 32_000, 50_257, 128_000]
    )
    return [Case(function, dtype, 1 << 16, width) for function, width in rows] + [
        Case(cell, dtype, batch, units, steps=128, models=models, traits=traits)
        for (models, traits), cell, units, batch in layers
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=("grid", "tiny"))
    parser.add_argument("dtype", choices=("float16", "bfloat16", "float32"))
    parser.add_argument("copy", type=pathlib.Path, help="where to write the new table as well")
    args = parser.parse_args()
    shutil.copy(SHIPPED, args.copy)
    setup = machine.setup(jax.devices()[0])
    tiny = [Case(cell, args.dtype, rows=2, width=8, steps=3) for cell in ("lstm", "gru")]
    found = map(calls.case_for, tiny if args.shapes == "tiny" else grid(args.dtype))
    # Large calls share a class, and the model settles some without a trial.
    cases = list({case.name: case for case in found if isinstance(case, Case)}.values())
    faults = 0
    for start in range(0, len(cases), AT_ONCE):
        group = cases[start : start + AT_ONCE]
        with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
            trials = list(pool.map(Trial, group))
        for case, trial in zip(group, trials, strict=True):
            verdict = trial.judge()
            print(f"{case.name}: {verdict}")
            faults += verdict.fault is not None
            table.add(args.copy, setup, {case.name: verdict})
        del trials
        if timing.on_gpu():  # what the emulator measured is never shipped
            shutil.copy(args.copy, SHIPPED)
    sys.exit(f"The kernels failed {faults} trial(s)." if faults else None)


if __name__ == "__main__":
    main()
