"""Each elementary function of a fused loop over its whole range, and the handler's checks."""

import functools
from unittest import mock

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import ulps
from jax import lax

import jaxlstm
from jaxlstm._loops import arranging, signatures

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU")

VARIANTS = "avx512", "avx2", "baseline"
TINY = np.finfo(np.float32).tiny
# XLA's threads take subnormal floats for 0.
X = ulps.inputs("float32", 20_000)
X = np.concatenate([X[~((X != 0) & (np.abs(X) < TINY))], np.arange(-8, 8, 0.25, np.float32)])
X = np.concatenate([X, 1 - np.logspace(-7.3, 0, 2000, dtype=np.float32)])


def away_from_zero(x):
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


# The function, its exact value, and the largest error in units of the last place.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, 2),
    "exp2": (lax.exp2, np.exp2, 2),
    "expm1": (lax.expm1, np.expm1, 4),
    "log": (lax.log, np.log, 2),
    "log1p": (lax.log1p, np.log1p, 4),
    "tanh": (lax.tanh, np.tanh, 4),
    "logistic": (lax.logistic, scipy.special.expit, 4),
    "erf": (lax.erf, scipy.special.erf, 4),
    "erfc": (lax.erfc, scipy.special.erfc, 8),
    "erf_inv": (lax.erf_inv, scipy.special.erfinv, 8),
    "sin": (lax.sin, np.sin, 2),
    "cos": (lax.cos, np.cos, 2),
    "sqrt": (lax.sqrt, np.sqrt, 0.5),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "pow": (lambda x: x**1.5, lambda x: np.power(x, np.full_like(x, 1.5)), 2),
    "cube": (lambda x: x**3, lambda x: x**3, 2),
    "floor": (lax.floor, np.floor, 0),
    "ceil": (lax.ceil, np.ceil, 0),
    "round to even": (jnp.round, np.round, 0),
    "round away from zero": (lax.round, away_from_zero, 0),
    "sign": (lax.sign, np.sign, 0),
    "abs": (lax.abs, np.abs, 0),
    "max": (lambda x: jnp.maximum(x, 0.5), lambda x: np.maximum(x, 0.5), 0),
    "min": (lambda x: jnp.minimum(0.5, x), lambda x: np.minimum(0.5, x), 0),
}


def natively(function, *xs):
    """A function that gives `function(*xs)` from a native loop."""

    def run(*xs):
        body = lambda _, x: (None, function(*x))  # noqa: E731
        return jaxlstm.scan(body, None, jax.tree.map(lambda x: x[None], xs), implementation="simd")[
            1
        ]

    lowered = jax.jit(run).lower(*xs)
    assert backends.targets(lowered.as_text()) == ["simd_loop"]
    assert "stablehlo.while" not in lowered.as_text()
    program = lowered.compile()
    return lambda: jax.tree.map(lambda y: np.asarray(y)[0], program(*xs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementary_function(name):
    function, exact_function, bound = FUNCTIONS[name]
    program = natively(function, X)
    with np.errstate(all="ignore"):
        exact = exact_function(X.astype(float))
        rounded = exact.astype(np.float32)
        is_special = ~np.isfinite(rounded)
        # The terms of a result are flushed to 0 too, which shows just above the subnormal floats.
        allowed = (bound * np.ldexp(2.0**-24, np.frexp(exact)[1]) * (exact != 0) + 2 * TINY)[
            ~is_special
        ]
    for variant in VARIANTS:
        with backends.instruction_set(variant):
            actual = program()
        np.testing.assert_array_equal(actual[is_special], rounded[is_special])
        is_close = np.abs(actual[~is_special] - exact[~is_special]) <= allowed
        assert is_close.all(), (variant, X[~is_special][~is_close][:5])


@np.errstate(invalid="ignore")  # for the signalling NaN
def assert_as_in_xla(function, *xs):
    program, expected = natively(function, *xs), jax.jit(function)(*xs)
    for variant in VARIANTS:
        with backends.instruction_set(variant):
            for a, e in zip(*map(jax.tree.leaves, (program(), expected)), strict=True):
                assert a.dtype == e.dtype
                np.testing.assert_array_equal(a.astype(float), np.asarray(e).astype(float))


def test_conversions_comparisons_and_maxima_of_floats():
    types = jnp.bfloat16, jnp.float16, jnp.int32, jnp.int8, jnp.uint16, bool
    comparisons = lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
    reductions = jnp.max, jnp.min, jnp.argmax, jnp.argmin

    def function(x, y):
        results = [x.astype(t) for t in types] + [f(x, y) for f in comparisons] + [lax.is_finite(x)]
        return results + [f(x, -1) for f in reductions]

    x = X[: len(X) // 19 * 19].reshape(-1, 19)
    assert_as_in_xla(function, x, np.where(np.arange(19) % 2, x, x[::-1]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_integers(dtype):
    info = np.iinfo(dtype)
    edges = np.array(
        [info.min, info.min + 1, -2, -1, 0, 1, 3, 7, 8, 16, 31, 32, info.max - 1, info.max]
    )
    a, b = np.meshgrid(*[edges.astype(dtype)] * 2)
    pairwise = [
        lax.add,
        lax.sub,
        lax.mul,
        lax.div,
        lax.rem,
        lax.max,
        lax.min,
        lax.lt,
        lax.ge,
        lax.eq,
    ]
    pairwise += [
        lax.shift_left,
        lax.shift_right_logical,
        lax.shift_right_arithmetic,
        lax.bitwise_or,
    ]

    def function(a, b):
        results = [f(a, b) for f in pairwise] + [
            f(a) for f in (lax.neg, lax.sign, lax.bitwise_not, jnp.abs)
        ]
        results += [a.astype(t) for t in (jnp.float32, jnp.int8, jnp.uint16, jnp.int32, bool)]
        return results + [f(a ^ b, -1) for f in (jnp.max, jnp.min, jnp.sum)]

    assert_as_in_xla(function, a, b)


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_jax_s(is_partitionable):
    def function(key):
        first, second = jax.random.split(jax.random.fold_in(key, 7))
        numbers = (
            jax.random.randint(second, (3, 5), -9, 1000),
            jax.random.bits(second, (37,), jnp.uint8),
        )
        return *numbers, jax.random.key_data(first), jax.random.uniform(first, (70,), jnp.bfloat16)

    with jax.threefry_partitionable(is_partitionable):
        assert_as_in_xla(jax.vmap(function), jax.random.split(jax.random.key(3), 4))


@functools.cache
def good_call():
    real, calls = jax.ffi.ffi_call, []

    def record(target, results, **options):
        def call(*args, **attributes):
            calls.append(([np.ones(a.shape, a.dtype) for a in args], results, attributes))
            return real(target, results, **options)(*args, **attributes)

        return call

    def total(w, table, xs):
        def step(h, x):
            h = jax.nn.softmax(h @ w + x) + lax.stop_gradient(table)[jnp.argmax(h, -1)]
            return h, h

        return (jaxlstm.scan(step, xs[0], xs, implementation="simd")[1] ** 2).sum()

    with mock.patch.object(jax.ffi, "ffi_call", record):
        jax.jit(jax.grad(total)).lower(
            *(np.ones(s, np.float32) for s in [(5, 5), (5, 5), (3, 4, 5)])
        )
    return calls


def call(args, results, attributes):
    jax.block_until_ready(jax.ffi.ffi_call("jaxlstm_simd_loop", results)(*args, **attributes))


@pytest.mark.parametrize("which", [0, 1], ids=["forward", "backward"])
def test_the_handler_checks_each_place(which):
    args, results, attributes = good_call()[which]
    call(args, results, attributes)
    words = attributes["instructions"].reshape(-1, 27)
    # The operation, the phase, a size, and the memory and offset of the result and of a source.
    spoiled = [
        (row, field) for row in (0, len(words) // 2, -1) for field in (0, 1, 4, 7, 8, 11, 12)
    ]
    cases = []
    for index, place in enumerate(spoiled[:: 1 if backends.WHOLE_MATRIX else 2]):
        changed = words.copy()
        changed[place] = [10**6, -1, 2**62][index % 3]
        cases.append((args, results, attributes | {"instructions": changed.ravel()}))
    for change in [
        {"instructions": words.ravel()[1:]},
        {"scratch": np.int64([9, 1])},
        {"carries": np.int64(99)},
        {"output_widths": np.append(attributes["output_widths"], 7)},
        {"output_widths": np.ones(99, np.int64)},
    ]:
        cases.append((args, results, attributes | change))
    for bad in [args[0][..., :-1], args[0][0], args[0][:, :, :-1], args[0].astype(np.int16)]:
        cases.append(([bad, *args[1:]], results, attributes))
    for case in [*cases, (args[:-1], results, attributes), (args, results[:-1], attributes)]:
        with pytest.raises(Exception, match="INVALID_ARGUMENT: jaxlstm: "):
            call(*case)


def test_each_rule_that_arranges_has_a_signature():
    """Without one it would pass for elementwise, and rows that it mixes for independent."""
    assert arranging._RULES.keys() - arranging._IDENTITIES <= signatures._RULES.keys()
