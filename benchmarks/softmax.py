"""Times the softmax family against jax.nn, Optax and PyTorch."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import layouts
import numpy as np
import optax
import report
import timing
from timing import Row

import jaxlstm

SHAPES = [(32768, 100), (4096, 1000), (700, 10_000), (256, 50_257), (64, 128_000)]
WIDE_CLASSES = 10_000  # and more
WORK = ("softmax", "log_softmax", "cross_entropy")
DTYPES = ("float16", "bfloat16", "float32")
Runner = Callable[[], Any]


def gradient_of(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.grad(lambda x, labels: loss(x, labels).sum())


def pytorch(work: str, x: np.ndarray, labels: np.ndarray) -> Runner:
    import torch

    torch.set_num_threads(timing.cores())
    device = "cuda" if timing.on_gpu() else "cpu"
    logits = torch.tensor(x.astype(np.float32), dtype=getattr(torch, x.dtype.name), device=device)
    targets = torch.tensor(labels, dtype=torch.int64, device=device)

    def run() -> torch.Tensor:
        if work == "cross_entropy":
            loss = torch.nn.functional.cross_entropy(
                logits.requires_grad_(), targets, reduction="sum"
            )
            (result,) = torch.autograd.grad(loss, logits)
        else:
            result = getattr(torch, work)(logits, -1)
        getattr(torch, device).synchronize()
        return result

    return run


def measure(work: str, options: argparse.Namespace) -> Iterator[Row]:
    if work == "cross_entropy":
        ours = gradient_of(jaxlstm.cross_entropy)
        theirs = gradient_of(optax.softmax_cross_entropy_with_integer_labels)
    else:
        ours, theirs = getattr(jaxlstm, work), getattr(jax.nn, work)
    rng, exact = np.random.default_rng(0), jax.jit(theirs)
    for shape in options.shape or SHAPES:
        logits = rng.standard_normal(shape, np.float32)
        labels = rng.integers(0, shape[1], shape[0], np.int32)
        for dtype in options.dtype:
            x = logits.astype(jnp.dtype(dtype))
            args = (x, labels) if work == "cross_entropy" else (x,)
            programs = {"jaxlstm": (ours, args), "plain JAX": (theirs, args)}
            runners, memory = timing.compile_together(programs)
            runners["PyTorch"] = pytorch(work, x, labels)
            expected = exact(x.astype(np.float32), *args[1:])
            # Plain JAX is not checked, because its 16-bit sums overflow or stall on wide rows.
            for name in "jaxlstm", "PyTorch":
                label, tolerance = f"{name} in {dtype} at {shape}", 16 * float(jnp.finfo(dtype).eps)
                timing.check(label, runners[name](), expected, tolerance)
            seconds = timing.interleave(runners, options.rounds)
            yield Row(f"`{work}`, {dtype}", timing.named("rows V", shape), seconds, memory)


def layout(rows: Sequence[Row]) -> list[layouts.Line]:
    def width(row: Row) -> str:
        return "Wide" if row.sizes["V"] >= WIDE_CLASSES else "Narrow"

    return [
        {"Work": work}
        | {
            f"{name}, against {peer}": layouts.speed_ups(of_width, peer)
            for name, of_width in layouts.grouped(group, width).items()
            for peer in of_width[0].peers
        }
        | layouts.memory(group)
        for work, group in layouts.grouped(rows, lambda row: row.work).items()
    ]


PARTS = {work: functools.partial(measure, work) for work in WORK}
TABLES = {"softmax": report.Table(WORK, layout)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("ROWS", "V"))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    report.main(parser, PARTS, TABLES, rounds=3, shape=[(3, 50)])
