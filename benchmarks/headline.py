"""Lays out the README's table and chart from the times that the other scripts have kept."""

import argparse
import pathlib
import statistics
from collections.abc import Sequence

import layouts
import numpy as np
import report
from timing import Row

CHART = "docs/lstm.png"
WORK = {
    "steps/models": "Whole training steps of five models",
    "lstm/training": "An LSTM layer, training",
    "lstm/inference": "An LSTM layer, inference",
    "lstm/gru_training": "A GRU layer, training",
    "lstm/gru_inference": "A GRU layer, inference",
    "loops/training": "Ten other cells in `jaxlstm.scan`, training",
    "loops/libraries": "`fuse` around a training step, in five libraries",
    "serving/small": "One step of a small layer in a `Stream`",
    "softmax/log_softmax": "`log_softmax`, in three types",
    "output_layer/mean": "An output layer and its loss, training",
}
COLUMNS = {"plain JAX": layouts.PLAIN_JAX} | {peer: [peer] for peer in ("PyTorch", "ONNX Runtime")}


def against_the_fastest(rows: Sequence[Row], peers: Sequence[str]) -> str:
    """The mean speed-up, and the least in brackets."""
    if not (peers := [peer for peer in rows[0].peers if peer in peers]):
        return ""
    ratios = [min(map(row.speed_up, peers)) for row in rows]
    text = f"{layouts.factor(statistics.geometric_mean(ratios))} ({layouts.factor(min(ratios))})"
    return layouts.bold(text, any(layouts.breaks_the_promise(r, p) for r in rows for p in peers))


def layout(rows: Sequence[Row]) -> list[layouts.Line]:
    return [
        {"Work": WORK[part]}
        | {f"Against {name}": against_the_fastest(group, peers) for name, peers in COLUMNS.items()}
        for part, group in layouts.grouped(rows, lambda row: row.part).items()
    ]


def draw(rows: Sequence[Row], root: pathlib.Path) -> str:
    from matplotlib.figure import Figure

    figure, parts = Figure((10, 6.4), layout="constrained"), ("lstm/training", "lstm/inference")
    for axes, part in zip(figure.subplots(len(parts)), parts, strict=True):
        shown = [row for row in rows if row.part == part]
        peers = shown[0].peers
        for i, peer in enumerate(peers):
            places = np.arange(len(shown)) + 0.8 * ((i + 0.5) / len(peers) - 0.5)
            ratios = [row.speed_up(peer) for row in shown]
            bars = axes.bar(places, ratios, 0.8 / len(peers), label=f"against {peer.strip('`')}")
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8)
        label = "{T} steps, batch {B}\n{D} inputs\n{H} units"
        axes.set_xticks(range(len(shown)), [label.format(**row.sizes) for row in shown], fontsize=8)
        axes.set(title=WORK[part], ylabel="jaxlstm's speed-up")
        axes.margins(y=0.25)
        axes.legend(ncols=len(peers), fontsize=8, loc="upper right")
    figure.savefig(root / CHART, dpi=110)
    return f"![The speed-up of a float32 LSTM layer over each peer, at each size]({CHART})"


PARTS: dict[str, report.Part] = {}  # it times nothing itself
TABLES = {"headline": report.Table(list(WORK), layout, draw)}

if __name__ == "__main__":
    report.main(argparse.ArgumentParser(description=__doc__), PARTS, TABLES)
