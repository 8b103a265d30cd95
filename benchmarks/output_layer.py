"""Times `linear_cross_entropy` and its three gradients against Optax and PyTorch."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing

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
PEERS = "xla", "Optax", "PyTorch"


def pytorch(arrays: Sequence[np.ndarray], args: argparse.Namespace) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(timing.cores())
    device = "cuda" if timing.on_gpu() else "cpu"
    x, kernel, bias, labels, dloss = arrays
    dtype = getattr(torch, args.dtype)
    # PyTorch's own layout of the kernel is [V, D].
    leaves = [
        torch.tensor(np.ascontiguousarray(a, np.float32), dtype=dtype, device=device)
        for a in (x, kernel if args.tied else kernel.T, bias)
    ]
    targets = torch.tensor(labels, dtype=torch.int64, device=device)
    weights = torch.tensor(dloss, device=device)

    def run() -> tuple[torch.Tensor, ...]:
        logits = torch.nn.functional.linear(*(leaf.requires_grad_() for leaf in leaves))
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction=args.reduction)
        total = (loss * weights).sum() if args.reduction == "none" else loss
        dx, dkernel, dbias = torch.autograd.grad(total, leaves)
        getattr(torch, device).synchronize()
        return total.detach(), dx, dkernel if args.tied else dkernel.T, dbias

    return run


def in_jax(name: str, args: argparse.Namespace) -> Callable[..., tuple[jax.Array, ...]]:
    def total(
        x: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array, dloss: jax.Array
    ) -> jax.Array:
        if name == "Optax":
            logits = (x @ (kernel.T if args.tied else kernel) + bias).astype(jnp.float32)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            loss = loss if args.reduction == "none" else loss.mean()
        else:
            options = {"reduction": args.reduction, "transposed": args.tied, "implementation": name}
            loss = jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options)
        return (loss * dloss).sum() if args.reduction == "none" else loss

    return lambda *arrays: tuple(jax.tree.leaves(jax.value_and_grad(total, (0, 1, 2))(*arrays)))


def measure(shape: Sequence[int], args: argparse.Namespace) -> dict[str, timing.Timing]:
    (rows, inputs, classes), rng = shape, np.random.default_rng(0)
    x, kernel, bias = (
        (scale * rng.standard_normal(sizes, np.float32)).astype(jnp.dtype(args.dtype))
        for scale, sizes in [
            (1, (rows, inputs)),
            (inputs**-0.5, (classes, inputs) if args.tied else (inputs, classes)),
            (0.1, classes),
        ]
    )
    labels, dloss = rng.integers(0, classes, rows, np.int32), rng.random(rows, np.float32)
    arrays = x, kernel, bias, labels, dloss
    runners = {
        name: pytorch(arrays, args)
        if name == "PyTorch"
        else timing.jitted(in_jax(name, args), *arrays)
        for name in ("auto", *args.only)
    }
    ours = runners["auto"]()
    for name in args.only:
        error = max(map(timing.relative_error, runners[name](), ours))
        if not error <= (2e-3 if args.dtype == "float32" else 5e-2):
            raise SystemExit(f"auto and {name} differ by {error:.1e} at {shape}")
    return timing.interleave(runners, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", nargs=3, type=int, action="append", metavar=("ROWS", "D", "V"))
    add("--reduction", choices=("mean", "none"), default="mean")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--tied", action="store_true", help="give the kernel as [V, D]")
    present = PEERS if importlib.util.find_spec("torch") else PEERS[:-1]
    add("--only", nargs="*", choices=PEERS, default=present, help="the peers to time")
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(timing.machine(), "\nMedian ms; GFLOP/s counts three products\n")
    table, results = timing.Table("rows, D, V", "auto, GFLOP/s"), []
    for shape in args.shape or SHAPES:
        results.append(times := measure(shape, args))
        rate = 6e-6 * np.prod(shape, dtype=float) / times["auto"].milliseconds
        table.add([", ".join(map(str, shape)), f"{rate:.0f}"], times)
    for peer in args.only:
        ratios = [times[peer].milliseconds / times["auto"].milliseconds for times in results]
        print(f"Against {peer}: {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
