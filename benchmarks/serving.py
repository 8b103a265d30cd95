"""Times `Stream` and int8 against ONNX Runtime, steps inside `lax.scan` against Flax, and a stack
in int8 against itself in float32.

Every call goes on from a carry, and its results are checked before it is timed. A `Stream` takes
and returns NumPy arrays, as ONNX Runtime does. That runs on one thread and on all, and the faster
counts.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import layouts
import lstm_peers
import numpy as np
import onnx_layers
import report
import serving_model
import timing
from flax import nnx
from lstm import STANDARD_SHAPES, Shape
from timing import Row

import jaxlstm

Runners = dict[str, Callable[[], Any]]  # each gives y; the last is the peer of all the others
ON_ONE_THREAD = "ONNX Runtime on one thread"  # it stands in for the peer wherever it is faster

SMALL_SHAPES = [(1, 1, units, units) for units in (16, 32, 64, 128)]
SHORT_SHAPES = [
    (steps, batch, units, units)
    for units in (256, 512, 1024)
    for steps, batch in ((1, 1), (1, 24), (4, 1), (8, 24))
]
SCAN_SHAPES = [(32, batch, units, units) for units in (256, 512, 1024) for batch in (1, 4, 24)]
STACK_LAYERS = 3
ROUNDS_INPUT = "`int8_input=True`"


def draw(cell: str, shape: Shape) -> tuple[np.ndarray, Any, Any]:
    """Time-major x, weights and a carry."""
    work = lstm_peers.make_work(shape, "float32", training=False, cell=cell)
    container = jaxlstm.GRUWeights if cell == "gru" else jaxlstm.LSTMWeights
    h = np.tanh(work.dy[0])
    return work.x, container(*work.arrays[1:]), h if cell == "gru" else jaxlstm.Carry(2 * h, h)


def jitted(function: Callable[..., Any], *args: Any) -> Callable[[], jax.Array]:
    """For a function that returns (carry, y)."""
    compiled, on_device = jax.jit(function), jax.device_put(args)
    return lambda: compiled(*on_device)[1].block_until_ready()


def ours(cell: str, x: Any, weights: Any, carry: Any, **options: Any) -> Callable[[], jax.Array]:
    layer = getattr(jaxlstm, cell)
    return jitted(lambda *args: layer(*args, time_major=True, **options), x, weights, carry)


def streamed(cell: str, x: np.ndarray, weights: Any, carry: Any) -> Callable[[], np.ndarray]:
    layer = getattr(jaxlstm, cell)
    stream = jaxlstm.Stream(lambda carry, x: layer(x, weights, carry, time_major=True), carry, x)
    return lambda: stream(x)


def onnx_runtime(name: str, model: Any, feeds: dict[str, np.ndarray]) -> Runners:
    def runner(threads: int) -> Callable[[], np.ndarray]:
        session = onnx_layers.session(model, threads)
        return lambda: session.run(None, feeds)[0]

    return {ON_ONE_THREAD: runner(1), name: runner(timing.cores())}


def in_float32(cell: str, x: Any, weights: Any, carry: Any) -> Runners:
    peers = onnx_runtime("ONNX Runtime", onnx_layers.model(weights), onnx_layers.feeds(x, carry))
    return {"jaxlstm": streamed(cell, x, weights, carry), **peers}


def in_int8(run: Callable[..., Any], cell: str, x: Any, weights: Any, carry: Any) -> Runners:
    model = onnx_layers.quantized(onnx_layers.model(weights))
    peer = "ONNX Runtime's float32" if cell == "gru" else "ONNX Runtime's int8"
    return {
        "jaxlstm": run(cell, x, jaxlstm.quantize(weights), carry),
        ROUNDS_INPUT: run(cell, x, jaxlstm.quantize(weights, int8_input=True), carry),
        **onnx_runtime(peer, model, onnx_layers.feeds(x, carry)),
    }


def in_a_stack(cell: str, x: Any, weights: Any, _: Any) -> Runners:
    kind = jaxlstm.nnx.GRU if cell == "gru" else jaxlstm.nnx.LSTM
    settings = {
        "num_layers": STACK_LAYERS,
        "recurrent_kernel_init": nnx.initializers.lecun_normal(),
    }
    sizes = len(weights.kernel), len(weights.recurrent_kernel)
    floats = kind(*sizes, **settings, time_major=True, rngs=nnx.Rngs(0))

    def runner(stack: nnx.Module) -> Callable[[], jax.Array]:
        graph, state = nnx.split(stack)
        return jitted(lambda x, state: nnx.merge(graph, state)(x, return_carry=True), x, state)

    return {
        "jaxlstm": runner(jaxlstm.nnx.quantize(floats)),
        ROUNDS_INPUT: runner(jaxlstm.nnx.quantize(floats, int8_input=True)),
        "Our float32": runner(floats),
    }


def in_a_scan(cell: str, x: Any, weights: Any, carry: Any) -> Runners:
    """Each step's input depends on the last output, as in decoding, so nothing can be hoisted."""
    kind = nnx.GRUCell if cell == "gru" else nnx.OptimizedLSTMCell
    flax = kind(len(weights.kernel), len(weights.recurrent_kernel), rngs=nnx.Rngs(0))
    params = {"dense_i": {"kernel": weights.kernel}, "dense_h": {"kernel": weights[1]}}
    params["dense_i" if cell == "gru" else "dense_h"]["bias"] = weights.bias
    nnx.update(flax, jax.device_put(params))
    graph, state = nnx.split(flax)

    def scanned(step: Callable[..., Any], weights: Any, carry: Any) -> Callable[[], jax.Array]:
        def run(x: jax.Array, weights: Any, carry: Any) -> Any:
            def body(carry: Any, x_t: jax.Array) -> Any:
                last = jax.tree.leaves(carry)[-1]
                return step(x_t + last.mean(-1, keepdims=True), weights, carry)

            return jax.lax.scan(body, carry, x)

        return jitted(run, x, weights, carry)

    def flax_step(x_t: jax.Array, state: nnx.State, carry: Any) -> Any:
        return nnx.merge(graph, state, copy=True)(carry, x_t)

    return {
        "jaxlstm": scanned(getattr(jaxlstm, f"{cell}_step"), weights, carry),
        "Flax": scanned(flax_step, state, carry if cell == "gru" else tuple(carry)),
    }


def time_against_the_faster(runners: Runners, rounds: int) -> dict[str, list[float]]:
    seconds = timing.interleave(runners, rounds)
    if alone := seconds.pop(ON_ONE_THREAD, None):
        *_, peer = seconds
        seconds[peer] = min(seconds[peer], alone, key=statistics.median)
    return seconds


def whole_model(options: argparse.Namespace) -> Iterator[Row]:
    stream, frames, model, feeds = serving_model.build()
    runners = {"jaxlstm": lambda: stream(frames), **onnx_runtime("ONNX Runtime", model, feeds)}
    expected, *others = (run() for run in runners.values())
    timing.check("The whole model", others, [expected] * len(others), 1e-4)
    seconds = time_against_the_faster(runners, options.rounds)
    yield Row("The example's whole model", {"T": 1, "B": 1}, seconds)


def measure(
    work: str, build: Callable[..., Runners], shapes: Sequence[Shape], options: argparse.Namespace
) -> Iterator[Row]:
    """`work` has a place for the cell's name."""
    for cell, shape in itertools.product(("lstm", "gru"), options.shape or shapes):
        args, label = draw(cell, shape), work.format(cell.upper())
        runners = build(cell, *args)
        *candidates, peer = (name for name in runners if name != ON_ONE_THREAD)
        if build in (in_a_scan, in_a_stack):
            expected = runners[peer]()
        else:
            expected = ours(cell, *args, implementation="xla")()
        tolerance = 0.05 if ROUNDS_INPUT in runners else 1e-4
        for name, run in runners.items():
            y = np.reshape(run(), expected.shape)
            timing.check(f"{label} on {name} at {shape}", y, expected, tolerance)
        seconds = time_against_the_faster(runners, options.rounds)
        for name in candidates:
            yield Row(
                f"{label}, {name}" if name == ROUNDS_INPUT else label,
                timing.named("T B D H", shape),
                {name: seconds[name], peer: seconds[peer]},
            )


def single_steps(rows: Sequence[Row]) -> list[layouts.Line]:
    lines = [{"Step": row.work} | layouts.in_full(row) for row in rows]
    return [{k: text for k, text in line.items() if k not in ("T", "B", "D")} for line in lines]


PARTS = {
    name: functools.partial(measure, *settings)
    for name, settings in {
        "small": ("{}", in_float32, SMALL_SHAPES),
        "float32": ("{}, short calls of a `Stream`", in_float32, SHORT_SHAPES),
        "scan": ("{}, steps inside `lax.scan`", in_a_scan, SCAN_SHAPES),
        "int8_short": (
            "{}, short calls of a `Stream`",
            functools.partial(in_int8, streamed),
            SHORT_SHAPES,
        ),
        "int8_long": ("{}, long calls", functools.partial(in_int8, ours), STANDARD_SHAPES),
        "int8_stack": ("{}, long calls of three layers", in_a_stack, STANDARD_SHAPES[1::2]),
    }.items()
} | {"model": whole_model}
TABLES = {
    "stream": report.Table(["small", "model"], single_steps),
    "serving-float32": report.Table(["float32", "scan"], layouts.each_work),
    "serving-int8": report.Table(["int8_short", "int8_long", "int8_stack"], layouts.each_work),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    report.main(parser, PARTS, TABLES, rounds=3, shape=[(3, 2, 20, 24)])
