"""Values and gradients of every cell, on every implementation and instruction set."""

import collections
import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import ALL, LEAN, ONE_OF_EACH, with_cells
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
@pytest.mark.parametrize("backend", [*ONE_OF_EACH, "onednn"], indirect=True)
def test_known_values(backend, options, y, c):
    if set(options) & set(MASKING) and not backend.masks:
        with pytest.raises(ValueError, match=r"onednn.*does not support"):
            backend.layer(ONE_ROW, ONE_CELL, **options)
        return
    carry, actual = jax.jit(lambda x: backend.layer(x, ONE_CELL, **options))(ONE_ROW)
    np.testing.assert_allclose(actual[:, 0], y, atol=1e-6)
    np.testing.assert_allclose(carry.c, [c], atol=1e-6)


@pytest.mark.parametrize("backend", backends.FULL_PRECISION, indirect=True)
def test_known_derivatives(backend):
    def total(x):
        return backend.layer(x[:, None], ONE_CELL)[1].sum()

    x = ONE_ROW[:, 0]
    np.testing.assert_allclose(jax.grad(total)(x), [0.246477, 0.179561, 0.088771], atol=1e-6)


@pytest.mark.parametrize("label", ["xla", *backends.NATIVE])
def test_known_second_derivatives(label):
    with backends.use(label) as backend:
        second = jax.hessian(lambda x: backend.layer(x[:, None], ONE_CELL)[1].sum())
        hessian = jax.jit(second)(ONE_ROW[:, 0])
    np.testing.assert_allclose(hessian.sum(1), [0.002291, -0.039781, -0.031008], atol=1e-6)


@with_cells([*ALL, *backends.sample([LEAN])])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.every_combination
def test_types(backend, cell, dtype):
    """Plain rows here, and skipped steps in test_masking_in_16_bits."""
    turned = dtype != jnp.bfloat16
    check(backend, problem(7, 5, 11, 19, dtype, reverse=turned, time_major=turned, cell=cell))


def check_sizes(backend, cell, sizes):
    check(backend, problem(*sizes, masking=("mask", "reset") if backend.masks else (), cell=cell))


@with_cells(ALL)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (3, 13, 65, 33),
        (3, 7, 263, 277),  # several blocks of depth
    ],
    ids=str,
)
def test_sizes(backend, cell, sizes):
    check_sizes(backend, cell, sizes)


@with_cells([*ALL[1:5], "cuda-planned"])
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 3, 5, 16),  # whole vectors
        (41, 11, 3, 7),  # several chunks of steps
        (5, 1, 17, 161),  # one row, and threads divide the units
        (9, 27, 21, 70),  # threads divide the rows
    ],
    ids=str,
)
def test_sizes_that_a_cpu_divides_in_other_ways(backend, cell, sizes):
    check_sizes(backend, cell, sizes)


@with_cells(ALL[:4], ["projected"])
@pytest.mark.parametrize(("units", "outputs"), [(5, 37), (530, 67)], ids=["wider", "narrower"])
def test_projections_of_other_widths(backend, cell, units, outputs):
    check(backend, problem(4, 3, 6, units, masking=MASKING, outputs=outputs, cell=cell))


@with_cells([*backends.MASKING, LEAN])
@pytest.mark.parametrize("reverse", backends.sample([False, True], True))  # test_sizes goes forward
@pytest.mark.every_combination
def test_masking(backend, cell, reverse):
    p = problem(9, 14, 5, 21, masking=MASKING, reverse=reverse, time_major=reverse, cell=cell)
    check(backend, p)


@with_cells(["simd"], ["lstm"])
@pytest.mark.parametrize("masking", MASKING)
@pytest.mark.parametrize("reverse", [False, True])
def test_each_kind_of_masking_alone(backend, cell, masking, reverse):
    """They become the same flags before any implementation sees them."""
    check(backend, problem(9, 14, 5, 21, masking=[masking], reverse=reverse, cell=cell))


@with_cells([*ALL[:4], "cuda-planned", LEAN])
@pytest.mark.parametrize("dtype", backends.sample(DTYPES[1:], jnp.bfloat16))
def test_masking_in_16_bits(backend, cell, dtype):
    check(backend, problem(9, 14, 5, 21, dtype, MASKING, reverse=True, cell=cell))


@with_cells([*ONE_OF_EACH, "onednn", LEAN], ["lstm", "gru"])
@pytest.mark.parametrize(("batch", "time_major"), [((), False), ((3, 1, 2), True)])
def test_batch_axes(backend, cell, batch, time_major):
    masking = MASKING if backend.masks else ()
    check(backend, problem(5, batch, 4, 7, masking=masking, time_major=time_major, cell=cell))


@pytest.mark.parametrize(
    "sizes", [(5, 3, 1, 1), (9, 7, 19, 33), (3, 2, 515, 131), (2, 300, 6, 17)], ids=str
)
@with_cells(["simd-avx512_bf16"])
def test_bfloat16_dot_products(backend, cell, sizes):
    """Odd depths leave half of a word empty, and the last two sizes need several blocks."""
    check(backend, problem(*sizes, jnp.bfloat16, MASKING, peepholes=sizes[0] == 9, cell=cell))


@with_cells([*ONE_OF_EACH, "onednn"])
def test_the_input_gradient_is_formed_only_if_wanted(backend, cell):
    p = problem(5, 3, 4, 8, cell=cell)

    def gradients(weights, carry):
        return jax.vjp(lambda *a: backend.layer(p.x, *a), weights, carry)[1](p.cotangents)

    assert_close(backend.run(gradients, *p.args[1:]), p.expected()[1][1:])
    if backend.name == "simd":
        call = re.search(
            r"simd_[a-z]+_backward.* -> (.*)", jax.jit(gradients).lower(*p.args[1:]).as_text()
        )
        assert "3x5x4xf32" not in call[1]


@with_cells(["simd"])
def test_each_gradient_alone(backend, cell):
    p = problem(5, 3, 4, 7, masking=MASKING, peepholes=True, cell=cell)

    def gradient(field):
        def call(value):
            return backend.layer(p.x, p.weights._replace(**{field: value}), p.carry, **p.options)

        return jax.vjp(call, getattr(p.weights, field))[1](p.cotangents)

    fields = [name for name, value in p.weights._asdict().items() if value is not None]
    assert_close(backend.run(lambda: [*map(gradient, fields)]), p.expected()[1][1])


@with_cells(["xla"])
def test_float64(backend, cell):
    with jax.enable_x64():
        p = problem(6, 3, 4, 5, jnp.float64, MASKING, cell=cell)
        check(backend, p)
        assert jaxlstm.explain(p.x, p.weights).implementation == "xla"


@with_cells([*ONE_OF_EACH, LEAN])
def test_nan_at_skipped_steps_has_no_effect(backend, cell):
    p = problem(6, 5, 3, 9, masking=("seq_lengths", "mask"), cell=cell)
    clean = p.solve(backend)
    skipped = ~p.options["mask"] | (np.arange(6) >= p.options["seq_lengths"][:, None])
    p.x[skipped] = p.cotangents[1][skipped] = np.nan
    assert_equal(p.solve(backend), clean)


@with_cells([*ONE_OF_EACH, LEAN])
def test_nan_stays_in_its_row_and_ends_at_a_reset(backend, cell):
    p = problem(6, 5, 3, 9, reset=np.tile(np.arange(6) == 4, (5, 1)), cell=cell)
    (_, clean), _ = p.solve(backend)
    p.x[2, 1, 0] = np.nan
    (carry, y), (dx, _, _) = p.solve(backend, compares_passes=False)
    poisoned = np.zeros((5, 6), bool)
    poisoned[2, 1:4] = True
    assert np.isnan(np.asarray(y)[poisoned]).all()
    assert_equal(np.asarray(y)[~poisoned], np.asarray(clean)[~poisoned])
    assert np.isfinite(jax.tree.leaves(carry)[0]).all()
    assert np.isfinite(np.delete(dx, 2, axis=0)).all()


@with_cells(ONE_OF_EACH)
def test_empty_rows_pass_their_carry_and_cotangent_through(backend, cell):
    p = problem(5, 4, 3, 7, seq_lengths=np.array([9, 0, 1, -3]), cell=cell)
    actual = p.solve(backend)
    assert_close(actual, p.expected())
    (carry, _), (_, _, dcarry) = actual
    for actual, given in (carry, p.carry), (dcarry, p.cotangents[0]):
        assert_equal(*jax.tree.map(lambda a: a[1::2], (actual, given)))


@with_cells(ONE_OF_EACH)
def test_every_step_skipped(backend, cell):
    check(backend, problem(3, 2, 4, 5, mask=np.zeros((2, 3), bool), cell=cell))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)], ids=str)
@with_cells(["simd"], ["lstm", "gru"])
def test_sizes_of_zero(backend, cell, sizes):
    p = problem(*sizes, cell=cell)
    outputs, pull_back = jax.vjp(backend.layer, *p.args)
    assert_close((outputs, pull_back(p.cotangents)), p.expected())


@pytest.mark.parametrize("scale", [1e-12, 1e4])
@with_cells([*ALL[:4], "cuda-planned"], ["lstm", "gru"])
def test_tiny_and_saturating_input(backend, cell, scale):
    p = problem(4, 3, 1, 5, cell=cell)
    weights = jax.tree.map(lambda a: a * (a.ndim - 1), p.weights)  # with biases of zero
    args = p.x * np.float32(scale), weights, jaxlstm.zero_carry(weights, 3)
    assert_close(backend.layer(*args), oracle.layer(*args))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_survives_as_a_carry(masking_backend, dtype):
    h = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 16)
    p = problem(1, len(h), 1, 16, dtype, mask=np.zeros((len(h), 1), bool))
    masking_backend.require(p.x, p.weights)
    carry, _ = masking_backend.layer(p.x, p.weights, Carry(p.carry.c, h), **p.options)
    # XLA may flush what would be subnormal as a float32.
    with np.errstate(invalid="ignore"):
        exact = ~(np.abs(oracle.wide(h)) < np.finfo(np.float32).tiny)
        np.testing.assert_array_equal(oracle.wide(carry.h)[exact], oracle.wide(h)[exact])


@pytest.mark.parametrize("masking_backend", ONE_OF_EACH, indirect=True)
def test_gradients_have_their_arguments_types(masking_backend):
    p = problem(4, 3, 5, 6)
    args = p.x.astype(jnp.bfloat16), p.weights, Carry(p.carry.c.astype(jnp.float16), p.carry.h)
    (carry, y), pull_back = jax.vjp(masking_backend.layer, *args)
    assert (y.dtype, carry.h.dtype, carry.c.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    types = jax.tree.map(lambda a: a.dtype, (pull_back((carry, y)), args))
    assert types[0] == types[1]


@with_cells([*ONE_OF_EACH, "onednn"])
def test_steps_equal_a_sequence(backend, cell):
    p = problem(5, 3, 4, 7, masking=("reset",) if backend.masks else (), time_major=True, cell=cell)

    def step(carry, inputs):
        x, reset = inputs
        function = jaxlstm.gru_step if cell == "gru" else jaxlstm.lstm_step
        return function(x, p.weights, carry, reset=reset, implementation=backend.name)

    assert_close(jax.lax.scan(step, p.carry, (p.x, p.options.get("reset"))), p.expected()[0])


@with_cells(["simd", "onednn", "cuda-planned"])
def test_the_same_inputs_give_the_same_bits(backend, cell):
    p = problem(8, 30, 17, 65, cell=cell)
    assert_equal(p.solve(backend), p.solve(backend))


@pytest.mark.parametrize(
    "make", [tuple, list, Carry._make, collections.namedtuple("S", "c h")._make]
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
