"""Batches that XLA shards unevenly, or over part of a mesh axis."""

import re

import backends
import jax
import jax.numpy as jnp
import optax
import pytest
from backends import Backend
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_close, problem

import jaxlstm

pytestmark = pytest.mark.every_combination


@pytest.fixture
def by_row():
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    return NamedSharding(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)), P("d"))


@pytest.mark.parametrize("rows", backends.sample([6, 7, 1], 7, 1))
def test_weight_gradients_of_a_batch_that_does_not_divide(native, by_row, rows):
    p = problem(5, 8, 3, 4)

    def gradient(backend, constrain):
        def loss(w, x):
            return ((backend.layer(constrain(x[:rows]), w)[1] - 1) ** 2).mean()

        return jax.jit(jax.value_and_grad(loss))

    expected = gradient(Backend("xla"), lambda x: x)(p.weights, p.x)
    x = jax.device_put(p.x, by_row)
    for constrain in (lambda x: x), (lambda x: jax.lax.with_sharding_constraint(x, by_row)):
        assert_close(gradient(native, constrain)(p.weights, x), expected)


def test_an_uneven_batch_is_still_split(by_row):
    """The padding is masked, where gathering the batch would repeat the work on every device."""
    p = problem(5, 8, 3, 4)

    def loss(w, x):
        x = jax.lax.with_sharding_constraint(jnp.log(x[:7] ** 2), by_row)  # so padding is -inf
        return jaxlstm.lstm(x, w, implementation="simd")[1].sum()

    compiled = jax.jit(jax.grad(loss)).lower(p.weights, jax.device_put(p.x, by_row)).compile()
    assert "all-gather" not in compiled.as_text()
    assert re.search(r"jaxlstm_simd_lstm_backward.*f32\[2,5,3\]", compiled.as_text())
    plain = jax.jit(jax.grad(lambda w, x: Backend("xla").layer(x, w)[1].sum()))
    expected = plain(p.weights, jnp.log(p.x[:7] ** 2))
    assert_close(compiled(p.weights, jax.device_put(p.x, by_row)), expected)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("implementation", ["simd", "xla"])
def test_the_fused_loss_of_rows_that_chunks_do_not_divide(by_row, implementation, time_major):
    p = problem(63, 32, 3, 4, time_major=time_major)
    labels = p.x.argmax(-1)

    def loss(kernel, x, labels):
        options = {"chunk_size": 128, "implementation": implementation}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, **options).mean()

    def unfused(kernel, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels).mean()

    rows = by_row.update(spec=P(None, "d")) if time_major else by_row
    args = p.weights.kernel, *jax.device_put((p.x, labels), rows)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()
    assert_close(compiled(*args), jax.jit(jax.value_and_grad(unfused, (0, 1)))(*args))
    assert implementation == "xla" or "all-gather" not in compiled.as_text()


def test_a_reduced_loss_leaves_out_the_padding(by_row):
    """The forward pass sums the kernel's gradient, where a padded row has the label of class 0."""
    p = problem(5, 8, 3, 4)
    labels = p.x[:7].argmax(-1)

    def loss(kernel, bias, x):
        x = jax.lax.with_sharding_constraint(jnp.log(x[:7] ** 2), by_row)
        options = {"reduction": "mean", "implementation": "simd"}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options)

    def unfused(kernel, bias, x):
        logits = jnp.log(x[:7] ** 2) @ kernel + bias[None, None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    args = p.weights.kernel, p.weights.bias, jax.device_put(p.x, by_row)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()
    assert re.search(r"jaxlstm_simd_linear_cross_entropy_forward.*f32\[10,3\]", compiled.as_text())
    assert_close(compiled(*args), jax.jit(jax.value_and_grad(unfused, (0, 1)))(*args[:2], p.x))


def in_halves(implementation, w, x):
    def loss(half):
        y = jaxlstm.lstm(half, w, implementation=implementation)[1]
        return (jaxlstm.softmax(y, implementation=implementation) ** 2).sum()

    return jax.lax.map(loss, x.reshape(2, -1, *x.shape[1:])).sum()


@pytest.mark.parametrize("shardy", [True, False], ids=["Shardy", "GSPMD"])
@backends.natives("simd")
def test_a_batch_that_is_sharded_over_part_of_a_mesh_axis(native, by_row, shardy):
    p = problem(5, 8, 3, 4)
    gradient = jax.jit(jax.value_and_grad(in_halves, (1, 2)), static_argnums=0)
    jax.config.update("jax_use_shardy_partitioner", shardy)
    try:
        actual = gradient(native.name, p.weights, jax.device_put(p.x, by_row))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_close(actual, gradient("xla", p.weights, p.x))
