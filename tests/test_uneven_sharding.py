"""Batches that XLA shards unevenly, or over part of a mesh axis."""

import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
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
    """The padding is cut off, where gathering the batch would repeat the work on every device."""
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
    """The forward pass sums the kernel's gradient too."""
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


@pytest.mark.parametrize(
    ("first_bias", "mapped", "options"),
    [
        (88.8, False, {"chunk_size": 8}),
        (-np.inf, False, {"reduction": "mean"}),
        (88.8, True, {"chunk_size": 8}),
    ],
    ids=["overflow", "masked class", "overflow in a model"],
)
def test_padding_that_zeros_would_not_make_harmless(by_row, first_bias, mapped, options):
    """A row or a model of zeros has the bias for its logits, and 0 for their largest. Its label
    is 0. Five of them on four devices leave a shard of each kind: full, partly filled and empty."""
    rng = np.random.default_rng(0)
    x, kernels = rng.normal(size=(8, 6, 3)), rng.normal(size=(8, 3, 40))
    bias, class_weights = np.r_[first_bias, np.zeros(39)], rng.uniform(0.5, 2, 40)
    labels = rng.integers(1, 40, (5, 6))

    def fused(x, kernel, bias, class_weights):
        settings = options | {"class_weights": class_weights, "implementation": "simd"}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **settings).sum()

    def unfused(x, kernel, bias, class_weights):
        log_p = jax.nn.log_softmax(x @ kernel + bias[None, None])
        losses = -jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]
        weights = class_weights[labels]
        return (weights * losses).sum() / (weights.sum() if "reduction" in options else 1)

    def gradient(loss, constrain):
        def total(x, kernels, *shared):
            if mapped:
                return jax.vmap(lambda k: loss(x[:5], k, *shared))(constrain(kernels[:5])).sum()
            return loss(constrain(x[:5]), kernels[0], *shared)

        # The gradient of the class weights takes XLA's products, so only one case asks for it.
        return jax.jit(jax.grad(total, (0, 1, 2, 3) if first_bias < 0 else (0, 1, 2)))

    args = [array.astype(np.float32) for array in (x, kernels, bias, class_weights)]
    sharded = [*jax.device_put(args[:2], by_row), *args[2:]]
    function = gradient(fused, lambda array: jax.lax.with_sharding_constraint(array, by_row))
    compiled = function.lower(*sharded).compile()
    assert backends.targets(compiled.as_text())
    assert_close(compiled(*sharded), gradient(unfused, lambda array: array)(*args))


def test_two_axes_that_do_not_divide(by_row):
    mesh = jax.make_mesh((2, 2), ("d", "e"), axis_types=(AxisType.Auto,) * 2)
    p, sharding = problem(2, 16, 3, 4), NamedSharding(mesh, P("d", "e"))
    x = p.x.reshape(4, 4, 2, 3)

    def gradient(name, constrain):
        def loss(w, x):
            return (jaxlstm.lstm(constrain(x[:3, :3]), w, implementation=name)[1] ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))

    split = gradient("simd", lambda x: jax.lax.with_sharding_constraint(x, sharding))
    actual = split(p.weights, jax.device_put(x, sharding))
    assert_close(actual, gradient("xla", lambda x: x)(p.weights, x))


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
