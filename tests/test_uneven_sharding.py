"""Batches that XLA shards unevenly, or over part of a mesh axis."""

import jax
import pytest
from backends import Backend
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_close, problem


@pytest.fixture
def by_row():
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    return NamedSharding(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,)), P("d"))


@pytest.mark.parametrize("rows", [6, 7, 1])
def test_weight_gradients_of_a_batch_that_does_not_divide(native, by_row, rows):
    p = problem(5, 8, 3, 4)

    def gradient(backend, constrain):
        def loss(w, x):
            return ((backend.lstm(constrain(x[:rows]), w)[1] - 1) ** 2).mean()

        return jax.jit(jax.value_and_grad(loss))

    expected = gradient(Backend("xla"), lambda x: x)(p.weights, p.x)
    x = jax.device_put(p.x, by_row)
    for constrain in (lambda x: x), (lambda x: jax.lax.with_sharding_constraint(x, by_row)):
        assert_close(gradient(native, constrain)(p.weights, x), expected)
