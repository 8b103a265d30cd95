"""Times the LSTM's options and large sizes, each against the call that it should beat or match."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import layouts
import lstm_peers
import numpy as np
import report
import timing
from lstm import MODES, STANDARD_SHAPES, TOLERANCES, Shape
from timing import Row

import jaxlstm

SHAPES = [STANDARD_SHAPES[i] for i in (1, 3, 4)]  # narrow, wide, and wide with few tokens


class Program(NamedTuple):
    """`function(implementation, *args)`. Its result on "xla" in float32 is the check."""

    function: Callable[..., Any]
    args: Sequence[Any]


def layer(shape: Shape, mode: str, dtype: str = "float32", **options: Any) -> Program:
    work = lstm_peers.make_work(shape, dtype, mode == "training")

    def function(implementation: str, arrays: Any, dy: jax.Array) -> Any:
        def run(x: jax.Array, *weights: jax.Array) -> jax.Array:
            settings = {"time_major": True, "implementation": implementation, **options}
            return jaxlstm.lstm(x, jaxlstm.LSTMWeights(*weights), **settings)[1]

        return jax.vjp(run, *arrays)[1](dy) if work.training else run(*arrays)

    return Program(function, (work.arrays, work.dy))


def measure(
    work: str, shape: Shape, ours: Program, peer: str, other: Program, rounds: int, calls: int = 1
) -> Row:
    """`other` is called `calls` times for each call of `ours`."""
    in_float32 = jax.tree.map(lambda a: a.astype(np.float32), ours.args)
    runners, memory = timing.compile_together(
        {
            "jaxlstm": (functools.partial(ours.function, "auto"), ours.args),
            peer: (functools.partial(other.function, "auto"), other.args),
            "check": (functools.partial(ours.function, "xla"), in_float32),
        }
    )
    tolerance = TOLERANCES[ours.args[-1].dtype.name]
    timing.check(f"{work} at {shape}", runners["jaxlstm"](), runners.pop("check")(), tolerance)
    del memory["check"]

    def repeated(run: Callable[[], Any] = runners[peer]) -> None:
        for _ in range(calls):
            run()

    seconds = timing.interleave(runners | {peer: repeated}, rounds)
    return Row(work, timing.named("T B D H", shape), seconds, memory)


def bfloat16(options: argparse.Namespace) -> Iterator[Row]:
    for mode in MODES:
        for shape in options.shape or [*SHAPES, STANDARD_SHAPES[-1]]:
            ours, other = layer(shape, mode, "bfloat16"), layer(shape, mode)
            yield measure(f"bfloat16, {mode}", shape, ours, "float32", other, options.rounds)


def ragged(options: argparse.Namespace) -> Iterator[Row]:
    for mode in MODES:
        for shape in options.shape or SHAPES:
            lengths = np.random.default_rng(0).permutation(np.linspace(1, *shape[:2], dtype=int))
            ours, other = layer(shape, mode, seq_lengths=lengths), layer(shape, mode)
            work = f"Lengths spread evenly from 1 to T, {mode}"
            yield measure(work, shape, ours, "The full batch", other, options.rounds)


def checkpointing(options: argparse.Namespace) -> Iterator[Row]:
    for shape in options.shape or [(2048, 8, 64, 64), (2048, 16, 128, 128)]:
        ours, other = layer(shape, "training", checkpoint_every=64), layer(shape, "training")
        work = "`checkpoint_every=64`, training"
        yield measure(work, shape, ours, "No checkpoints", other, options.rounds)


def scaling(options: argparse.Namespace) -> Iterator[Row]:
    for mode in MODES:
        for steps, batch, *widths in options.shape or [(50, 32, 256, 256)]:
            other = layer((steps, batch, *widths), mode)
            for shape in (10 * steps, batch, *widths), (steps, 10 * batch, *widths):
                work, peer = f"Ten times T or B, {mode}", "Ten smaller calls"
                yield measure(work, shape, layer(shape, mode), peer, other, options.rounds, 10)


PARTS = {part.__name__: part for part in (bfloat16, ragged, checkpointing, scaling)}
TABLES = {"lstm-options": report.Table(list(PARTS), layouts.each_work)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    report.main(parser, PARTS, TABLES, shape=[(3, 2, 5, 7)])
