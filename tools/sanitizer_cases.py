"""Small training calls on every CUDA kernel and kind of arithmetic, for compute-sanitizer."""

import itertools
import pathlib
import sys

import jax
import jax.numpy as jnp

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import backends
import oracle

ARITHMETIC = [
    (jnp.float32, "highest"),
    (jnp.float32, "default"),
    (jnp.bfloat16, "default"),
    (jnp.float16, "default"),
]

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cuda,cpu" if backends.ON_GPU else "cpu")
    for label, (dtype, precision) in itertools.product(backends.CUDA, ARITHMETIC):
        masking = ("seq_lengths", "mask", "reset")
        problem = oracle.problem(4, 11, 3, 37, dtype, masking, precision=precision)
        is_tf32 = dtype == jnp.float32 and precision == "default"
        with backends.use(label) as backend:
            actual = problem.solve(backend)
        oracle.assert_close(actual, problem.expected(), jnp.float16 if is_tf32 else dtype)
        print(label, jnp.dtype(dtype), precision, "is right", flush=True)
