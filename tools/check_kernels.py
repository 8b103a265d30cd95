"""Checks small training calls on the CUDA kernels, alone or under compute-sanitizer.

Each argument names a recurrent kernel, or is "rows" for softmax and cross-entropy. The default is
all of them.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import backends
import jax
import numpy as np
import oracle

import jaxlstm
from jaxlstm._runtime import extension

# Each kind of arithmetic at one odd width, and then widths that a kernel lays out in other ways.
LAYERS = [
    (37, "float32", {"cell": "lstm", "precision": "highest"}),
    (37, "float32", {"cell": "lstm", "precision": "default"}),
    (37, "bfloat16", {"cell": "lstm"}),
    (37, "float16", {"cell": "lstm", "peepholes": True}),
    (37, "float16", {"cell": "gru"}),
    (128, "float16", {"cell": "lstm"}),
    (200, "float32", {"cell": "gru", "precision": "default"}),
    (256, "bfloat16", {"cell": "gru"}),
    (288, "float16", {"cell": "lstm"}),  # clusters whose size is no power of two
    (416, "bfloat16", {"cell": "gru"}),
    (509, "bfloat16", {"cell": "lstm"}),
    (768, "float16", {"cell": "lstm"}),
    (1000, "bfloat16", {"cell": "gru"}),
]
ROWS = [
    ((70, 8), "bfloat16"),
    ((19, 37), "float32"),
    ((5, 1000), "float16"),
    ((3, 4099), "float32"),
    ((2, 50_257), "bfloat16"),
    ((2, 256_000), "float32"),
    ((2, 50, 11), "float16"),
]


def replay_alone(function: Callable[[], Any]) -> Any:
    """Runs `function`, and each of its FFI calls again as a program of its own.

    XLA packs a program's temporaries into one allocation, where the sanitizer would miss an
    overrun. A lone call's buffers are all arguments or results, which have an allocation each.
    """
    real, calls = jax.ffi.ffi_call, []

    def record(*target: Any, **options: Any) -> Callable[..., Any]:
        ffi_call = real(*target, **options)

        def call(*args: jax.Array, **attributes: Any) -> Any:
            calls.append((ffi_call, [np.ones(a.shape, a.dtype) for a in args], attributes))
            return ffi_call(*args, **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", record):
        result = jax.block_until_ready(function())
    assert calls, "no kernel ran"
    for ffi_call, args, attributes in calls:
        jax.block_until_ready(ffi_call(*args, **attributes))
    return result


def check_layer(kernel: str, units: int, dtype: str, options: dict[str, Any]) -> str:
    problem = oracle.problem(5, 11, 3, units, dtype, ("seq_lengths", "mask", "reset"), **options)
    with backends.use(f"cuda-{kernel}") as backend:
        try:
            jaxlstm.explain(problem.x, problem.weights, **problem.options, implementation="cuda")
        except ValueError as error:
            if "kernel does not fit" not in str(error):
                raise
            return "does not fit"
        actual = replay_alone(lambda: problem.solve(backend))
    is_tf32 = options.get("precision") == "default"  # which has as many digits as float16
    oracle.assert_close(actual, problem.expected(), "float16" if is_tf32 else dtype)
    return "is right"


def check_rows(shape: tuple[int, ...], dtype: str) -> None:
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)

    def total(x: jax.Array, implementation: str) -> tuple[jax.Array, Any]:
        y = jaxlstm.softmax(x, 1, x > -1, implementation=implementation)
        z = jaxlstm.log_softmax(x, 1, implementation=implementation)
        labels = np.zeros(shape[:-1], int)
        losses = jaxlstm.cross_entropy(y + z, labels, implementation=implementation)
        return losses.sum(), (y, z, losses)

    gradient = jax.jit(jax.grad(total, has_aux=True), static_argnums=1)
    with backends.use("cuda-planned"):
        actual = replay_alone(lambda: gradient(x, "cuda"))
    oracle.assert_close(actual, gradient(x, "xla"), dtype)


def check(kernel: str) -> None:
    if kernel == "rows":
        for shape, dtype in ROWS:
            check_rows(shape, dtype)
            print(f"softmax and cross-entropy of {dtype} {shape} are right")
        return
    for units, dtype, options in LAYERS:
        outcome = check_layer(kernel, units, dtype, options)
        print(f"{kernel} with H = {units}, {dtype} and {options} {outcome}")


def main() -> None:
    with backends.use("cuda-planned"):
        kernels = extension.load("cuda").module.kernels
    for kernel in sys.argv[1:] or [*kernels, "rows"]:
        check(kernel)


if __name__ == "__main__":
    main()
