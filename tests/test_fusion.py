"""Results stay right when XLA fuses an op's plain-JAX code with what surrounds it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, log_softmax, wide

import jaxlstm

pytestmark = pytest.mark.every_combination

ROW = np.float32([1, 2, 3])


@pytest.mark.parametrize("implementation", ["xla", "auto"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_before_the_op(implementation, dtype):
    on = {"implementation": implementation}

    @jax.jit
    def results(v):
        x = v * 0.1
        labels = jnp.full(x.shape[:-1], 2)
        return [f(x, **on) for f in (jaxlstm.softmax, jaxlstm.log_softmax)], jaxlstm.cross_entropy(
            x, labels, **on
        )

    v = np.concatenate([[ROW], np.random.default_rng(0).normal(size=(99, 3)) * 30]).astype(dtype)
    log_p = log_softmax(wide(v * dtype(0.1)))
    with jax.enable_x64(dtype == np.float64):
        actual = results(v)
    assert_close(actual, ([np.exp(log_p), log_p], -log_p[:, 2]), dtype)
    assert (np.asarray(actual[0][1]) <= 0).all()


@pytest.mark.parametrize("implementation", ["xla", "auto"])
def test_confident_and_huge_rows_after_a_product(implementation):
    def function(v):
        return jaxlstm.log_softmax(v * 0.1, implementation=implementation)

    v = np.float32([[0, -300], [30, -270], [3e20, 3e20], [7e30, 0]])
    tiny, half = -9.357623e-14, np.log(0.5)
    expected = [[tiny, -30], [tiny, -30], [half, half], [0, -7e29]]
    np.testing.assert_allclose(jax.jit(function)(v), expected, rtol=1e-5)
    gradient = jax.jit(jax.grad(lambda v: function(v)[:, 0].sum()))(v)
    np.testing.assert_allclose(gradient[:2], [[-tiny / 10, tiny / 10]] * 2, rtol=1e-5)


@pytest.mark.parametrize("implementation", ["xla", "simd", "auto"])
def test_the_hessian_of_a_loss_after_a_product(implementation):
    def hessian(loss, **options):
        return jax.jit(jax.hessian(lambda v: loss(v * 0.1, jnp.int32(2), **options)))(ROW)

    actual = hessian(jaxlstm.cross_entropy, implementation=implementation)
    assert_close(actual, hessian(optax.softmax_cross_entropy_with_integer_labels))


@pytest.mark.parametrize("implementation", ["xla", "simd"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "twice", [lambda f: jax.jacrev(jax.grad(f)), jax.hessian], ids=["reverse", "forward"]
)
def test_second_derivatives_of_many_rows(implementation, name, twice):
    """At this size XLA hands the row sums to a library, which gets some fusions wrong."""
    x = np.random.default_rng(0).normal(size=(32, 10)).astype(np.float32)

    def second(function, **options):
        return twice(lambda x: (function(x, **options) ** 2).sum())

    actual = jax.jit(second(getattr(jaxlstm, name), implementation=implementation))(x)
    with jax.enable_x64():
        assert_close(actual, second(getattr(jax.nn, name))(wide(x)))
