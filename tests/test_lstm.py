"""Values and gradients, on every implementation and instruction set."""

import collections
import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import Backend
from oracle import assert_close, assert_equal, check, problem

import jaxlstm
from jaxlstm import Carry, LSTMWeights

MASKING = ("seq_lengths", "mask", "reset")
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
ONE_CELL = LSTMWeights(np.float32([[0.1, 0.2, 0.3, 0.4]]), np.float32([[0.5, 0.6, 0.7, 0.8]]))
ONE_ROW = np.float32([[1], [2], [3]])


@pytest.mark.parametrize(
    ("options", "y", "c"),
    [
        ({}, [0.090852, 0.279589, 0.522485], 0.772384),
        ({"reverse": True}, [0.413879, 0.425505, 0.299511], 0.710942),
        ({"seq_lengths": 2}, [0.090852, 0.279589, 0], 0.419382),
        ({"seq_lengths": 2, "reverse": True}, [0.240419, 0.198019, 0], 0.397684),
        ({"mask": [1, 0, 1]}, [0.090852, 0, 0.383554], 0.537351),
        ({"reset": [0, 0, 1]}, [0.090852, 0.279589, 0.299511], 0.411472),
        ({"reset": [0, 0, 1], "reverse": True}, [0.240419, 0.198019, 0.299511], 0.397684),
        ({"reset": [1, 0, 0], "reverse": True}, [0.413879, 0.425505, 0.299511], 0.710942),
    ],
)
def test_known_values(backend, options, y, c):
    if set(options) & set(MASKING) and not backend.masks:
        with pytest.raises(ValueError, match=r"onednn.*does not support"):
            backend.lstm(ONE_ROW, ONE_CELL, **options)
        return
    carry, actual = backend.lstm(ONE_ROW, ONE_CELL, **options)
    np.testing.assert_allclose(actual[:, 0], y, atol=1e-6)
    np.testing.assert_allclose(carry.c, [c], atol=1e-6)


def test_known_derivatives(backend):
    def total(x):
        return backend.lstm(x[:, None], ONE_CELL)[1].sum()

    x = ONE_ROW[:, 0]
    np.testing.assert_allclose(jax.grad(total)(x), [0.246477, 0.179561, 0.088771], atol=1e-6)


@pytest.mark.parametrize("label", ["xla", *backends.NATIVE])
def test_known_second_derivatives(label):
    with backends.use(label) as backend:
        second = jax.hessian(lambda x: backend.lstm(x[:, None], ONE_CELL)[1].sum())
        hessian = jax.jit(second)(ONE_ROW[:, 0])
    np.testing.assert_allclose(hessian.sum(1), [0.002291, -0.039781, -0.031008], atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("reverse", "time_major"), [(False, False), (True, True)])
def test_types(backend, dtype, reverse, time_major):
    check(backend, problem(7, 5, 11, 19, dtype, reverse=reverse, time_major=time_major))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (2, 3, 5, 16),
        (3, 13, 65, 33),
        (41, 11, 3, 7),  # several chunks of steps
        (5, 1, 17, 161),  # one row, and threads divide the units
        (9, 27, 21, 70),  # threads divide the rows
        (3, 7, 263, 277),  # several blocks of depth
    ],
    ids=str,
)
def test_sizes(backend, sizes):
    check(backend, problem(*sizes, masking=("mask", "reset") if backend.masks else ()))


@pytest.mark.parametrize("masking", [*zip(MASKING), MASKING], ids="+".join)
@pytest.mark.parametrize("reverse", [False, True])
def test_masking(masking_backend, masking, reverse):
    p = problem(9, 14, 5, 21, masking=masking, reverse=reverse, time_major=len(masking) > 1)
    check(masking_backend, p)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_masking_in_16_bits(masking_backend, dtype):
    check(masking_backend, problem(9, 14, 5, 21, dtype, MASKING, reverse=True))


@pytest.mark.parametrize(("batch", "time_major"), [((), False), ((2, 3), False), ((3, 1, 2), True)])
def test_batch_axes(backend, batch, time_major):
    masking = MASKING if backend.masks else ()
    check(backend, problem(5, batch, 4, 7, masking=masking, time_major=time_major))


@pytest.mark.parametrize(
    "sizes", [(5, 3, 1, 1), (9, 7, 19, 33), (3, 2, 515, 131), (2, 300, 6, 17)], ids=str
)
@pytest.mark.parametrize("general", [False, True])
def test_bfloat16_dot_products(sizes, general):
    """Odd depths leave half of a word empty, and the last two sizes need several blocks."""
    with backends.use("simd-avx512_bf16") as backend:
        check(backend, problem(*sizes, jnp.bfloat16, MASKING, peepholes=general))


def test_the_input_gradient_is_formed_only_if_wanted(backend):
    p = problem(5, 3, 4, 6)

    def gradients(weights, carry):
        return jax.vjp(lambda *a: backend.lstm(p.x, *a), weights, carry)[1](p.cotangents)

    assert_close(backend.run(gradients, *p.args[1:]), p.expected()[1][1:])
    if backend.name == "simd":
        call = re.search(
            r"lstm_backward.* -> (.*)", jax.jit(gradients).lower(*p.args[1:]).as_text()
        )
        assert "3x5x4xf32" not in call[1]


def test_float64():
    with jax.enable_x64():
        p = problem(6, 3, 4, 5, jnp.float64, MASKING)
        check(Backend("xla"), p)
        assert jaxlstm.explain(p.x, p.weights).implementation == "xla"


def test_nan_at_skipped_steps_has_no_effect(masking_backend):
    p = problem(6, 5, 3, 9, masking=("seq_lengths", "mask"))
    clean = p.solve(masking_backend)
    skipped = ~p.options["mask"] | (np.arange(6) >= p.options["seq_lengths"][:, None])
    p.x[skipped] = p.cotangents[1][skipped] = np.nan
    assert_equal(p.solve(masking_backend), clean)


def test_nan_stays_in_its_row_and_ends_at_a_reset(masking_backend):
    p = problem(6, 5, 3, 9, reset=np.tile(np.arange(6) == 4, (5, 1)))
    (_, clean), _ = p.solve(masking_backend)
    p.x[2, 1, 0] = np.nan
    (carry, y), pull_back = jax.vjp(lambda *a: masking_backend.lstm(*a, **p.options), *p.args)
    dx = pull_back(p.cotangents)[0]
    poisoned = np.zeros((5, 6), bool)
    poisoned[2, 1:4] = True
    assert np.isnan(np.asarray(y)[poisoned]).all()
    assert_equal(np.asarray(y)[~poisoned], np.asarray(clean)[~poisoned])
    assert np.isfinite(carry.c).all()
    assert np.isfinite(np.delete(dx, 2, axis=0)).all()


def test_empty_rows_pass_their_carry_and_cotangent_through(masking_backend):
    p = problem(5, 4, 3, 7, seq_lengths=np.array([2**40, 0, 1, -3]))
    check(masking_backend, problem(5, 4, 3, 7, seq_lengths=np.array([9, 0, 1, -3])))
    (carry, _), pull_back = jax.vjp(
        lambda carry: masking_backend.lstm(p.x, p.weights, carry, **p.options), p.carry
    )
    assert_close(carry, p.expected()[0][0])
    for actual, given in zip(
        (carry, *pull_back(p.cotangents)), (p.carry, p.cotangents[0]), strict=True
    ):
        assert_equal([a[1::2] for a in actual], [a[1::2] for a in given])


def test_every_step_skipped(masking_backend):
    check(masking_backend, problem(3, 2, 4, 5, mask=np.zeros((2, 3), bool)))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)], ids=str)
def test_sizes_of_zero(backend, sizes):
    p = problem(*sizes)
    outputs, pull_back = jax.vjp(backend.lstm, *p.args)
    assert_close((outputs, pull_back(p.cotangents)), p.expected())


@pytest.mark.parametrize("scale", [1e-12, 1e4])
def test_tiny_and_saturating_input(masking_backend, scale):
    p = problem(4, 3, 1, 5)
    weights = p.weights._replace(bias=np.zeros(20, np.float32))
    args = p.x * np.float32(scale), weights, jaxlstm.zero_carry(weights, 3)
    assert_close(masking_backend.lstm(*args), oracle.lstm(*args))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_survives_as_a_carry(masking_backend, dtype):
    h = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 16)
    p = problem(1, len(h), 1, 16, dtype, mask=np.zeros((len(h), 1), bool))
    masking_backend.require(p.x, p.weights)
    carry, _ = masking_backend.lstm(p.x, p.weights, Carry(p.carry.c, h), **p.options)
    # XLA may flush what would be subnormal as a float32.
    with np.errstate(invalid="ignore"):
        exact = ~(np.abs(oracle.wide(h)) < np.finfo(np.float32).tiny)
        np.testing.assert_array_equal(oracle.wide(carry.h)[exact], oracle.wide(h)[exact])


def test_gradients_have_their_arguments_types(masking_backend):
    p = problem(4, 3, 5, 6)
    args = p.x.astype(jnp.bfloat16), p.weights, Carry(p.carry.c.astype(jnp.float16), p.carry.h)
    (carry, y), pull_back = jax.vjp(masking_backend.lstm, *args)
    assert (y.dtype, carry.h.dtype, carry.c.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    types = jax.tree.map(lambda a: a.dtype, (pull_back((carry, y)), args))
    assert types[0] == types[1]


def test_steps_equal_a_sequence(backend):
    p = problem(5, 3, 4, 7, masking=("reset",) if backend.masks else (), time_major=True)

    def step(carry, inputs):
        x, reset = inputs
        return jaxlstm.lstm_step(x, p.weights, carry, reset=reset, implementation=backend.name)

    assert_close(jax.lax.scan(step, p.carry, (p.x, p.options.get("reset"))), p.expected()[0])


def test_the_same_inputs_give_the_same_bits(backend):
    p = problem(8, 30, 17, 65)
    assert_equal(p.solve(backend), p.solve(backend))


@pytest.mark.parametrize(
    "make", [tuple, list, Carry._make, collections.namedtuple("S", "a b")._make]
)
def test_carry_keeps_its_container(make):
    p = problem(2, 3, 4, 5)
    carry = make(p.carry)
    assert type(jaxlstm.lstm(p.x, p.weights, carry)[0]) is type(carry)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_carry_is_the_default(dtype):
    p = problem(2, (3, 2), 4, 5)
    x, zero = p.x.astype(dtype), jaxlstm.zero_carry(p.weights, (3, 2), dtype)
    carry, y = jaxlstm.lstm(x, p.weights)
    assert jax.tree.map(jax.typeof, zero) == jax.tree.map(jax.typeof, carry)
    assert_equal(jaxlstm.lstm(x, p.weights, zero), (carry, y))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_lengths_of_any_integer_type(dtype):
    p = problem(300, 2, 1, 1)
    lengths = np.array([3, np.iinfo(dtype).max], dtype)
    _, y = jaxlstm.lstm(p.x, p.weights, seq_lengths=lengths)
    assert np.count_nonzero(y, axis=(1, 2)).tolist() == [3, min(300, int(lengths[1]))]
