"""Times `jaxlstm.scan` and `jaxlstm.fuse` against `lax.scan`, and prints tables of speed-ups."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import cells
import jax
import loops_others
import timing

import jaxlstm

Shape = tuple[int, int, int]
SHAPES = [(128, 4, 128), (256, 16, 64), (128, 32, 128), (64, 64, 256), (35, 20, 512)]


class Pair(NamedTuple):
    """Two functions that compute the same from `args`."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    args: tuple[Any, ...]


class Ratios(NamedTuple):
    speed: float
    memory: float
    compile_time: float


def compare(pair: Pair, rounds: int) -> Ratios:
    args, programs, seconds = jax.device_put(pair.args), [], []
    for function in (pair.ours, pair.peer):
        jax.clear_caches()  # or the second would find the first one's traces
        start = time.perf_counter()
        programs.append(jax.jit(function).lower(*args).compile())
        seconds.append(time.perf_counter() - start)
    ours, peer = (jax.tree.leaves(program(*args)) for program in programs)
    error = max(map(timing.relative_error, ours, peer))  # which is TF32's on a GPU
    assert error < (1e-2 if timing.on_gpu() else 1e-3), f"the results differ by {error}"
    calls = {
        i: lambda p=p: jax.block_until_ready(p(*args)) for i, p in zip("ab", programs, strict=True)
    }
    times = timing.interleave(calls, rounds)
    sizes = [max(program.memory_analysis().temp_size_in_bytes, 1) for program in programs]
    speed = times["b"].milliseconds / times["a"].milliseconds
    return Ratios(speed, sizes[0] / sizes[1], seconds[0] / seconds[1])


def report(
    title: str, rows: Mapping[str, Callable[[Shape], Pair]], options: argparse.Namespace
) -> None:
    shapes = options.shape or SHAPES
    header = [title, *(", ".join(map(str, shape)) for shape in shapes)]
    print("\n| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
    found = []
    for name in options.only or rows:
        if name in rows:
            ratios = [compare(rows[name](shape), options.rounds) for shape in shapes]
            print(f"| {name} | " + " | ".join(f"{r.speed:.2f}x" for r in ratios) + " |", flush=True)
            found += ratios
    speeds, memory, compile_times = zip(*found, strict=True)
    print(
        f"\nThe geometric mean is {statistics.geometric_mean(speeds):.2f}x, and the least is "
        f"{min(speeds):.2f}x. Temporaries are at most {max(memory):.2f} times as large, and "
        f"tracing and compiling take at most {max(compile_times):.2f} times as long."
    )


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
    return pair._replace(peer=gradient(outputs) if is_training else outputs)


def against_associative_scan(shape: Shape) -> Pair:
    def outputs(weights: Any, x: jax.Array, carry: Any, _: Any) -> jax.Array:
        z, candidate = jax.numpy.split(x @ weights["x"] + weights["bias"], 2, -1)
        terms = 1 - jax.nn.sigmoid(z), jax.nn.sigmoid(z) * candidate
        a, b = jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), terms)
        return a * carry["h"] + b

    return of_cell(cells.CELLS["min_gru"], True, shape)._replace(peer=gradient(outputs))


def report_libraries(options: argparse.Namespace) -> None:
    import loops_libraries  # here, so that the other tables need none of those libraries

    def pair(build: Callable[[Shape], loops_libraries.Step], shape: Shape) -> Pair:
        train_step, args = build(shape)
        return Pair(jaxlstm.fuse(train_step), train_step, args)

    rows = {name: functools.partial(pair, build) for name, build in loops_libraries.STEPS.items()}
    report("Training step at T, B, H", rows, options)


def report_others(options: argparse.Namespace) -> None:
    print("\n| Loop | Inference | Gradient |\n| --- | --- | --- |")
    for name in options.only or loops_others.LOOPS:
        function, args = loops_others.LOOPS[name]()
        summed = jax.grad(lambda *args, f=function: (f(*args) ** 2).sum(), range(len(args)))
        print(
            f"| {name} | " + " | ".join(verdicts([function, summed], args, options.rounds)) + " |",
            flush=True,
        )


def verdicts(functions: Iterable[Callable[..., Any]], args: Any, rounds: int) -> Iterator[str]:
    for function in functions:
        if all(loop.implementation == "xla" for loop in jaxlstm.explain_loops(function, *args)):
            yield "left to XLA"
        else:
            yield f"{compare(Pair(jaxlstm.fuse(function), function, args), rounds).speed:.2f}x"


def for_each_cell(is_training: bool) -> dict[str, Callable[[Shape], Pair]]:
    return {name: functools.partial(of_cell, c, is_training) for name, c in cells.CELLS.items()}


TABLES: dict[str, Callable[[argparse.Namespace], None]] = {
    "training": functools.partial(report, "Gradient at T, B, H", for_each_cell(True)),
    "inference": functools.partial(report, "Inference at T, B, H", for_each_cell(False)),
    "libraries": report_libraries,
    "peers": functools.partial(
        report,
        "At T, B, H",
        {
            "An LSTM's gradient, against `jaxlstm.lstm`": functools.partial(
                against_the_kernel, True
            ),
            "Its inference": functools.partial(against_the_kernel, False),
            "minGRU's gradient, against `associative_scan`": against_associative_scan,
        },
    ),
    "others": report_others,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[*TABLES, []], help="the default is all")
    parser.add_argument("--only", nargs="+", help="the names of some rows")
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("T", "B", "H"))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(timing.machine())
    for name in options.tables or TABLES:
        TABLES[name](options)


if __name__ == "__main__":
    main()
