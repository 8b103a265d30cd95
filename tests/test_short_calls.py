"""Steps and calls of a few steps, which read the weights where they lie."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_close, assert_equal

import jaxlstm

pytestmark = pytest.mark.every_combination

SETS = ["simd-avx512_bf16", "simd-avx512", "simd-avx2", "simd-baseline"]
STEPS = {"lstm": jaxlstm.lstm_step, "gru": jaxlstm.gru_step, "projected": jaxlstm.lstm_step}
AUTO_ON_CPU = pytest.mark.skipif(backends.ON_GPU, reason="a GPU leaves one step to XLA")


def targets(function, *args):
    return backends.targets(jax.jit(function).lower(*args).as_text())


@pytest.mark.parametrize("backend", SETS, indirect=True)
@pytest.mark.parametrize(
    ("cell", "dtype", "sizes"),
    [
        ("lstm", jnp.float32, (35, 261, 70)),  # two blocks of depth, and two of rows
        ("gru", jnp.bfloat16, (3, 515, 129)),
        ("projected", jnp.float16, (2, 7, 150)),
    ],
)
def test_short_calls_give_the_bits_of_a_long_one(backend, cell, dtype, sizes):
    """The long call packs its weights, and the short ones do not."""
    p = oracle.problem(40, *sizes, dtype, ("mask", "reset"), cell=cell, time_major=True)

    def run(x, weights, carry, mask, reset):
        return backend.layer(x * 1, weights, carry, mask=mask, reset=reset, time_major=True)

    mask, reset = p.options["mask"], p.options["reset"]
    whole = backend.run(run, *p.args, mask, reset)
    carry, outputs = p.carry, []
    for part in np.split(np.arange(40), 20):
        before = carry
        carry, y = backend.run(run, p.x[part], p.weights, carry, mask[part], reset[part])
        outputs.append(y)
    assert_equal((carry, np.concatenate(outputs)), whole)
    last = {"mask": mask[part], "reset": reset[part], "time_major": True}
    assert_close((carry, y), oracle.layer(p.x[part], p.weights, before, **last), dtype)


@pytest.mark.parametrize(
    ("backend", "cell", "sizes", "matrix_type"),
    [
        ("simd", "lstm", (1, 400, 515), jnp.float32),
        ("simd-avx2", "gru", (3, 530, 521), jnp.float32),
        ("simd", "projected", (2, 430, 851), jnp.bfloat16),
    ],
    indirect=["backend"],
)
def test_large_steps_give_the_bits_of_a_long_call(backend, cell, sizes, matrix_type):
    """Two threads divide these steps' products along their depth."""
    p = oracle.problem(17, *sizes, masking=("mask", "reset"), cell=cell, time_major=True)
    weights = jax.device_put(jax.tree.map(lambda weight: weight.astype(matrix_type), p.weights))

    def run(x, weights, carry, mask, reset):
        return backend.layer(x * 1, weights, carry, mask=mask, reset=reset, time_major=True)

    mask, reset = p.options["mask"], p.options["reset"]
    carry, outputs = p.carry, []
    for step in np.split(np.arange(17), 17):
        carry, y = backend.run(run, p.x[step], weights, carry, mask[step], reset[step])
        outputs.append(y)
    stepped = carry, np.concatenate(outputs)
    assert_equal(stepped, backend.run(run, p.x, weights, p.carry, mask, reset))
    assert_close(stepped, oracle.layer(p.x, weights, p.carry, **p.options))


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
@pytest.mark.parametrize(("cell", "dtype"), [("projected", jnp.bfloat16), ("gru", jnp.float16)])
def test_narrow_weights_are_not_copied_for_float32_input(backend, cell, dtype):
    p = oracle.problem(2, 3, 50, 70, cell=cell)
    p.weights = jax.tree.map(lambda weight: weight.astype(dtype), p.weights)
    program = jax.jit(backend.layer).lower(*p.args).compile()
    assert program.memory_analysis().temp_size_in_bytes < p.weights.kernel.size
    outputs, (dx, dweights, _) = p.solve(backend)
    expected, (expected_dx, expected_dweights, _) = p.expected()
    assert_close((outputs, dx), (expected, expected_dx))
    assert_close(dweights, expected_dweights, dtype)

    def tangents(weights):
        return jax.jvp(lambda weights: backend.layer(p.x, weights), [weights], [weights])[1]

    wide = jax.tree.map(np.float32, p.weights)
    assert_close(*jax.jit(lambda *both: [*map(tangents, both)])(p.weights, wide))


@AUTO_ON_CPU
@pytest.mark.parametrize("cell", STEPS)
def test_masked_steps_in_a_scan_over_several_models(cell):
    masking = "mask", "reset"
    problems = [
        oracle.problem(6, 3, 190, 270, masking=masking, seed=seed, cell=cell, time_major=True)
        for seed in range(2)
    ]

    def one_model(x, weights, carry, mask, reset):
        def step(carry, inputs):
            x_t, mask, reset = inputs
            x_t = jnp.where(mask[:, None], x_t, jnp.nan)
            return STEPS[cell](x_t, weights, carry, mask=mask, reset=reset)

        return jax.lax.scan(step, carry, (x, mask, reset))

    def stack(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    args = stack([(*p.args, *map(p.options.get, masking)) for p in problems])
    name = "gru" if cell == "gru" else "lstm"
    assert targets(jax.vmap(one_model), *args) == [f"simd_{name}_inference"]
    expected = stack([oracle.layer(*p.args, **p.options) for p in problems])
    assert_close(jax.jit(jax.vmap(one_model))(*args), expected)


@AUTO_ON_CPU
def test_a_steps_gradient_is_left_to_jax():
    p = oracle.problem(1, 3, 190, 270, time_major=True)

    def gradients(x, weights, carry):
        _, pull_back = jax.vjp(lambda x, *rest: jaxlstm.lstm_step(x[0], *rest), x, weights, carry)
        return pull_back((p.cotangents[0], p.cotangents[1][0]))

    assert not targets(gradients, *p.args)
    assert_close(jax.jit(gradients)(*p.args), p.expected()[1])


@AUTO_ON_CPU
def test_a_layers_step_with_a_mask_and_a_donated_carry():
    layer = jaxlstm.nnx.GRU(190, 270, num_layers=2, rngs=nnx.Rngs(0))
    p = oracle.problem(4, 3, 190, 270, masking=["mask"])
    mask, carry = p.options["mask"], layer.initialize_carry(3)
    step = jax.jit(lambda carry, x_t, mask: layer.step(carry, x_t, mask=mask), donate_argnums=0)
    assert set(targets(step, carry, p.x[:, 0], mask[:, 0])) == {"simd_gru_inference"}
    for t in range(4):
        old, (carry, y) = carry, step(carry, p.x[:, t], mask[:, t])
        assert old[0].is_deleted()
    expected, finals = p.x, []
    for weights in layer._weights().values():
        final, expected = oracle.layer(expected, weights, np.zeros((3, 270)), mask=mask)
        finals.append(final)
    assert_close((carry, y), (finals, expected[:, -1]))


def test_a_steps_mask_must_fit():
    p = oracle.problem(1, 3, 5, 7)
    with pytest.raises(ValueError, match=r"`mask` must have shape \(3,\), that of `x_t`"):
        jaxlstm.lstm_step(p.x[:, 0], p.weights, p.carry, mask=np.ones((3, 1), bool))
