"""Times one LSTM or GRU layer, in inference and in training, against other libraries."""

import argparse
import dataclasses
import importlib.metadata
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import lstm_peers
import numpy as np
import timing

import jaxlstm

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
MODES = ("inference", "training")

# For each cell, the pairs of peers of which the faster is also reported.
PAIRS = {
    "lstm": [("lax.scan", "Flax"), ("PyTorch", "ONNX Runtime")],
    "gru": [("lax.scan", "Flax"), ("Flax", "PyTorch")],
    "projected": [("xla", "PyTorch")],
}

# The error allowed against float32 `lax.scan`, as a share of an array's norm. The peers sum their
# weight gradients in 16 bits, hence the room there.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}

Row = dict[str, Any]


def checked_runners(names: Sequence[str], work: lstm_peers.Work) -> dict[str, lstm_peers.Runner]:
    """Those that can do the work and get it right. It is fatal if one of ours goes wrong."""
    with jax.default_matmul_precision("highest"):
        expected = lstm_peers.scan(work.in_float32())()
    # On a GPU, every library multiplies float32 as TF32, which has the digits of float16.
    tolerance = max(TOLERANCES[work.x.dtype.name], TOLERANCES["float16"] * timing.on_gpu())
    runners = {}
    for name in names:
        try:
            if run := lstm_peers.BUILDERS[name](work):
                pairs = zip(run(), expected, strict=True)
                if not (error := np.max([timing.relative_error(*p) for p in pairs])) <= tolerance:
                    raise ArithmeticError(f"{name} is off by {error:.1e}")
                runners[name] = run
        except Exception as error:
            if name in lstm_peers.OURS:
                raise
            print(f"{name} is left out for x of shape {work.x.shape}: {error}")
    return runners


def measure(shape: Sequence[int], mode: str, args: argparse.Namespace) -> Row:
    work = lstm_peers.make_work(shape, args.dtype, mode == "training", args.cell)
    runners = checked_runners(list(dict.fromkeys(["auto", *args.only])), work)
    times = timing.interleave(runners, args.rounds)
    return {
        "shape": list(shape),
        "mode": mode,
        "auto_gflops": work.flops / times["auto"].milliseconds / 1e6,
        "times": {name: dataclasses.asdict(time) for name, time in times.items()},
    }


def speedup(row: Row, *peers: str) -> float:
    """How many times faster `auto` is than the fastest of `peers`."""
    times = row["times"]
    return min(times[peer]["milliseconds"] for peer in peers) / times["auto"]["milliseconds"]


def common_names(rows: Sequence[Row]) -> list[str]:
    return [name for name in rows[0]["times"] if all(name in row["times"] for row in rows)]


def print_table(rows: Sequence[Row], cell: str) -> None:
    names = common_names(rows)
    print(f"\n{rows[0]['mode'].capitalize()}: median ms ± half the interquartile range\n")
    print("| " + " | ".join(["T, B, D, H", *names, "auto, GFLOP/s"]) + " |")
    print("| --- " * (len(names) + 2) + "|")
    for row in rows:
        times = (row["times"][name] for name in names)
        cells = [str(timing.Timing(**time)) for time in times]
        shape = ", ".join(map(str, row["shape"]))
        print("| " + " | ".join([shape, *cells, f"{row['auto_gflops']:.0f}"]) + " |")
    print()
    groups = [(name,) for name in names if name not in lstm_peers.OURS]
    groups += [pair for pair in PAIRS[cell] if set(pair) <= set(names)]
    for peers in groups:
        ratios = [speedup(row, *peers) for row in rows]
        rival = "the faster of " * (len(peers) > 1) + " and ".join(peers)
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        print(f"auto against {rival}: {mean:.2f}x as a geometric mean, {worst:.2f}x at worst")


def draw(tables: Sequence[Sequence[Row]], title: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2 * len(tables)), layout="constrained")
    figure.suptitle(title)
    for axes, rows in zip(figure.subplots(len(tables), squeeze=False)[:, 0], tables, strict=True):
        peers = [name for name in common_names(rows) if name not in lstm_peers.OURS]
        for i, peer in enumerate(peers):
            places = np.arange(len(rows)) + 0.8 * ((i + 0.5) / len(peers) - 0.5)
            ratios = [speedup(row, peer) for row in rows]
            bars = axes.bar(places, ratios, 0.8 / len(peers), label=f"against {peer}")
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(
            range(len(rows)), [", ".join(map(str, r["shape"])) for r in rows], fontsize=8
        )
        axes.set(
            title=rows[0]["mode"].capitalize(), xlabel="T, B, D, H", ylabel="jaxlstm's speed-up"
        )
        axes.margins(y=0.25)
        if peers:
            axes.legend(ncols=len(peers), fontsize=8, loc="upper right")
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--shape",
        nargs=4,
        type=int,
        action="append",
        metavar=("T", "B", "D", "H"),
        help="may be repeated; the default is the seven standard shapes",
    )
    add("--odd", dest="shape", action="store_const", const=ODD_SHAPES, help="odd shapes near those")
    add("--cell", choices=PAIRS, default="lstm", help="projected is an LSTM with P = H / 2")
    add("--mode", choices=MODES, help="the default is both")
    add("--dtype", choices=TOLERANCES, default="float32")
    add(
        "--only",
        nargs="+",
        choices=lstm_peers.BUILDERS,
        default=list(lstm_peers.BUILDERS),
        help="what to time besides auto",
    )
    add("--rounds", type=int, default=9)
    add(
        "--output",
        type=pathlib.Path,
        default=pathlib.Path("runs/benchmarks"),
        help="the folder for CELL.json and CELL.png",
    )
    args = parser.parse_args()
    if args.rounds < 2 or np.min(args.shape or 1) < 1:
        parser.error("--rounds must be at least 2, and each size of --shape at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    machine = timing.machine()
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = {p: installed[p] for p in ("jax", "flax", "torch", "onnxruntime") if p in installed}
    report = {"machine": machine, "dtype": args.dtype, "versions": versions, "results": []}
    report["implementations"] = dict(jaxlstm.features().details)
    print(machine, args.dtype, versions, jaxlstm.features(), sep="\n")

    tables = []
    for mode in [args.mode] if args.mode else MODES:
        tables.append([])
        for shape in args.shape or STANDARD_SHAPES:
            tables[-1].append(measure(shape, mode, args))
            report["results"].append(tables[-1][-1])
            (args.output / f"{args.cell}.json").write_text(json.dumps(report, indent=1) + "\n")
        print_table(tables[-1], args.cell)
    if "matplotlib" in installed:
        name = "projected LSTM" if args.cell == "projected" else args.cell.upper()
        title = f"One {args.dtype} {name} layer on {machine}"
        draw(tables, title, args.output / f"{args.cell}.png")


if __name__ == "__main__":
    main()
