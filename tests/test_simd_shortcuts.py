"""Where the CPU kernels leave work out, or take it in another order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, assert_equal, check, problem

import jaxlstm

pytestmark = pytest.mark.every_combination


def from_zeros(p, zero=0.0):
    p.carry = jax.tree.map(lambda a: np.full_like(a, zero), p.carry)
    return p


@pytest.mark.parametrize(
    ("backend", "cell", "dtype", "sizes", "masking"),
    [
        ("simd", "lstm", jnp.float32, (17, 13, 30, 290), ()),  # threads divide the units
        ("simd-avx2", "gru", jnp.float32, (9, 45, 5, 130), ("mask", "reset")),
        ("simd", "projected", jnp.bfloat16, (3, 15, 7, 270), ()),  # an odd row shares a word
    ],
    indirect=["backend"],
)
def test_a_first_step_from_zeros_gives_the_bits_of_its_products(
    backend, cell, dtype, sizes, masking
):
    """The kernels skip the products of an h of 0, but not those of an h of -0."""
    p = from_zeros(problem(*sizes, dtype, masking, cell=cell))
    skipped = p.solve(backend)
    assert_close(skipped, p.expected(), dtype)
    assert_equal(skipped, from_zeros(p, -0.0).solve(backend))


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_one_entry_of_the_first_h_is_not_taken_for_zero(backend):
    p = from_zeros(problem(2, 15, 7, 130))
    p.carry.h[9, -1] = 1
    check(backend, p)


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_a_first_step_from_zeros_shows_an_infinite_weight(backend):
    p = from_zeros(problem(1, 200, 3, 70))
    p.weights.recurrent_kernel[5, 9] = np.inf
    _, y = backend.run(backend.layer, *p.args)
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(70) == 9, y.shape))


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("row", [4, 5])  # which share a word in bfloat16
def test_a_first_step_from_zeros_passes_on_a_nan_cotangent(backend, dtype, row):
    p = from_zeros(problem(3, 16, 5, 128, dtype))
    dy = np.ones((16, 3, 128), dtype)
    dy[row, 0, 9] = np.nan

    def gradient(x, weights, carry):
        _, pull_back = jax.vjp(lambda w: backend.layer(x, w, carry)[1], weights)
        return pull_back(dy)[0].recurrent_kernel

    is_of_the_unit = np.arange(4 * 128) % 128 == 9
    found = backend.run(gradient, *p.args).astype(np.float32)
    np.testing.assert_array_equal(np.isnan(found), np.broadcast_to(is_of_the_unit, found.shape))


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_many_rows_run_in_groups(backend):
    p = problem(22, 401, 2, 3, masking=("seq_lengths", "mask", "reset"))
    check(backend, p)

    def tangents(args, implementation):
        def layer(*args):
            return jaxlstm.lstm(*args, **p.options, implementation=implementation)

        return jax.jvp(layer, args, args)[1]

    assert_close(*(jax.jit(tangents, static_argnums=1)(p.args, on) for on in ("simd", "xla")))


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_backward_steps_by_row_with_gradients_by_column(backend):
    check(backend, problem(3, 65, 5, 430, masking=["reset"], cell="gru"))
