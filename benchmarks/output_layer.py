"""Times `linear_cross_entropy` and its three gradients against Optax and PyTorch."""

import argparse
import functools
import math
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

# Rows, D and V.
SHAPES = [
    (4096, 128, 100),
    (2048, 256, 1000),
    (400, 200, 10_000),
    (700, 650, 10_000),
    (400, 200, 33_278),
    (1024, 256, 50_000),
]


def pytorch(
    arrays: Sequence[np.ndarray], reduction: str, options: argparse.Namespace
) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(timing.cores())
    device = "cuda" if timing.on_gpu() else "cpu"
    x, kernel, bias, labels, dloss = arrays
    dtype = getattr(torch, options.dtype)
    # PyTorch's own layout of the kernel is [V, D].
    leaves = [
        torch.tensor(np.ascontiguousarray(a, np.float32), dtype=dtype, device=device)
        for a in (x, kernel if options.tied else kernel.T, bias)
    ]
    targets = torch.tensor(labels, dtype=torch.int64, device=device)
    weights = torch.tensor(dloss, device=device)

    def run() -> tuple[torch.Tensor, ...]:
        logits = torch.nn.functional.linear(*(leaf.requires_grad_() for leaf in leaves))
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction=reduction)
        total = (loss * weights).sum() if reduction == "none" else loss
        dx, dkernel, dbias = torch.autograd.grad(total, leaves)
        getattr(torch, device).synchronize()
        return total.detach(), dx, dkernel if options.tied else dkernel.T, dbias

    return run


def in_jax(
    name: str, reduction: str, options: argparse.Namespace
) -> Callable[..., tuple[jax.Array, ...]]:
    def total(
        x: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array, dloss: jax.Array
    ) -> jax.Array:
        if name == "Optax":
            logits = (x @ (kernel.T if options.tied else kernel) + bias).astype(jnp.float32)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            loss = loss if reduction == "none" else loss.mean()
        else:
            settings = {"reduction": reduction, "transposed": options.tied}
            loss = jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **settings)
        return (loss * dloss).sum() if reduction == "none" else loss

    return lambda *arrays: tuple(jax.tree.leaves(jax.value_and_grad(total, (0, 1, 2))(*arrays)))


def draw(shape: Sequence[int], options: argparse.Namespace) -> tuple[np.ndarray, ...]:
    """x, the kernel, the bias, the labels, and the cotangent of each row's loss."""
    (rows, inputs, classes), rng = shape, np.random.default_rng(0)
    floats = (
        (scale * rng.standard_normal(sizes, np.float32)).astype(jnp.dtype(options.dtype))
        for scale, sizes in [
            (1, (rows, inputs)),
            (inputs**-0.5, (classes, inputs) if options.tied else (inputs, classes)),
            (0.1, classes),
        ]
    )
    return *floats, rng.integers(0, classes, rows, np.int32), rng.random(rows, np.float32)


def measure(reduction: str, options: argparse.Namespace) -> Iterator[Row]:
    peak, tolerance = timing.peak(), 2e-3 if options.dtype == "float32" else 5e-2
    for shape in options.shape or SHAPES:
        arrays = draw(shape, options)
        programs = {
            name: (in_jax(name, reduction, options), arrays) for name in ("jaxlstm", "Optax")
        }
        runners, memory = timing.compile_together(programs)
        runners["PyTorch"] = pytorch(arrays, reduction, options)
        ours = runners["jaxlstm"]()
        for peer in "Optax", "PyTorch":
            timing.check(f"{peer} at {shape}", runners[peer](), ours, tolerance)
        seconds, sizes = timing.interleave(runners, options.rounds), timing.named("rows D V", shape)
        flops = 3 * 2 * math.prod(shape)
        yield Row(f'`reduction="{reduction}"`', sizes, seconds, memory, flops, peak)


PARTS = {reduction: functools.partial(measure, reduction) for reduction in ("mean", "none")}
TABLES = {
    "output-layer": report.Table(["mean"], layouts.each_row),
    "output-layer-by-row": report.Table(["none"], layouts.each_work),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", nargs=3, type=int, action="append", metavar=("ROWS", "D", "V"))
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--tied", action="store_true", help="give the kernel as [V, D]")
    report.main(parser, PARTS, TABLES, rounds=3, shape=[(30, 5, 70)])
