"""crelu and clip_by_average_norm."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import optax
import pytest

import jaxlstm

DTYPES = ["float32", "bfloat16", "float16"]


def clip(updates, max_norm):
    transformation = jaxlstm.clip_by_average_norm(max_norm)
    return transformation.update(updates, transformation.init(updates))[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_crelu(dtype):
    y = jaxlstm.crelu(np.array([[1, -2, 0], [-3, 4, 5]], dtype))
    assert y.dtype == dtype
    assert y.tolist() == [[1, 0, 0, 0, 2, 0], [0, 4, 5, 3, 0, 0]]


def test_crelu_gradient():
    gradient = jax.grad(lambda x: jaxlstm.crelu(x) @ jnp.arange(1.0, 7))(jnp.array([1.0, -2, 0]))
    assert gradient.tolist() == [1, -5, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_array_is_clipped_by_its_own_average_norm(dtype):
    updates = {"over": [[3, 0], [0, -4]], "at": [0, 1.25], "under": [0.25, 0.5, 1], "scalar": -2}
    updates = {name: jnp.array(value, dtype) for name, value in (updates | {"empty": []}).items()}
    clipped = jax.jit(lambda updates: clip(updates, 0.625))(updates)
    expected = updates | {"over": updates["over"] / 2, "scalar": jnp.array(-0.625, dtype)}
    for name, value in clipped.items():
        assert value.dtype == dtype
        np.testing.assert_allclose(np.float32(value), np.float32(expected[name]), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_values_do_not_overflow(dtype):
    largest = jnp.full(4, jnp.finfo(dtype).max, dtype)
    np.testing.assert_allclose(np.float32(jax.jit(clip)(largest, 1.0)), 2, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_array_is_unchanged(bad):
    update = np.array([100, bad], np.float32)
    np.testing.assert_array_equal(clip(update, 1), update)


@pytest.mark.parametrize("max_norm", [1e-30, 0.5, np.inf])
def test_the_gradient_at_zero_is_the_identity(max_norm):
    np.testing.assert_array_equal(jax.jacrev(clip)(jnp.zeros(3), max_norm), np.eye(3))


@pytest.mark.parametrize("max_norm", [0.3, 30.0])
def test_gradients_match_finite_differences(max_norm):
    with jax.enable_x64():
        arguments = jnp.array([[1.0, -7, 2], [0, 3, 0.5]]), jnp.array(max_norm)
        jax.test_util.check_grads(jax.jit(clip), arguments, order=2)


def test_it_chains_and_takes_a_schedule():
    scheduled = optax.inject_hyperparams(jaxlstm.clip_by_average_norm)(lambda step: 1 / (step + 1))
    optimizer = optax.chain(scheduled, optax.sgd(1.0))
    gradient = jnp.array([30.0, 40.0])
    with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix types
        state = optimizer.init(gradient)
        for expected in [-1.2, -1.6], [-0.6, -0.8]:
            update, state = jax.jit(optimizer.update)(gradient, state)
            np.testing.assert_allclose(update, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxlstm.crelu(1.0), ValueError, "`x` must have shape"),
        (lambda: jaxlstm.crelu(np.arange(3)), TypeError, "`x` must be float32"),
        (lambda: clip(jnp.ones(2), 0), ValueError, "`max_norm` must be positive, but is 0"),
        (lambda: clip(jnp.ones(2), np.nan), ValueError, "`max_norm` must be positive"),
        (jax.jit(lambda: clip(jnp.ones(2), -1.0)), ValueError, "`max_norm` must be positive"),
        (lambda: clip(jnp.ones(2), [1, 2]), ValueError, r"`max_norm` must have shape \(\)"),
        (lambda: clip(jnp.ones(2), "1"), TypeError, "`max_norm` must be an array of numbers"),
        (lambda: clip(jnp.arange(2), 1), TypeError, "`updates` must be float32"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_jaxlstm_loads_no_other_library():
    code = (
        "import sys, jaxlstm; jaxlstm.tensorboard.Speedometer;"
        "print({'flax', 'optax', 'tensorboardX'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
