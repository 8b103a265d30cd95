"""Times jaxlstm.vecmath's kernels against plain JAX and PyTorch."""

import argparse
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import layouts
import numpy as np
import report
import timing
from timing import Row

from jaxlstm import vecmath

XLA = {
    "exp": jnp.exp,
    "log": jnp.log,
    "erf": jax.lax.erf,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
}
DTYPES = "float16", "bfloat16", "float32", "float64"


def measure(name: str, dtype: str, options: argparse.Namespace) -> Row:
    import torch

    torch.set_num_threads(timing.cores())
    x = np.random.default_rng(0).uniform(0.01, 4, options.size).astype(jnp.dtype(dtype))
    ours, tensor = getattr(vecmath, name), torch.tensor(x.astype(np.float64))
    runners = {
        "simd": timing.jitted(functools.partial(ours, implementation="simd"), x),
        "plain JAX": timing.jitted(XLA[name], x),
        "PyTorch": functools.partial(getattr(torch, name), tensor.to(getattr(torch, dtype))),
    }
    expected, tolerance = XLA[name](x.astype(np.float64)), 8 * float(jnp.finfo(dtype).eps)
    for peer, run in runners.items():
        timing.check(f"{name} of {dtype} on {peer}", run(), expected, tolerance)
    is_left_to_xla = "custom_call" not in jax.jit(ours).lower(x).as_text()
    seconds = timing.interleave(runners, options.rounds)
    return Row(f"{name} {dtype}", {"elements": x.size}, seconds, is_left_to_xla=is_left_to_xla)


def functions(options: argparse.Namespace) -> Iterator[Row]:
    return (measure(name, dtype, options) for name in XLA for dtype in DTYPES)


def layout(rows: Sequence[Row]) -> list[layouts.Line]:
    lines: dict[str, layouts.Line] = {}
    for row in rows:
        name, dtype = row.work.split()
        xla, pytorch = (layouts.speed_ups([row], peer) for peer in row.peers)
        line = lines.setdefault(name, {"Function": f"`{name}`"})
        line[dtype] = f"{xla} (PyTorch {pytorch})" + " †" * row.is_left_to_xla
    return list(lines.values())


PARTS = {"functions": functions}
TABLES = {"vecmath": report.Table(["functions"], layout)}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1 << 20)
    report.main(parser, PARTS, TABLES, rounds=3, size=1 << 14)
