"""Times softmax and cross-entropy on the CUDA kernels, beside `xla` and a plain copy."""

import argparse
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import timing

import jaxlstm
from jaxlstm._check.trial import milliseconds

ELEMENTS = 1 << 27  # too many for any card's cache
SHAPES = {
    "headline": [(ELEMENTS // width, width) for width in (1024, 50_257)],
    "grid": [
        *((ELEMENTS // width, width) for width in (8, 64, 1000, 4096, 16_384, 50_257, 256_000)),
        (512, 1000, 256),
    ],
    "tiny": [(8, 50), (2, 9, 5)],
}


def cross_entropy(x: jax.Array, implementation: str) -> jax.Array:
    labels = jnp.zeros(x.shape[:-1], int)
    return jaxlstm.cross_entropy(x, labels, implementation=implementation).sum()


# Each function, and how many times it has to read or write an array of the size of x.
WORK = {
    "softmax": (functools.partial(jaxlstm.softmax, axis=1), 2),
    "log_softmax": (functools.partial(jaxlstm.log_softmax, axis=1), 2),
    "cross_entropy with its gradient": (jax.grad(cross_entropy), 3),
}


def best_time(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    program = jax.jit(function).lower(x).compile()
    return min(milliseconds(program, (x,)) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES)
    parser.add_argument("dtypes", nargs="+", choices=("float16", "bfloat16", "float32"))
    args = parser.parse_args()
    print(f"Softmax along axis 1, and cross-entropy along the last, on {timing.machine()}\n")
    print("| Work | Type | Shape | cuda, ms | xla, ms | cuda's share of the copy rate |")
    print("| --- " * 6 + "|")
    for dtype, shape in itertools.product(args.dtypes, SHAPES[args.shapes]):
        x = jax.random.normal(jax.random.key(0), shape, dtype)
        one_pass = best_time(jnp.negative, x) / 2
        for name, (function, passes) in WORK.items():
            cuda, xla = (
                best_time(functools.partial(function, implementation=implementation), x)
                for implementation in ("cuda", "xla")
            )
            share = passes * one_pass / cuda
            print(f"| {name} | {dtype} | {shape} | {cuda:.3g} | {xla:.3g} | {share:.0%} |")


if __name__ == "__main__":
    main()
