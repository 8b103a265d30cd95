"""`scan` and `fuse` on the cells that researchers write, against `lax.scan` in float64."""

import functools
import inspect

import backends
import cells
import h100
import jax
import jax.numpy as jnp
import loop_routes
import numpy as np
import pytest
from flax import linen as nn
from oracle import assert_close, assert_equal

import jaxlstm

pytestmark = [
    pytest.mark.skipif(backends.ON_GPU, reason="for the CPU"),
    pytest.mark.usefixtures("lenient"),
]

NATIVE = functools.partial(jaxlstm.scan, implementation="simd")
STEPS, ROWS, UNITS = 6, 5, 32


def gradient(cell, scan, inputs, is_mapped=False):
    """Of the weights, the carry and x, with the results."""

    def run(weights, carry, x):
        given = inputs | {"x": x}
        if not is_mapped:
            return cells.run(cell, scan, weights, carry, given)
        axes = {name: None if name == "key" else int(name in ("x", "reset")) for name in given}
        return jax.vmap(functools.partial(cells.run, cell, scan, weights), (0, axes))(carry, given)

    def loss(*args):
        results = run(*args)
        return sum(
            jnp.sin(a.astype(jnp.result_type(a, 1.0, np.float32))).sum()
            for a in jax.tree.leaves(results)
        ), results

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def in_float64(function, *args):
    with jax.enable_x64():
        args = jax.tree.map(lambda a: a.astype(np.float64), args)
        lowered = jax.jit(function).lower(*args)
        return jax.device_get(lowered.compile({"xla_backend_optimization_level": 0})(*args))


def run_natively(function, *args):
    """Both passes are native calls, and no loop is left to XLA."""
    lowered = jax.jit(function).lower(*args)
    text = lowered.as_text()
    assert backends.targets(text) == ["simd_loop"] * 2
    assert "stablehlo.while" not in text
    return lowered.compile()


@pytest.mark.parametrize("is_mapped", [False, True], ids=["a batch", "one sequence under vmap"])
@pytest.mark.parametrize("name", cells.CELLS)
def test_values_and_gradients(name, is_mapped):
    cell = cells.CELLS[name]
    assert len(inspect.getsourcelines(cell.step)[0]) <= 25
    weights, carry, inputs = cells.draw(cell, STEPS, (ROWS,), UNITS)
    args, plain = (weights, carry, inputs["x"]), gradient(cell, jax.lax.scan, inputs, is_mapped)
    expected = in_float64(plain, *args)
    program = run_natively(gradient(cell, NATIVE, inputs, is_mapped), *args)
    for variant in ["avx512", "avx2", "baseline"]:
        with backends.instruction_set(variant):
            assert_close(jax.device_get(program(*args)), expected, jnp.float32)
    with loop_routes.use("simd"):  # with JAX's own residuals
        assert_close(run_natively(jaxlstm.fuse(plain), *args)(*args), expected, jnp.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["layer_norm_lstm", "slstm", "attention", "zoneout_lstm"])
def test_16_bit_floats(name, dtype):
    cell = cells.CELLS[name]
    drawn = cells.draw(cell, STEPS, (ROWS,), UNITS)
    weights, carry, inputs = jax.tree.map(
        lambda a: a.astype(dtype) if a.dtype == np.float32 else a, drawn
    )
    args = weights, carry, inputs["x"]
    actual = run_natively(gradient(cell, NATIVE, inputs), *args)(*args)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}
    assert_close(actual, in_float64(gradient(cell, jax.lax.scan, inputs), *args), dtype)


@pytest.mark.parametrize(
    ("steps", "batch", "units"),
    [(40, (24,), 64), (3, (150,), 32), (40, (2,), 384)],
    ids=["threads take rows", "several blocks of rows", "threads take columns"],
)
def test_large_calls_give_equal_bits_on_every_run(steps, batch, units):
    cell = cells.CELLS["layer_norm_lstm"]
    weights, carry, inputs = cells.draw(cell, steps, batch, units)
    args = weights, carry, inputs["x"]
    program = run_natively(gradient(cell, NATIVE, inputs), *args)
    first = jax.device_get(program(*args))
    assert_close(first, in_float64(gradient(cell, jax.lax.scan, inputs), *args), jnp.float32)
    for _ in range(5):
        assert_equal(program(*args), first)


@pytest.mark.parametrize("name", cells.CELLS)
def test_auto_is_native_and_saves_no_more_than_jax(name):
    cell = cells.CELLS[name]
    weights, carry, inputs = cells.draw(cell, 64, (16,), 64)
    args = weights, carry, inputs["x"]
    ours = run_natively(gradient(cell, jaxlstm.scan, inputs), *args)
    theirs = jax.jit(gradient(cell, jax.lax.scan, inputs)).lower(*args)
    theirs = theirs.compile({"xla_backend_optimization_level": 0})
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("shape", [(500, 1, 16), (500, 4, 1, 16)])
def test_outputs_with_an_axis_of_size_one_are_not_copied(shape):
    def run(scan, w, xs):
        return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]

    rng = np.random.default_rng(0)
    w, xs = (rng.normal(0, 0.2, size).astype(np.float32) for size in [(16, 16), shape])
    program = jax.jit(functools.partial(run, NATIVE)).lower(w, xs).compile()
    assert backends.targets(program.as_text()) == ["simd_loop"]
    assert program.memory_analysis().temp_size_in_bytes < xs.nbytes / 10
    expected = in_float64(functools.partial(run, jax.lax.scan), w, xs)
    assert_close(program(w, xs), expected, jnp.float32)


@pytest.mark.parametrize("name", ["slstm", "dreamer", "attention"])
def test_the_split_for_accelerators(name):
    cell = cells.CELLS[name]
    weights, carry, inputs = cells.draw(cell, STEPS, (ROWS,), UNITS)
    args = weights, carry, inputs["x"]
    with loop_routes.use(loop_routes.SPLIT):
        lowered = jax.jit(gradient(cell, jaxlstm.scan, inputs)).lower(*args)
    assert "lean_loop" in lowered.as_text(debug_info=True)
    assert not backends.targets(lowered.as_text())
    expected = in_float64(gradient(cell, jax.lax.scan, inputs), *args)
    assert_close(lowered.compile()(*args), expected, jnp.float32)


class ScannedRNN(nn.Module):
    """As code bases for reinforcement learning have it."""

    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, h, inputs):
        x, reset = inputs
        return nn.GRUCell(h.shape[-1])(jnp.where(reset[:, None], 0, h), x)


def test_half_the_device_operations_on_an_h100():
    steps, model = 64, ScannedRNN()
    args = (
        np.zeros((32, 128), np.float32),
        (np.zeros((steps, 32, 128), np.float32), np.zeros((steps, 32), bool)),
    )
    params = jax.eval_shape(model.init, jax.random.key(0), *args)

    def loss(params, *args):
        return (model.apply(params, *args)[1] ** 2).sum()

    with jax.default_matmul_precision("default"):
        plain, outside, inside = (
            h100.operations_in_a_step(h100.compiled(function, params, *args), steps)
            for function in (
                jax.grad(loss),
                jaxlstm.fuse(jax.grad(loss)),
                jax.grad(jaxlstm.fuse(loss)),
            )
        )
    assert max(outside, inside) <= plain / 2
