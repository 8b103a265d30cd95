"""Softmax and its layers, on every implementation and instruction set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ON_GPU, Backend
from flax import nnx
from oracle import assert_close, assert_equal, log_softmax, wide

import jaxlstm
from jaxlstm._runtime import extension

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


def normal(shape, dtype=np.float32, seed=0):
    return (2 * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def check(backend, name, x, axis=-1, where=None, temperature=1.0, dtype=None):
    out = dtype or x.dtype
    if backend.name == "onednn":
        has_bfloat16 = extension.load("onednn").module.has_bfloat16()
        types = [jnp.float32, jnp.bfloat16][: 1 + has_bfloat16]
        if where is not None or x.dtype not in types or out not in types:
            with pytest.raises(ValueError, match="'onednn'` cannot run"):
                getattr(jaxlstm, name)(x, axis, where, dtype=dtype, implementation="onednn")
            return
    dy = normal(x.shape, out, seed=1)

    def function(x, dy):
        options = {"temperature": temperature, "dtype": dtype, "implementation": backend.name}
        y, pull_back = jax.vjp(lambda x: getattr(jaxlstm, name)(x, axis, where, **options), x)
        return y, *pull_back(dy)

    y, dx = backend.run(function, x, dy, loops=False)
    assert (y.dtype, dx.dtype) == (out, x.dtype)
    keep = np.broadcast_to(True if where is None else where, x.shape)
    scale = (-1 if name == "softmin" else 1) / temperature
    log_p, dy = log_softmax(wide(x) * scale, axis, keep), np.where(keep, wide(dy), 0)
    p = np.exp(log_p)
    if name == "log_softmax":
        expected = log_p, scale * (dy - p * dy.sum(axis, keepdims=True))
    else:
        expected = p, scale * p * (dy - (p * dy).sum(axis, keepdims=True))
    assert_close(y, expected[0], out)
    assert_close(dx, expected[1], max(x.dtype, out, key=lambda t: float(jnp.finfo(t).eps)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((19, 37), -1), ((3, 4099), 1), ((3, 7, 21), 1)],
    ids=["short", "long", "inner"],
)
@pytest.mark.every_combination
def test_values_and_gradients(row_backend, name, dtype, shape, axis):
    check(row_backend, name, normal(shape, dtype), axis)


@pytest.mark.parametrize(
    ("name", "shape", "axis", "mask", "options"),
    [
        ("softmin", (5, 33), 1, None, {"temperature": 0.7}),
        ("softmax", (1,), 0, None, {}),
        ("softmax", (9, 3), 0, None, {"dtype": jnp.bfloat16}),
        ("softmax", (2, 70001), 1, None, {}),
        ("log_softmax", (6, 35), 1, (6, 35), {"temperature": 3}),
        ("softmax", (2, 2500), 1, (2500,), {}),
        ("softmin", (4, 3, 19), 0, (4, 1, 19), {}),
    ],
    ids=str,
)
def test_options(row_backend, name, shape, axis, mask, options):
    where = mask and np.random.default_rng(2).random(mask) < 0.6
    check(row_backend, name, normal(shape), axis, where, **options)


@pytest.mark.parametrize("width", [2, 6, 7, 12, 13, 16, 24, 25])
def test_widths_around_those_of_the_narrow_kernels(exact_backend, width):
    """Rows of up to a vector and a half are transposed, 4 vectors of rows at a time."""
    name = "softmax" if width % 2 else "log_softmax"
    x = normal((83, width), jnp.bfloat16 if width in (7, 16) else np.float32)
    where = np.random.default_rng(2).random(x.shape) < 0.6 if width % 3 else None
    check(exact_backend, name, x, where=where, temperature=0.7)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((83, 13), 1), ((70, 32), 1), ((19, 129), 1), ((3, 4096), 1), ((2, 131, 32), 1)],
    ids=str,
)
@pytest.mark.every_combination
def test_dominant_and_tied_entries_among_other_rows(exact_backend, shape, axis):
    """Each entry keeps its digits, however tiny, in every layout of the forward pass."""
    x = np.moveaxis(normal(shape), axis, -1)
    x[::2, ..., 5], x[::3, ..., 5:7] = 30, 30
    x = np.moveaxis(x, -1, axis)

    def both(x):
        options = {"implementation": exact_backend.name}
        return jaxlstm.softmax(x, axis, **options), jaxlstm.log_softmax(x, axis, **options)

    shifted = wide(x) - x.max(axis, keepdims=True)
    others = np.delete(np.sort(np.exp(shifted), axis), -1, axis).sum(axis, keepdims=True)
    log_p = shifted - np.log1p(others)
    np.testing.assert_allclose(
        exact_backend.run(both, x, loops=False), (np.exp(log_p), log_p), 4e-6
    )


@pytest.mark.parametrize(("name", "shape"), [("softmax", (300, 531)), ("log_softmax", (131, 70))])
def test_long_columns(exact_backend, name, shape):
    check(exact_backend, name, normal(shape), 0, np.random.default_rng(2).random(shape) < 0.6)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "is_masked"),
    [("softmax", (701, 67, 3), None, True), ("log_softmax", (3, 1500, 7), jnp.bfloat16, False)],
    ids=["many blocks", "long blocks"],
)
def test_few_columns(exact_backend, name, shape, dtype, is_masked):
    where = np.random.default_rng(2).random(shape) < 0.6 if is_masked else None
    check(exact_backend, name, normal(shape), 1, where, dtype=dtype)


@pytest.mark.parametrize("row_backend", ["simd"], indirect=True)
def test_few_columns_of_one_huge_block(row_backend):
    check(row_backend, "softmax", normal((100_000, 3)), 0)


@pytest.mark.parametrize("row_backend", ["xla", "simd"], indirect=True)
def test_the_slope_of_an_entry_of_minus_infinity_with_a_temperature(row_backend):
    def entry(x):
        return jaxlstm.log_softmax(x, temperature=2, implementation=row_backend.name)[1]

    gradient = row_backend.run(jax.grad(entry), np.float32([0, -np.inf, 0]), loops=False)
    assert_close(gradient, np.float32([-0.25, 0.5, -0.25]))


def test_few_columns_with_a_temperature_for_each_example(exact_backend):
    x, temperatures = normal((5, 6, 11, 2)), np.float32([0.5, 1, 2, 3, 4])

    def one(x, temperature):
        options = {"temperature": temperature, "implementation": exact_backend.name}
        return jaxlstm.log_softmax(x * 0.5, 1, **options)

    scaled = wide(x) * 0.5 / temperatures[:, None, None, None]
    expected = log_softmax(scaled, 2, np.ones(x.shape, bool))
    assert_close(exact_backend.run(jax.vmap(one), x, temperatures, loops=False), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("shape", "axis"), [((19, 5), 1), ((19, 99), 1), ((7, 40), 0)], ids=["narrow", "wide", "inner"]
)
@pytest.mark.every_combination
def test_gradient_at_a_probability_close_to_1(row_backend, dtype, shape, axis):
    """Every row has one such entry, so all of the gradient is small beside the cotangent."""
    if row_backend.name == "cuda":
        pytest.skip("the CUDA kernels have the rounding of jax.nn here: see docs/softmax.md")
    x = normal(shape)
    np.put_along_axis(x, x.argmax(axis, keepdims=True), 20, axis)
    check(row_backend, "softmax", x.astype(dtype), axis)


@pytest.mark.parametrize("shape", [(19, 5), (100, 8)], ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("implementation", ["xla"] if ON_GPU else ["xla", "auto"])
@pytest.mark.every_combination
def test_derivatives_close_to_1_of_a_vector_made_in_the_same_program(implementation, name, shape):
    """XLA computes the vector again in each fusion that reads it, and may round it differently."""
    x, a, b = (normal(shape, seed=seed) for seed in range(3))
    is_largest = x == x.max(1, keepdims=True)
    x[is_largest] = 20
    # The gradient of log_softmax is small only if the cotangent is at that entry alone.
    kept = is_largest if name == "log_softmax" else np.ones(shape, bool)

    def function(x):
        return getattr(jaxlstm, name)(x, implementation=implementation)

    dx = jax.jit(lambda x, a, b: jax.vjp(function, x)[1](a * b)[0])(x, a * kept, b)
    dy = jax.jit(lambda x, a, b: jax.jvp(function, [x], [a * b])[1])(x, a, b)
    p, vector = np.exp(log_softmax(wide(x))), wide(a) * wide(b)
    centred = vector - (p * vector).sum(1, keepdims=True)
    if name == "softmax":
        assert_close(dx, p * centred)
        assert_close(dy, p * centred)
    else:
        assert_close(dx, (kept - p) * vector[kept][:, None])
        assert_close(dy[kept], centred[kept])


def test_forward_derivative_at_a_probability_close_to_1():
    _, slopes = jax.jvp(jaxlstm.softmax, [np.float32([0, -30])], [np.float32([3, 1])])
    np.testing.assert_allclose(slopes, [2 * np.exp(-30), -2 * np.exp(-30)], 1e-5)


@pytest.mark.parametrize(("width", "axis"), [(5, 1), (99, 1), (7, 0)])
def test_a_dominant_entry_does_not_change_the_bits_of_other_rows(exact_backend, width, axis):
    def gradient(x, dy):
        _, pull_back = jax.vjp(
            lambda x: jaxlstm.softmax(x, axis, implementation=exact_backend.name), x
        )
        return jnp.moveaxis(*pull_back(dy), axis, 1)

    x, dy = (np.moveaxis(normal((40, width), seed=seed) / 8, 1, axis) for seed in (0, 1))
    before = exact_backend.run(gradient, x, dy, loops=False)
    x = x.copy()
    x[0, 0] = 20
    assert_equal(exact_backend.run(gradient, x, dy, loops=False)[1:], before[1:])


def test_special_rows_in_an_array_that_xla_hands_to_its_library():
    x = np.tile(np.float32([[np.nan, 0, 1], [np.inf, 0, 1], [0, -np.inf, 1]]), (4096, 1))
    for name in "softmax", "log_softmax":
        y = getattr(jaxlstm, name)(x, implementation="xla")
        np.testing.assert_allclose(y[-3:], getattr(jax.nn, name)(x[:3]), rtol=1e-6)


def test_16_bit_input_with_a_wide_result(row_backend):
    check(row_backend, "log_softmax", normal((3, 41), jnp.float16), dtype=jnp.float32)


def test_known_values(exact_backend):
    on = {"implementation": exact_backend.name}
    zeros = np.zeros(70_000, np.float16)
    np.testing.assert_allclose(jaxlstm.softmax(zeros, **on), 1.43e-5, rtol=3e-3)
    np.testing.assert_allclose(jaxlstm.log_softmax(zeros, **on), -11.156, rtol=1e-3)
    for width in 2, 99:
        x, tiny = np.float32([0, -30, *[-np.inf] * (width - 2)]), 9.357623e-14
        y, pull_back = jax.vjp(lambda x: jaxlstm.log_softmax(x, **on), x)
        np.testing.assert_allclose(y[:2], [-tiny, -30], rtol=1e-5)
        np.testing.assert_allclose(pull_back(np.float32(x == 0))[0][:2], [tiny, -tiny], 1e-5)
    y, pull_back = jax.vjp(
        lambda x: jaxlstm.softmax(x, where=[1, 0, 1], **on), np.float32([1, np.nan, 3])
    )
    np.testing.assert_allclose(y, [0.1192, 0, 0.8808], atol=1e-4)
    np.testing.assert_allclose(*pull_back(np.float32([1, np.nan, 3])), [-0.20999, 0, 0.20999], 1e-4)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("width", "axis"), [(3, 1), (99, 1), (3, 0)])
def test_special_rows_follow_jax(row_backend, name, width, axis):
    inf, nan = np.inf, np.nan
    rows = np.float32([[0, -inf, 1], [-inf] * 3, [inf, 0, 1], [nan, 0, 1], [3e38, -3e38, 3e38]] * 2)
    x = np.pad(rows, [(0, 0), (0, width - 3)], constant_values=-inf)
    x, dy = (np.moveaxis(a, 1, axis) for a in (x, normal(x.shape)))

    def results(function, **options):
        y, pull_back = jax.vjp(lambda x: function(x, axis, **options), x)
        return y, *pull_back(dy)

    y, dx = results(getattr(jaxlstm, name), implementation=row_backend.name)
    expected_y, expected_dx = results(getattr(jax.nn, name))
    # oneDNN's logarithm is good to five digits.
    np.testing.assert_allclose(y, expected_y, rtol=1e-5 if row_backend.name == "onednn" else 1e-6)
    np.testing.assert_array_equal(np.isnan(dx), np.isnan(expected_dx))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_lengths_empty_rows_and_a_learned_temperature(exact_backend, name):
    x, lengths = normal((5, 4)), np.array([9, 0, 2, -1])
    keep = np.arange(5)[:, None] < lengths
    x[~keep] = np.nan
    dy = np.where(keep, normal(x.shape, seed=1), np.float32(np.nan))

    def function(x, temperature):
        options = {"temperature": temperature, "implementation": exact_backend.name}
        return getattr(jaxlstm, name)(x, 0, lengths=lengths, **options)

    def expected(temperature):
        log_p = log_softmax(wide(x) / temperature, 0, keep)
        return log_p if name == "log_softmax" else np.exp(log_p)

    y, pull_back = jax.vjp(function, x, 0.8)
    dx, dtemperature = pull_back(dy)
    assert_close(y, expected(0.8))
    assert np.isfinite(dx).all()
    assert not np.asarray(dx)[~keep].any()
    slope = (expected(0.8 + 1e-6)[keep] - expected(0.8 - 1e-6)[keep]) @ dy[keep] / 2e-6
    assert float(dtemperature) == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dtype"),
    [
        ("softmax", (150, 10), -1, jnp.float32),
        ("softmin", (37, 3, 5), -1, jnp.bfloat16),
        ("log_softmax", (19, 3, 70), -1, jnp.float32),
        ("softmax", (5, 7, 20), 0, jnp.float16),
    ],
    ids=str,
)
def test_a_temperature_for_each_example(exact_backend, name, shape, axis, dtype):
    # The offset would cancel digits from a gradient of the temperature that did not take it off.
    x = normal(shape, dtype) + dtype(1000 if dtype == jnp.float32 else 0)
    dy, temperatures = normal(shape, dtype, seed=1), 0.5 + abs(normal(shape[0], seed=2))

    def one(x, temperature):
        options = {"temperature": temperature, "implementation": exact_backend.name}
        return getattr(jaxlstm, name)(-x, axis, **options)

    def function(x, temperatures, dy):
        y, pull_back = jax.vjp(jax.vmap(one), x, temperatures)
        return y, *pull_back(dy)

    y, dx, dtemperatures = exact_backend.run(function, x, temperatures, dy, loops=False)
    along, sign = axis % (len(shape) - 1) + 1, 1 if name == "softmin" else -1
    scales = np.expand_dims(sign / wide(temperatures), tuple(range(1, len(shape))))
    log_p, dy = log_softmax(wide(x) * scales, along), wide(dy)
    p = np.exp(log_p)
    dlog_p = dy if name == "log_softmax" else p * dy
    slopes = scales * (dlog_p - p * dlog_p.sum(along, keepdims=True))
    assert_close((y, dx), (log_p if name == "log_softmax" else p, slopes), dtype)
    expected = -(slopes * wide(x)).reshape(shape[0], -1).sum(1) / wide(temperatures)
    assert_close(dtemperatures, expected)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(row_backend, shape):
    total = jax.grad(lambda x: jaxlstm.softmax(x, implementation=row_backend.name).sum())
    assert total(np.zeros(shape, np.float32)).shape == shape


def test_float64():
    with jax.enable_x64():
        check(Backend("xla"), "log_softmax", normal((3, 9), np.float64), temperature=0.3)
        assert jaxlstm.softmax(normal(3, np.float64)).dtype == jnp.float64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.ones((2, 3), int)}, "`x` must be float"),
        ({"axis": 2}, r"`axis`.*\(2, 3\).*is 2"),
        ({"axis": (0, 1)}, "`axis` must be one integer"),
        ({"where": np.ones(2, bool)}, r"`where` must broadcast.*\(2, 3\).*\(2,\)"),
        ({"where": np.ones((1, 2, 3), bool)}, "`where` must broadcast"),
        ({"lengths": np.ones(3, int)}, r"`lengths` must have shape \(2,\)"),
        ({"temperature": 0}, "`temperature` must be positive"),
        ({"temperature": np.float32(-1)}, "`temperature` must be positive"),
        ({"temperature": np.nan}, "`temperature` must be positive"),
        ({"temperature": "hot"}, "`temperature` must be one real number"),
        ({"dtype": jnp.int32}, "`dtype` must be float"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxlstm.softmax(**{"x": normal((2, 3))} | options)


@pytest.mark.parametrize(("layer", "name"), [("Softmax", "softmax"), ("LogSoftmax", "log_softmax")])
def test_layers(layer, name):
    x, lengths, options = (
        normal((4, 3)),
        np.array([4, 2, 1]),
        {"temperature": 2, "dtype": jnp.float16},
    )
    expected = getattr(jaxlstm, name)(x, 0, lengths=lengths, **options)
    in_nnx = getattr(jaxlstm.nnx, layer)(0, **options)
    assert_equal(nnx.jit(lambda layer: layer(x, lengths=lengths))(in_nnx), expected)
    assert_equal(
        getattr(jaxlstm.linen, layer)(0, **options).apply({}, x, lengths=lengths), expected
    )
