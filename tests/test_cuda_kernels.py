"""The CUDA kernels beyond the shared suite: thread orders, the general engine's tiles, and TF32."""

import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, assert_equal, check, problem

import jaxlstm

MASKING = ("seq_lengths", "mask", "reset")
emulated = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")


@emulated
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", jnp.float32), ("gru", jnp.bfloat16)])
def test_the_order_of_threads_changes_no_bit(cuda_kernel, cell, dtype, monkeypatch):
    p = problem(5, 11, 3, 53, dtype, MASKING, cell=cell)
    results = []
    for order in range(4):
        monkeypatch.setenv("EMULATOR_ORDER", str(order))
        results.append(jax.device_get(p.solve(cuda_kernel)))
        assert_equal(results[-1], results[0])
    assert_close(results[0], p.expected(), dtype)


def test_default_precision_is_tf32(general_kernel):
    exact = problem(6, 9, 5, 37, masking=MASKING)
    rounded = problem(6, 9, 5, 37, masking=MASKING, precision="default").solve(general_kernel)
    assert_close(rounded, exact.expected(), jnp.float16)  # which has as many digits as TF32
    with pytest.raises(AssertionError):
        assert_close(rounded, exact.expected(), jnp.float32)


@pytest.mark.parametrize(
    ("label", "batch", "units", "dtype", "plan"),
    [
        ("cuda-block", 9, 128, jnp.bfloat16, "block kernel, with 1 block.* 8 rows"),
        ("cuda-planned", 3, 128, jnp.float32, "cluster kernel, with 8 block.* 8 rows"),
        ("cuda-cluster", 3, 509, jnp.float16, "cluster kernel, with 16 block.* 8 rows"),
        ("cuda-cooperative", 19, 777, jnp.bfloat16, "cooperative kernel, with 49 block.* 16 rows"),
        ("cuda-planned", 2, 901, jnp.float32, "step kernel, with 57 block.* 8 rows"),
        ("cuda-cooperative", 2117, 17, jnp.bfloat16, "cooperative kernel.* 64 rows"),
        ("cuda-step", 101, 33, jnp.float16, "step kernel.* 64 rows"),
        ("cuda-step", 25, 33, jnp.float32, "step kernel.* 32 rows"),
    ],
)
def test_largest_tiles(label, batch, units, dtype, plan):
    p = problem(3, batch, 2, units, dtype, ("mask", "reset"))
    with backends.use(label) as backend:
        if not backends.ON_GPU:  # another card would get other plans
            assert re.search(plan, jaxlstm.explain(p.x, p.weights, implementation="cuda").reason)
        check(backend, p)


@pytest.mark.parametrize("time_major", backends.sample([False, True], True))
def test_models_rows_and_directions_together(cuda_kernel, time_major):
    problems = [
        problem(4, (3, 2), 3, 19, masking=MASKING, seed=seed, time_major=time_major)
        for seed in range(5)
    ]
    xs, weights = jax.tree.map(lambda *a: np.stack(a), *((p.x, p.weights) for p in problems))

    def on(backend):
        def loss(x, weights, reverse):
            carry, y = backend.layer(x, weights, **problems[0].options, reverse=reverse)
            return (y**2).sum() + carry.c.sum()

        function = jax.vmap(jax.grad(loss, (0, 1)), (None, None, 0))
        function = jax.vmap(jax.vmap(function, (0, None, None)), (None, 0, None))
        return backend.run(function, xs[:3], weights, np.array([False, True]))

    assert_close(on(cuda_kernel), on(backends.Backend("xla")))
