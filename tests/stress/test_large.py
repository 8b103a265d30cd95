"""Arrays past 2**31 elements. These need about 14 GB."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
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


def test_lstm_output():
    p = oracle.problem(1000, 7, 1, 32, np.float16)
    expected = oracle.layer(p.x, p.weights, np.zeros((2, 7, 32)))[1]
    layer = jax.jit(lambda x: jaxlstm.lstm(x, p.weights, implementation="simd")[1])
    assert_repeats(layer(repeated(p.x, 67_200)), expected, np.float16)


def test_lstm_input_and_its_gradient():
    p = oracle.problem(100, 7, 4096, 3, np.float16)
    zero = np.zeros((2, 7, 3))
    expected = oracle.layer(p.x, p.weights, zero, (zero, np.ones((7, 100, 3))))[1][0]

    def loss(x):
        return jaxlstm.lstm(x, p.weights, implementation="simd")[1].astype(jnp.float32).sum()

    assert_repeats(jax.jit(jax.grad(loss))(repeated(p.x, 5300)), expected, np.float16)
