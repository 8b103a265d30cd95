"""Times `jaxlstm.scan` and `jaxlstm.fuse` against `lax.scan`."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cells
import jax
import layouts
import loops_others
import report
import timing
from timing import Row

import jaxlstm

Shape = tuple[int, int, int]  # T, B and H, which is also D
SHAPES = [(128, 4, 128), (64, 64, 256), (35, 20, 512)]
# The LSTM's own kernel leads by most on a long sequence of a narrow layer.
KERNEL_SHAPES = [(256, 16, 64), *SHAPES[1:]]
CELL_NAMES = {
    "layer_norm_lstm": "LayerNorm-LSTM",
    "slstm": "sLSTM",
    "min_gru": "minGRU",
    "rg_lru": "RG-LRU",
    "dreamer": "Dreamer's GRU",
    "attention": "Attention decoder",
    "gru_with_resets": "GRU with resets",
    "zoneout_lstm": "Zoneout LSTM",
    "ea_lstm": "EA-LSTM",
    "leaky_rnn": "Leaky RNN with noise",
}


class Pair(NamedTuple):
    """Two functions that compute the same from `args`. `against` names the peer."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    args: tuple[Any, ...]
    against: str = "`lax.scan`"


def compare(work: str, sizes: Mapping[str, int], pair: Pair, rounds: int) -> Row:
    functions = {"jaxlstm": pair.ours, pair.against: pair.peer}
    tolerance = 1e-2 if timing.on_gpu() else 1e-3  # a GPU multiplies in TF32
    return timing.compare(work, sizes, functions, pair.args, rounds, tolerance)


def at_each_shape(
    work: str,
    pair: Callable[[Shape], Pair],
    options: argparse.Namespace,
    shapes: Sequence[Shape] = SHAPES,
) -> Iterator[Row]:
    for shape in options.shape or shapes:
        yield compare(work, timing.named("T B H", shape), pair(shape), options.rounds)


def of_cell(cell: cells.Cell, is_training: bool, shape: Shape) -> Pair:
    def function(scan: Callable[..., Any]) -> Callable[..., Any]:
        def outputs(weights: Any, x: jax.Array, carry: Any, inputs: Any) -> jax.Array:
            return cells.run(cell, scan, weights, carry, inputs | {"x": x})[1]

        return gradient(outputs) if is_training else outputs

    weights, carry, inputs = cells.draw(cell, shape[0], shape[1:2], shape[2])
    return Pair(
        function(jaxlstm.scan), function(jax.lax.scan), (weights, inputs["x"], carry, inputs)
    )


def gradient(outputs: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda *args: (outputs(*args) ** 2).sum(), (0, 1))


def against_the_kernel(is_training: bool, shape: Shape) -> Pair:
    def outputs(weights: Any, x: jax.Array, carry: Any, _: Any) -> jax.Array:
        joined = jaxlstm.LSTMWeights(weights["x"], weights["h"], weights["bias"])
        return jaxlstm.lstm(x, joined, (carry["c"], carry["h"]), time_major=True)[1]

    pair = of_cell(cells.LSTM, is_training, shape)
    peer = gradient(outputs) if is_training else outputs
    return pair._replace(peer=peer, against="`jaxlstm.lstm`")


def against_associative_scan(shape: Shape) -> Pair:
    def outputs(weights: Any, x: jax.Array, carry: Any, _: Any) -> jax.Array:
        z, candidate = jax.numpy.split(x @ weights["x"] + weights["bias"], 2, -1)
        terms = 1 - jax.nn.sigmoid(z), jax.nn.sigmoid(z) * candidate
        a, b = jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), terms)
        return a * carry["h"] + b

    pair = of_cell(cells.CELLS["min_gru"], True, shape)
    return pair._replace(peer=gradient(outputs), against="`associative_scan`")


def each_cell(is_training: bool, options: argparse.Namespace) -> Iterator[Row]:
    for name in options.only or cells.CELLS:
        pair = functools.partial(of_cell, cells.CELLS[name], is_training)
        yield from at_each_shape(CELL_NAMES[name], pair, options)


def libraries(options: argparse.Namespace) -> Iterator[Row]:
    import loops_libraries  # here, so that the other parts need none of those libraries

    def pair(build: Callable[[Shape], loops_libraries.Step], shape: Shape) -> Pair:
        train_step, args = build(shape)
        return Pair(jaxlstm.fuse(train_step), train_step, args)

    for name, build in loops_libraries.STEPS.items():
        yield from at_each_shape(name, functools.partial(pair, build), options)


def peers(options: argparse.Namespace) -> Iterator[Row]:
    for work, pair in [
        ("An LSTM, training", functools.partial(against_the_kernel, True)),
        ("An LSTM, inference", functools.partial(against_the_kernel, False)),
        ("minGRU, training", against_associative_scan),
    ]:
        yield from at_each_shape(work, pair, options, KERNEL_SHAPES)


def others(options: argparse.Namespace) -> Iterator[Row]:
    for kind, (build, names, shapes) in loops_others.LOOPS.items():
        for shape in shapes[:1] if options.quick else shapes:
            (function, args), sizes = build(*shape), timing.named(names, shape)
            summed = jax.grad(lambda *args, f=function: (f(*args) ** 2).sum(), range(len(args)))
            for program in function, summed:
                loops = jaxlstm.explain_loops(program, *args)
                if all(loop.implementation == "xla" for loop in loops):
                    yield Row(kind, sizes, {}, is_left_to_xla=True)
                else:
                    pair = Pair(jaxlstm.fuse(program), program, args)
                    yield compare(kind, sizes, pair, options.rounds)


def by_shape(rows: Sequence[Row]) -> list[layouts.Line]:
    """A line for each work, and a column for each shape."""
    (peer,) = rows[0].peers

    def line(work: str, rows: Sequence[Row], show: Callable[..., str]) -> layouts.Line:
        columns = layouts.grouped(rows, layouts.sizes)
        speed_ups = {sizes: show(column, peer) for sizes, column in columns.items()}
        return {"Cell": work} | speed_ups | layouts.memory(rows)

    def mean(rows: Sequence[Row], peer: str) -> str:
        return layouts.factor(statistics.geometric_mean(row.speed_up(peer) for row in rows))

    groups = layouts.grouped(rows, lambda row: row.work)
    return [
        *(line(*group, layouts.speed_ups) for group in groups.items()),
        line("Mean", rows, mean),
    ]


def by_kind(rows: Sequence[Row]) -> list[layouts.Line]:
    lines = []
    for kind, group in layouts.grouped(rows, lambda row: row.work).items():
        timed = [row for row in group if not row.is_left_to_xla]
        lines.append({"Loop": kind, "Left to XLA": f"{len(group) - len(timed)} of {len(group)}"})
        lines[-1] |= layouts.summary(timed, *timed[0].peers) if timed else {}
    return lines


PARTS = {
    "training": functools.partial(each_cell, True),
    "inference": functools.partial(each_cell, False),
    "libraries": libraries,
    "peers": peers,
    "others": others,
}
TABLES = {
    "cells-training": report.Table(["training"], by_shape),
    "cells-inference": report.Table(["inference"], by_shape),
    "fused-libraries": report.Table(["libraries"], by_shape),
    "cells-peers": report.Table(["peers"], layouts.each_work),
    "other-loops": report.Table(["others"], by_kind),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=cells.CELLS, help="the cells for training and inference")
    add("--shape", nargs=3, type=int, action="append", metavar=("T", "B", "H"))
    report.main(parser, PARTS, TABLES, rounds=3, shape=[(3, 2, 32)])
