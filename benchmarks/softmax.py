"""Times the softmax family against jax.nn, Optax, PyTorch and a plain copy."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing

import jaxlstm

SHAPES = [(32768, 100), (4096, 1000), (700, 10_000), (256, 50_257), (64, 128_000)]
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


def measure(work: str, dtype: str, shape: tuple[int, int], rounds: int) -> dict[str, timing.Timing]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))
    labels = rng.integers(0, shape[1], shape[0], np.int32)
    if work == "cross_entropy":
        args: tuple[np.ndarray, ...] = x, labels
        ours = gradient_of(jaxlstm.cross_entropy)
        theirs = gradient_of(optax.softmax_cross_entropy_with_integer_labels)
    else:
        args, ours, theirs = (x,), getattr(jaxlstm, work), getattr(jax.nn, work)
    runners = {"auto": timing.jitted(ours, *args), "XLA": timing.jitted(theirs, *args)}
    if importlib.util.find_spec("torch"):
        runners["PyTorch"] = pytorch(work, x, labels)

    expected = theirs(x.astype(np.float32), *args[1:])
    for name in runners:
        # XLA's own 16-bit sums overflow or stall on wide rows, so its result is reported only.
        error = timing.relative_error(runners[name](), expected)
        if not error <= 16 * float(jnp.finfo(x.dtype).eps):
            if name != "XLA":
                raise SystemExit(f"{name} is off by {error:.1e} in {work} of {dtype} {shape}")
            print(f"(XLA is off by {error:.1e} in the next row)")
    return timing.interleave(runners | {"copy": timing.jitted(jnp.negative, x)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--shape", nargs=2, type=int, action="append", metavar=("ROWS", "V"), help="may be repeated"
    )
    add("--work", nargs="+", choices=WORK, default=WORK)
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(
        timing.machine(), "\nMedian ms; cross_entropy is with its gradient, and its XLA is Optax\n"
    )
    table = timing.Table("work", "type", "rows x V")
    for work in args.work:
        for dtype in args.dtype:
            for rows, width in args.shape or SHAPES:
                table.add(
                    [work, dtype, f"{rows} x {width}"],
                    measure(work, dtype, (rows, width), args.rounds),
                )


if __name__ == "__main__":
    main()
