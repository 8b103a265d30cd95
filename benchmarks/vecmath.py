"""Times jaxlstm.vecmath's kernels against XLA, PyTorch and a plain copy."""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import timing

from jaxlstm import vecmath

XLA = {
    "exp": jnp.exp,
    "log": jnp.log,
    "erf": jax.lax.erf,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
}


def measure(name: str, dtype: str, size: int, rounds: int) -> dict[str, timing.Timing]:
    x = np.random.default_rng(0).uniform(0.01, 4, size).astype(jnp.dtype(dtype))
    ours = functools.partial(getattr(vecmath, name), implementation="simd")
    runners = {"simd": timing.jitted(ours, x), "XLA": timing.jitted(XLA[name], x)}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(timing.cores())
        tensor = torch.tensor(x.astype(np.float64), dtype=getattr(torch, dtype))
        runners["PyTorch"] = functools.partial(getattr(torch, name), tensor)
    expected = XLA[name](x.astype(np.float64))
    for peer, run in runners.items():
        if not (error := timing.relative_error(run(), expected)) <= 8 * float(jnp.finfo(dtype).eps):
            raise SystemExit(f"{peer} is off by {error:.1e} in {name} of {dtype}")
    return timing.interleave(runners | {"copy": timing.jitted(jnp.negative, x)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1 << 20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    print(timing.machine(), f"\nMedian ms for {args.size} elements\n")
    table = timing.Table("function", "type")
    for name in XLA:
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            table.add([name, dtype], measure(name, dtype, args.size, args.rounds))


if __name__ == "__main__":
    main()
