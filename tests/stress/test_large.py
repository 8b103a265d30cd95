"""Arrays past 2**31 elements. These need about 14 GB."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_close

import jaxlstm


def repeated(rows, count):
    """`count` rows that go round `rows`, made without a temporary."""
    return jax.jit(lambda: jnp.asarray(rows)[jnp.arange(count) % len(rows)])()


def assert_repeats(actual, rows, dtype):
    """The rows at both ends, and on both sides of element 2**31."""
    assert actual.size > 2**31
    actual, middle = np.asarray(actual), 2**31 // rows[0].size
    for row in (0, 1, middle - 1, middle, middle + 1, len(actual) - 1):
        assert_close(actual[row], rows[row % len(rows)], dtype)


def test_softmax():
    rows = np.random.default_rng(0).normal(size=(7, 50_257)).astype(np.float16)
    x, log_p = repeated(rows, 43_000), oracle.log_softmax(oracle.wide(rows))
    assert_repeats(jaxlstm.log_softmax(x, implementation="simd"), log_p, np.float16)
    loss = lambda x: jaxlstm.cross_entropy(x, jnp.zeros(len(x), int), implementation="simd")  # noqa: E731
    gradient = jax.jit(jax.grad(lambda x: loss(x).sum()))(x)
    assert_repeats(gradient, np.exp(log_p) - (np.arange(50_257) == 0), np.float16)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_recurrent_output(cell):
    p = oracle.problem(1000, 7, 1, 32, np.float16, cell=cell)
    expected = oracle.layer(p.x, p.weights, jax.tree.map(np.zeros_like, p.carry))[1]
    layer = jax.jit(lambda x: getattr(jaxlstm, cell)(x, p.weights, implementation="simd")[1])
    assert_repeats(layer(repeated(p.x, 67_200)), expected, np.float16)


def test_int8_output():
    """Each row has scales of its own, so it comes out as it does in a small call."""
    p = oracle.problem(1000, 7, 1, 32, np.float16)
    weights = jaxlstm.quantize(p.weights)
    layer = jax.jit(lambda x: jaxlstm.lstm(x, weights, implementation="simd")[1])
    assert_repeats(layer(repeated(p.x, 67_200)), np.asarray(layer(p.x)), np.float16)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_output_layer_with_all_its_logits_in_one_chunk(reduction):
    rng, count = np.random.default_rng(0), 43_001  # a multiple of the 7 rows
    rows, kernel = rng.normal(size=(7, 4)), rng.normal(size=(4, 50_257)) / 2
    rows, kernel = rows.astype(np.float32), kernel.astype(np.float32)
    dlogits = np.exp(oracle.log_softmax(oracle.wide(rows) @ kernel)) - (np.arange(50_257) == 0)

    def loss(x):
        options = {"reduction": reduction, "chunk_size": count, "implementation": "simd"}
        return jaxlstm.linear_cross_entropy(x, kernel, jnp.zeros(count, int), **options).sum()

    assert count * 50_257 > 2**31
    dx = jax.jit(jax.grad(loss))(repeated(rows, count))
    assert_close(dx, np.tile(dlogits @ kernel.T, (count // 7, 1)))


def test_lstm_input_and_its_gradient():
    p = oracle.problem(100, 7, 4096, 3, np.float16)
    zero = jax.tree.map(np.zeros_like, p.carry)
    expected = oracle.layer(p.x, p.weights, zero, (zero, np.ones((7, 100, 3))))[1][0]

    def loss(x):
        return jaxlstm.lstm(x, p.weights, implementation="simd")[1].astype(jnp.float32).sum()

    assert_repeats(jax.jit(jax.grad(loss))(repeated(p.x, 5300)), expected, np.float16)
