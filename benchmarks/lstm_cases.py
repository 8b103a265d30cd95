"""Times the CPU LSTM's options and special cases, each against what it should beat or match."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import lstm_peers
import numpy as np
import timing
from lstm import MODES, STANDARD_SHAPES, TOLERANCES

import jaxlstm

Shape = Sequence[int]


class Program(NamedTuple):
    """`function(implementation, *args)`. Its result on "xla" is the check."""

    function: Callable[..., Any]
    args: Sequence[Any]
    implementation: str = "auto"


Pairs = Iterator[tuple[str, Shape, Program, Program]]


def layer(shape: Shape, mode: str, dtype: str = "float32", **options: Any) -> Program:
    work = lstm_peers.make_work(shape, dtype, mode == "training")

    def function(implementation: str, arrays: Any, dy: jax.Array) -> Any:
        def run(x: jax.Array, *weights: jax.Array) -> jax.Array:
            own = {"time_major": True, "implementation": implementation, **options}
            return jaxlstm.lstm(x, jaxlstm.LSTMWeights(*weights), **own)[1]

        return jax.vjp(run, *arrays)[1](dy) if work.training else run(*arrays)

    return Program(function, (work.arrays, work.dy))


def bfloat16(shapes: Sequence[Shape] | None) -> Pairs:
    """bfloat16 against float32."""
    for mode in MODES:
        for shape in shapes or [s for s in STANDARD_SHAPES if s[3] >= 128]:
            yield mode, shape, layer(shape, mode, "bfloat16"), layer(shape, mode)


def ragged(shapes: Sequence[Shape] | None) -> Pairs:
    """Lengths spread evenly over [1, T], against the full batch."""
    for mode in MODES:
        for shape in shapes or STANDARD_SHAPES[1:]:
            lengths = np.random.default_rng(0).permutation(np.linspace(1, *shape[:2], dtype=int))
            yield mode, shape, layer(shape, mode, seq_lengths=lengths), layer(shape, mode)


def mapped(shapes: Sequence[Shape] | None) -> Pairs:
    """16 models under vmap, against vmap of "xla", which is lax.scan."""
    for mode in MODES:
        for shape in shapes or [(128, 16, 32, 64), (128, 1, 64, 64)]:
            one = layer(shape, mode)
            args = jax.tree.map(lambda a: np.stack([a * (1 - i / 32) for i in range(16)]), one.args)

            def function(implementation: str, *args: Any, one: Program = one) -> Any:
                return jax.vmap(functools.partial(one.function, implementation))(*args)

            yield mode, shape, Program(function, args), Program(function, args, "xla")


def checkpointing(shapes: Sequence[Shape] | None) -> Pairs:
    """checkpoint_every=64 against none."""
    for shape in shapes or [(2048, 8, 64, 64), (2048, 16, 128, 128), (2048, 16, 256, 256)]:
        whole = layer(shape, "training")
        yield "training", shape, layer(shape, "training", checkpoint_every=64), whole


def scaling(shapes: Sequence[Shape] | None) -> Pairs:
    """Ten times T, then ten times B, against the shape itself."""
    for mode in MODES:
        for steps, batch, *widths in shapes or [(100, 64, 256, 256)]:
            for larger in (10 * steps, batch, *widths), (steps, 10 * batch, *widths):
                yield mode, larger, layer(larger, mode), layer((steps, batch, *widths), mode)


CASES = {f.__name__: f for f in (bfloat16, ragged, mapped, checkpointing, scaling)}


def prepare(program: Program) -> tuple[Callable[[], Any], int]:
    """Checks a program. Returns what runs it, and the bytes of its temporaries."""
    function = functools.partial(program.function, program.implementation)
    run = timing.jitted(function, *program.args)
    wide = jax.tree.map(lambda a: a.astype(np.float32), program.args)
    expected = timing.jitted(functools.partial(program.function, "xla"), *wide)()
    for actual, wanted in zip(*map(jax.tree.leaves, (run(), expected)), strict=True):
        if not (error := timing.relative_error(actual, wanted)) <= TOLERANCES[actual.dtype.name]:
            raise SystemExit(f"a result is off by {error:.1e}")
    memory = jax.jit(function).lower(*program.args).compile().memory_analysis()
    return run, memory.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--case", nargs="+", choices=CASES, default=list(CASES))
    add("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    add("--rounds", type=int, default=9)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(timing.machine(), jaxlstm.features(), sep="\n")
    for name in args.case:
        print(f"\n{CASES[name].__doc__}\n")
        print("| work | T, B, D, H | ms | other, ms | ratio | temporaries, MB | other, MB |")
        print("| --- " * 7 + "|")
        for mode, shape, *programs in CASES[name](args.shape):
            runners, sizes = zip(*map(prepare, programs), strict=True)
            one, other = timing.interleave(
                dict(zip("ab", runners, strict=True)), args.rounds
            ).values()
            ratio = f"{one.milliseconds / other.milliseconds:.2f}"
            cells = mode, ", ".join(map(str, shape)), str(one), str(other), ratio
            print("|", " | ".join([*cells, *(f"{n / 1e6:.1f}" for n in sizes)]), "|", flush=True)


if __name__ == "__main__":
    main()
