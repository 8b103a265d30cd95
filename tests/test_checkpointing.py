"""`checkpoint_every`, and the memory that training needs with and without it."""

import jax
import jax.numpy as jnp
import pytest
from backends import ON_GPU, Backend, natives, targets
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close, check, problem
from test_transforms import on_mesh

import jaxlstm

MASKING = ("seq_lengths", "mask", "reset")


def training(backend, p):
    def function(args):
        outputs, pull_back = jax.vjp(lambda *a: backend.layer(*a, **p.options), *args)
        return outputs, pull_back(p.cotangents)

    return jax.jit(function)


@pytest.mark.parametrize(
    ("every", "reverse", "time_major", "dtype"),
    [
        (4, False, False, jnp.float32),
        (5, True, False, jnp.float32),
        (5, jnp.array(True), True, jnp.float32),
        (99, False, True, jnp.float32),
        (1, False, False, jnp.bfloat16),
    ],
    ids=str,
)
def test_native(native, every, reverse, time_major, dtype):
    options = {"checkpoint_every": every, "reverse": reverse, "time_major": time_major}
    p = problem(12, (2, 3), 4, 7, dtype, MASKING if native.masks else (), **options)
    native.require(p.x, p.weights)
    function = training(native, p)
    assert {t.split("_")[0] for t in targets(function.lower(p.args).as_text())} == {native.name}
    assert_close(function(p.args), p.expected(), dtype)


def test_xla_with_the_whole_cell_and_jvp():
    p = problem(7, 3, 4, 5, masking=MASKING, peepholes=True, outputs=2, checkpoint_every=3)
    check(Backend("xla"), p)

    def tangent(**options):
        return jax.jvp(lambda *a: Backend("xla").layer(*a, **p.options | options), p.args, p.args)

    assert_close(tangent(), tangent(checkpoint_every=None))


@natives("simd")
def test_second_derivatives(native):
    p = problem(5, 2, 2, 3)

    def loss(x, backend, every):
        return (backend.layer(x, p.weights, checkpoint_every=every)[1] ** 2).sum()

    for twice in (jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        function = jax.jit(twice(loss), static_argnums=(1, 2))
        assert_close(function(p.x, native, 2), function(p.x, Backend("xla"), None))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_sharded(kind, manual):
    p = problem(7, 4, 2, 3)

    def loss(w, x, every=3):
        return (jaxlstm.lstm(x, w, checkpoint_every=every)[1] ** 2).sum()

    def total(w, x):
        return jax.lax.psum(loss(w, x), "d")

    specs = P(), P("d")
    function = jax.shard_map(total, in_specs=specs, out_specs=P()) if manual else loss
    actual, text = on_mesh(kind, jax.grad(function, (0, 1)), (p.weights, p.x), specs)
    assert_close(actual, jax.grad(loss, (0, 1))(p.weights, p.x, None))
    assert "all-gather" not in text


@pytest.mark.skipif(ON_GPU, reason="for the CPU")
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("wanted", [0, (0, 1)], ids=["weights", "weights and x"])
@pytest.mark.parametrize(("every", "most"), [(None, 8), (64, 3)])
@pytest.mark.parametrize("steps", [2048, 2050])
def test_temporaries(time_major, wanted, every, most, steps):
    p = problem(steps, 8, 64, 64, time_major=time_major, checkpoint_every=every)

    def loss(w, x):
        return (jaxlstm.lstm(x, w, **p.options)[1] ** 2).sum()

    compiled = jax.jit(jax.value_and_grad(loss, wanted)).lower(p.weights, p.x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= most * p.x.nbytes
