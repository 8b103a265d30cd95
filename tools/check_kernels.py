"""Checks small training calls on the CUDA kernels, alone or under compute-sanitizer.

Each argument names a recurrent kernel, or is "rows" for softmax and cross-entropy. The default is
all of them. A forced kernel runs or raises, so a call that is right shows that its kernel ran.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import backends
import jax
import numpy as np
import oracle

import jaxlstm
from jaxlstm._runtime import cards, extension


class Layer(NamedTuple):
    units: int
    dtype: str
    options: dict[str, Any]
    batch: int = 11
    steps: int = 5


LAYERS = [
    # Each kind of arithmetic at one odd width
    Layer(37, "float32", {"cell": "lstm", "precision": "highest"}),
    Layer(37, "float32", {"cell": "lstm", "precision": "default"}),
    Layer(37, "bfloat16", {"cell": "lstm"}),
    Layer(37, "float16", {"cell": "lstm", "peepholes": True}),
    Layer(37, "float16", {"cell": "gru"}),
    # Widths that a kernel lays out in other ways
    Layer(128, "float16", {"cell": "lstm"}),
    Layer(200, "float32", {"cell": "gru", "precision": "default"}),
    Layer(256, "bfloat16", {"cell": "gru"}),
    Layer(288, "float16", {"cell": "lstm"}),  # clusters whose size is no power of two
    Layer(416, "bfloat16", {"cell": "gru"}),
    Layer(500, "float32", {"cell": "lstm", "precision": "default"}),
    Layer(509, "bfloat16", {"cell": "lstm"}),
    Layer(768, "float16", {"cell": "lstm"}),
    # Batches that fill the card, so that groups take two tiles, and launches are repeated
    Layer(512, "bfloat16", {"cell": "lstm"}, batch=130, steps=3),
    Layer(1000, "bfloat16", {"cell": "gru"}, batch=40, steps=3),
]

# On a whole sm_90 card, each kernel must take every layer up to this H, in 16 bits and in float32.
# The planner cannot be asked, since a failed query of the card would lower its answer too.
WIDEST = {
    "step": (1024, 1024),
    "block": (128, 108),
    "cluster": (512, 284),
    "cooperative": (1024, 848),
    "fast-block": (128, 64),
    "fast-cluster": (512, 256),
    "fast-staged": (1024, 512),
}
FEWEST_MULTIPROCESSORS_OF_A_WHOLE_CARD = 114  # an H100 PCIe's; a slice of a card has fewer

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


def must_fit(kernel: str, layer: Layer, card: Any) -> bool:
    is_general = layer.options.get("peepholes") or layer.options.get("precision") == "highest"
    if kernel.startswith("fast") and is_general:
        return False
    if card.capability == 90 and card.multiprocessors >= FEWEST_MULTIPROCESSORS_OF_A_WHOLE_CARD:
        return layer.units <= WIDEST[kernel][layer.dtype == "float32"]
    return layer.units <= 64 and ("cluster" not in kernel or card.capability >= 90)


def check_layer(kernel: str, layer: Layer) -> str | None:
    """Returns the plan that ran, or None if the kernel does not fit."""
    sizes, masking = (layer.steps, layer.batch, 3, layer.units), ("seq_lengths", "mask", "reset")
    problem = oracle.problem(*sizes, layer.dtype, masking, **layer.options)
    with backends.use(f"cuda-{kernel}") as backend:
        try:
            plan = jaxlstm.explain(
                problem.x, problem.weights, **problem.options, implementation="cuda"
            )
        except ValueError as error:
            if "kernel does not fit" not in str(error):
                raise
            return None
        actual = replay_alone(lambda: problem.solve(backend))
    is_tf32 = layer.options.get("precision") == "default"  # which has as many digits as float16
    oracle.assert_close(actual, problem.expected(), "float16" if is_tf32 else layer.dtype)
    return plan.reason.partition("(")[2].removesuffix(")")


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


def check_kernel(kernel: str, card: Any) -> bool:
    """Raises if a result is wrong. Returns whether the kernel took every layer that it must."""
    ran, missed = 0, 0
    for layer in LAYERS:
        if plan := check_layer(kernel, layer):
            ran += 1
            print(f"{layer} is right on {plan}")
        elif must_fit(kernel, layer, card):
            missed += 1
            print(f"{layer} SHOULD FIT the {kernel} kernel, and does not")
    print(f"* {kernel}: {ran} of {len(LAYERS)} layers ran and were right; {missed} more should fit")
    return not missed


def describe(card: Any) -> str:
    clusters = {size: count for size, count in enumerate(card.clusters) if count}
    return (
        f"sm_{card.capability}, {card.multiprocessors} multiprocessors, {card.shared_bytes} bytes "
        f"of shared memory, {'' if card.cooperative else 'no '}cooperative launches, and so many "
        f"clusters of each size at once: {clusters}"
    ) + (f". A query of clusters failed: {card.cluster_error}" if card.cluster_error else "")


def main() -> None:
    with backends.use("cuda-planned"):
        module = extension.load("cuda").module
        _, card = cards.planning_device(module)
    names, all_ran = sys.argv[1:] or [*module.kernels, "rows"], True
    for kernel in filter(lambda name: name != "rows", names):
        all_ran &= check_kernel(kernel, card)
    if "rows" in names:
        for shape, dtype in ROWS:
            check_rows(shape, dtype)
        print(f"* rows: softmax and cross-entropy ran and were right on {len(ROWS)} shapes")
        print(f"* The card: {describe(card)}")
    sys.exit(None if all_ran else f"A kernel was not run where it should be, on {describe(card)}")


if __name__ == "__main__":
    main()
