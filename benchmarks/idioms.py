"""Times `auto` inside the programs that users write, against plain JAX.

The LSTM's peer is `implementation="xla"`. Softmax and the losses are compared with jax.nn and
Optax. Every op's input is computed in the same `jit`.
"""

import argparse
import functools
from collections.abc import Callable, Iterator

import idioms_lstm
import idioms_rows
import layouts
import report
import timing
from idioms_case import Cases, Shapes
from timing import Row

SIZE_NAMES = {4: "T B D H", 3: "rows V columns", 2: "rows V"}  # by the number of sizes


def measure(
    group: Callable[[Shapes], Cases], option: str, options: argparse.Namespace
) -> Iterator[Row]:
    """`option` is the one that can replace the group's sizes."""
    for case in group(getattr(options, option)):
        sizes = timing.named(SIZE_NAMES[len(case.sizes)], case.sizes)
        programs = {"jaxlstm": case.ours, case.against: case.peer}
        yield timing.compare(case.work, sizes, programs, case.args, options.rounds, 1e-4)


PARTS = {
    group.__name__: functools.partial(measure, group, option)
    for module, option in [(idioms_lstm, "shape"), (idioms_rows, "rows")]
    for groups in module.GROUPS.values()
    for group in groups
}
TABLES = {
    table: report.Table([group.__name__ for group in groups], layouts.each_work)
    for table, groups in (idioms_lstm.GROUPS | idioms_rows.GROUPS).items()
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    add("--rows", nargs=2, type=int, action="append", metavar=("ROWS", "V"))
    report.main(parser, PARTS, TABLES, shape=[(3, 2, 9, 7)], rows=[(40, 9)])
