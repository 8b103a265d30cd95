"""Small training calls on every CUDA kernel and kind of arithmetic, for compute-sanitizer."""

import itertools
import pathlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import backends
import oracle

import jaxlstm

LAYERS = [
    ("lstm", jnp.float32, "highest"),
    ("lstm", jnp.float32, "default"),
    ("lstm", jnp.bfloat16, "default"),
    ("lstm", jnp.float16, "default"),
    ("gru", jnp.float32, "highest"),
    ("gru", jnp.bfloat16, "default"),
]


def replay_alone(function: Callable[[], Any]) -> Any:
    """Runs `function`, and each of its FFI calls again as a program of its own.

    XLA packs a program's temporaries into one allocation, where the sanitizer would miss an
    overrun. A lone call's buffers are all arguments or results, which have an allocation each.
    """
    real, calls = jax.ffi.ffi_call, []

    def record(*target: Any) -> Callable[..., Any]:
        def call(*args: jax.Array, **attributes: Any) -> Any:
            calls.append((target, [np.ones(a.shape, a.dtype) for a in args], attributes))
            return real(*target)(*args, **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", record):
        result = jax.block_until_ready(function())
    assert calls, "no kernel ran"
    for target, args, attributes in calls:
        jax.block_until_ready(real(*target)(*args, **attributes))
    return result


def check_layer(label: str, cell: str, dtype: Any, precision: str) -> None:
    masking = "seq_lengths", "mask", "reset"
    peepholes = dtype == jnp.float16  # so that the general cell has a turn
    problem = oracle.problem(
        4, 11, 3, 37, dtype, masking, peepholes=peepholes, cell=cell, precision=precision
    )
    with backends.use(label) as backend:
        actual = replay_alone(lambda: problem.solve(backend))
    is_tf32 = dtype == jnp.float32 and precision == "default"
    oracle.assert_close(actual, problem.expected(), jnp.float16 if is_tf32 else dtype)


def check_rows(dtype: Any, shape: tuple[int, ...]) -> None:
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)

    def total(x: jax.Array, implementation: str) -> jax.Array:
        y = jaxlstm.softmax(x, 1, x > -1, implementation=implementation)
        labels = np.zeros(shape[:-1], int)
        return jaxlstm.cross_entropy(x + y, labels, implementation=implementation).sum()

    with backends.use("cuda-planned"):
        actual = replay_alone(lambda: jax.grad(total)(x, "cuda"))
    oracle.assert_close(actual, jax.grad(total)(x, "xla"), dtype)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cuda,cpu" if backends.ON_GPU else "cpu")
    for label, (cell, dtype, precision) in itertools.product(backends.CUDA, LAYERS):
        check_layer(label, cell, dtype, precision)
        print(label, cell, jnp.dtype(dtype), precision, "is right", flush=True)
    for dtype, shape in itertools.product(
        [jnp.float32, jnp.float16], [(19, 37), (3, 2051), (2, 5, 11)]
    ):
        check_rows(dtype, shape)
        print("softmax and cross-entropy", jnp.dtype(dtype), shape, "are right", flush=True)
