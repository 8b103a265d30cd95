"""Times one LSTM or GRU layer, in inference and in training, against other libraries."""

import argparse
import functools
from collections.abc import Iterator, Sequence

import jax
import layouts
import lstm_peers
import report
import timing
from timing import Row

Shape = Sequence[int]  # T, B, D, H

STANDARD_SHAPES = [
    (200, 1, 64, 128),
    (128, 16, 32, 64),
    (128, 32, 128, 128),
    (100, 64, 256, 256),
    (35, 20, 650, 650),
    (50, 64, 512, 512),
    (25, 32, 1024, 1024),
]
ODD_SHAPES = [
    (199, 1, 61, 131),
    (127, 15, 33, 67),
    (131, 29, 125, 127),
    (97, 61, 250, 259),
    (37, 19, 641, 643),
    (47, 67, 515, 509),
    (23, 35, 1001, 999),
]
SHORT_SHAPES = [(16, 64, 384, 512), (16, 32, 512, 512), (20, 20, 600, 600), (20, 20, 650, 650)]
WIDE_UNITS = 256  # from here up, a layer's time is nearly all in its matrix products
MODES = ("inference", "training")

# The error allowed against float32 `lax.scan`, as a share of an array's norm. The peers sum their
# weight gradients in 16 bits, hence the room there.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def checked_runners(names: Sequence[str], work: lstm_peers.Work) -> dict[str, lstm_peers.Runner]:
    """Those that can do the work."""
    with jax.default_matmul_precision("highest"):
        expected = lstm_peers.scan(work.in_float32())()
    # On a GPU, every library multiplies float32 as TF32, which has the digits of float16.
    tolerance = max(TOLERANCES[work.x.dtype.name], TOLERANCES["float16"] * timing.on_gpu())
    runners = {}
    for name in names:
        if run := lstm_peers.BUILDERS[name](work):
            timing.check(f"{name} for x of shape {work.x.shape}", [*run()], expected, tolerance)
            runners[f"`{name}`" if name in ("lax.scan", "xla") else name] = run
    return runners


def measure(
    label: str,
    cell: str,
    mode: str,
    shapes: Sequence[Shape],
    peers: Sequence[str],
    options: argparse.Namespace,
) -> Iterator[Row]:
    peak = timing.peak()
    for shape in options.shape or shapes:
        work = lstm_peers.make_work(shape, options.dtype, mode == "training", cell)
        runners = checked_runners(["auto", *(options.only or peers)], work)
        seconds, sizes = timing.interleave(runners, options.rounds), timing.named("T B D H", shape)
        yield Row(f"{label}, {mode}", sizes, seconds, flops=work.flops, peak=peak)


def with_the_wide_mean(rows: Sequence[Row]) -> list[layouts.Line]:
    wide = [row for row in rows if row.sizes["H"] >= WIDE_UNITS]
    return layouts.each_row(rows) + ([layouts.mean(f"H ≥ {WIDE_UNITS}", wide)] if wide else [])


TORCH, ONNX, IN_JAX = "PyTorch", "ONNX Runtime", ("lax.scan", "Flax")
PARTS = {
    name: functools.partial(measure, *settings)
    for name, settings in {
        "training": ("LSTM", "lstm", "training", STANDARD_SHAPES, [*IN_JAX, TORCH]),
        "short": ("LSTM of few steps", "lstm", "training", SHORT_SHAPES, [TORCH]),
        "inference": ("LSTM", "lstm", "inference", STANDARD_SHAPES, [*IN_JAX, TORCH, ONNX]),
        "odd_training": ("LSTM of odd sizes", "lstm", "training", ODD_SHAPES, [TORCH]),
        "odd_inference": ("LSTM of odd sizes", "lstm", "inference", ODD_SHAPES, [TORCH, ONNX]),
        "gru_training": ("GRU", "gru", "training", STANDARD_SHAPES, ["Flax", TORCH]),
        "gru_inference": ("GRU", "gru", "inference", STANDARD_SHAPES, ["Flax", ONNX]),
        "projected": ("Projected LSTM", "projected", "training", STANDARD_SHAPES, ["xla", TORCH]),
    }.items()
}
TABLES = {
    "lstm-training": report.Table(["training"], with_the_wide_mean),
    "lstm-short": report.Table(["short"], layouts.each_row),
    "lstm-inference": report.Table(["inference"], with_the_wide_mean),
    "other-layers": report.Table(
        ["odd_training", "odd_inference", "gru_training", "gru_inference", "projected"],
        layouts.each_work,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    add("--dtype", choices=TOLERANCES, default="float32")
    add("--only", nargs="+", choices=lstm_peers.BUILDERS, help="what to time besides auto")
    report.main(parser, PARTS, TABLES, shape=[(3, 2, 5, 7)])
