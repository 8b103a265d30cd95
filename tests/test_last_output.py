"""`return_sequences=False`."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_close, assert_equal

import jaxlstm

MASKING = "seq_lengths", "mask", "reset"


def last_live(p):
    """[B, T, 1], which is 1 at each row's last live step in reading order."""
    batch, steps, _ = p.x.shape
    lengths = p.options.get("seq_lengths", np.full(batch, steps))
    live = p.options.get("mask", True) & (np.arange(steps) < lengths[:, None])
    chosen = np.zeros((batch, steps, 1))
    for row, times in enumerate(map(np.flatnonzero, live)):
        chosen[row, times[:1] if p.options.get("reverse") else times[-1:]] = 1
    return chosen


CASES = [
    (label, cell, reverse, every)
    for label in ("xla", "simd", "onednn", "cuda-planned")
    for cell in ("lstm", "gru", "projected")
    for reverse in (False, True)
    for every in (None, 3)
    if backends.has_cell(label, cell)
]


@pytest.mark.parametrize(
    ("backend", "cell", "reverse", "every"),
    backends.sample(
        CASES,
        ("xla", "projected", True, None),
        ("simd", "lstm", False, None),
        ("simd", "gru", True, 3),
        ("onednn", "lstm", True, None),
    ),
    indirect=["backend"],
)
def test_values_and_derivatives(backend, cell, reverse, every):
    masking = MASKING if backend.masks else ()
    p = oracle.problem(7, 24, 3, 5, masking=masking, cell=cell, reverse=reverse)
    chosen, (dcarry, dy) = last_live(p), p.cotangents
    (carry, y), gradients = oracle.layer(*p.args, (dcarry, chosen * dy[:, :1]), **p.options)
    if masking:  # both ways in which the last output is not the final h
        final_h, has_steps = jax.tree.leaves(carry)[-1], chosen.any((1, 2))
        assert not has_steps.all() and (has_steps & ~final_h.any(-1)).any()

    def call(x, *rest):
        options = p.options | {"checkpoint_every": every, "return_sequences": False}
        return backend.layer(x * 1, *rest, **options)

    def function(*args):
        outputs, pull_back = jax.vjp(call, *args)
        return call(*args), outputs, pull_back((dcarry, dy[:, 0])), jax.jvp(call, args, args)[1]

    *actual, tangents = jax.jit(function)(*p.args)
    backend.run(call, *p.args)
    expected = carry, (chosen * y).sum(1)
    assert_close(actual, (expected, expected, gradients))
    pairs = (tangents, (dcarry, dy[:, 0])), (gradients, p.args)
    left, right = (sum(map(np.vdot, *map(jax.tree.leaves, oracle.wide(pair)))) for pair in pairs)
    np.testing.assert_allclose(left, right, 1e-4)


@pytest.mark.parametrize("backend", ["simd"], indirect=True)
def test_a_sequence_longer_than_the_kernels_window(backend):
    p = oracle.problem(1500, 50, 3, 5, jnp.bfloat16, ("seq_lengths", "mask"), reverse=True)
    reset = np.zeros((50, 1500), bool)
    reset[np.arange(50), 820 + np.arange(50)] = True  # around the first window's end

    def both(*args):
        options = p.options | {"reset": reset}
        return [backend.layer(*args, **options, return_sequences=flag) for flag in (True, False)]

    (carry, y), last = backend.run(both, *p.args)
    assert_equal(last, (carry, (last_live(p) * oracle.wide(y)).sum(1)))


@pytest.mark.parametrize("backend", ["xla", "simd"], indirect=True)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_memory_does_not_grow_with_the_steps(backend, bidirectional):
    settings = {"bidirectional": bidirectional, "implementation": backend.name}
    layer = jaxlstm.linen.LSTM(16, **settings)
    variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 1, 8)))

    def temporary_bytes(steps):
        run = jax.jit(lambda variables, x: layer.apply(variables, x, return_sequences=False))
        program = run.lower(variables, jax.ShapeDtypeStruct((32, steps, 8), jnp.float32))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10_000) == temporary_bytes(100)


def test_stacked_layers_give_each_directions_last_output():
    settings = {"num_layers": 2, "bidirectional": True, "merge": "separate", "time_major": True}
    layer = jaxlstm.nnx.GRU(3, 5, **settings, rngs=nnx.Rngs(0))
    x, lengths = oracle.problem(6, 4, 3, 5, time_major=True).x, np.array([6, 2, 1, 4])

    def both(x):
        return [layer(x, seq_lengths=lengths, return_sequences=flag) for flag in (True, False)]

    (forward, backward), last = jax.device_get(jax.jit(both)(x))
    assert_close(last, (forward[lengths - 1, np.arange(4)], backward[0]))


def test_no_steps_and_a_wrong_flag():
    p = oracle.problem(0, 2, 3, 5)
    assert_equal(jaxlstm.lstm(*p.args, return_sequences=False), (p.carry, np.zeros((2, 5))))
    with pytest.raises(TypeError, match="`return_sequences` must be True or False"):
        jaxlstm.lstm(*p.args, return_sequences="no")
