"""The lean loop: that it means what `lax.scan` does, and what XLA makes of it for an H100.

test_recurrence.py checks the values of every cell on it.
"""

import functools

import backends
import h100
import jax
import jax.numpy as jnp
import loop_costs
import numpy as np
import pytest
from oracle import assert_close, assert_equal, check, problem

import jaxlstm
from jaxlstm._runtime import lean_loop


def step(carry, inputs):
    """It is exact, and has leaves that can be packed and leaves that cannot."""
    key, drawn = jax.random.split(carry["key"])
    total = 2 * carry["total"] + inputs["a"] + inputs["b"][:, :1]
    outputs = total, None, [inputs["b"], total[:1], total > 3, carry["count"], drawn, total[:, :0]]
    return {"key": key, "total": total, "count": carry["count"] + 1}, outputs


def arguments(steps):
    rng = np.random.default_rng(steps)
    init = {"key": jax.random.key(0), "total": np.ones((2, 3), np.float32), "count": 0}
    shapes = {"a": (steps, 2, 3), "b": (steps, 2, 5)}
    return init, {name: np.float32(rng.integers(-3, 4, shape)) for name, shape in shapes.items()}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert jnp.array_equal(a, e)


@pytest.mark.parametrize("steps", [0, 3, 4, 5, 10, 11])
@pytest.mark.parametrize("reverse", [False, True])
def test_it_is_lax_scan(steps, reverse):
    lean = functools.partial(lean_loop.scan, step, reverse=reverse, label_inputs=lambda _: "all")
    expected = jax.lax.scan(step, *arguments(steps), reverse=reverse)
    assert_same(jax.jit(lean)(*arguments(steps)), expected)


def test_a_length_with_no_inputs_and_a_carry_that_is_promoted():
    def double(carry, _):
        return carry * np.float32(2), carry

    assert_same(lean_loop.scan(double, 1, None, 7), jax.lax.scan(double, 1, None, 7))


def test_effects_happen_once_and_in_order():
    seen = []
    lean_loop.scan(
        lambda c, x: (c, jax.debug.callback(seen.append, x, ordered=True)), 0, np.arange(6)
    )
    jax.effects_barrier()
    assert seen == list(range(6))


def on_mesh(function, is_manual):
    """Runs `function` with the rows of x on four devices."""
    mesh = jax.make_mesh(
        (4,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    rows = jax.P(None, "rows")

    def run(x):
        with jax.set_mesh(mesh):
            mapped = (
                jax.shard_map(function, in_specs=rows, out_specs=rows) if is_manual else function
            )
            return jax.jit(mapped)(jax.device_put(x, rows))

    return run


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(jax.vmap(f, 1), 2),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x])[1],
    "explicit mesh": lambda f: on_mesh(f, is_manual=False),
    "shard_map": lambda f: on_mesh(f, is_manual=True),
    "symbolic length": lambda f: (
        jax.export.export(jax.jit(f))(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 4, 2, 3"), np.float32)
        ).call
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    def function(scan, x):
        _, ys = scan(lambda c, x: (c + x, (c * x, c - x)), jnp.zeros_like(x[0]), x)
        return ys[0] + 2 * ys[1]

    x = np.float32(np.random.default_rng(0).integers(-3, 4, (6, 4, 2, 3)))
    loops = lean_loop.scan, jax.lax.scan
    assert_equal(*(TRANSFORMS[name](functools.partial(function, scan))(x) for scan in loops))


def test_mapped_directions_and_the_last_output():
    p = problem(6, 3, 4, 5, masking=("seq_lengths", "reset"))

    def on(backend):
        def loss(weights, reverse):
            run = functools.partial(backend.layer, p.x, weights, **p.options, reverse=reverse)
            return (run()[1] ** 2).sum(), run(return_sequences=False)

        both_ways = jax.vmap(jax.grad(loss, has_aux=True), (None, 0))
        return backend.run(both_ways, p.weights, np.array([False, True]))

    expected = on(backends.Backend("xla"))
    with backends.use(backends.LEAN) as backend:
        assert_close(on(backend), expected)


@pytest.mark.parametrize(
    "options", [{"checkpoint_every": 5}, {"peepholes": True, "precision": "F32_F32_F32"}], ids=str
)
def test_other_options(options):
    with backends.use(backends.LEAN) as backend:
        check(backend, problem(11, 3, 4, 5, masking=("mask",), **options))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_auto_takes_it_off_the_cpu(platform):
    p = problem(8, 1, 64, 64)  # too short for simd
    traced = jax.jit(jax.grad(lambda w: jaxlstm.lstm(p.x, w)[1].sum())).trace(p.weights)
    text = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
    assert not backends.targets(text)
    assert ("/lean_loop" in text) == (platform != "cpu")


CALLS = [
    loop_costs.Call("lstm", "float32", 127, 64, 256, "reset"),
    loop_costs.Call("gru", "bfloat16", 128, 256, 1024, "seq_lengths"),
    loop_costs.Call("lstm", "bfloat16", 100, 64, 256, "seq_lengths", directions=2),
]


@pytest.mark.parametrize("call", backends.sample([*CALLS, *loop_costs.CALLS], *CALLS), ids=str)
def test_training_on_an_h100(call):
    lean, usual, steps = call.compiled(), call.compiled(lean=False), call.steps
    assert not backends.targets(lean.as_text())
    assert 4 <= h100.operations_in_a_step(lean, steps) <= 7  # each pass has a product and an update
    assert h100.operations_in_a_step(usual, steps) > 7
    lean_bytes, usual_bytes = (p.memory_analysis().temp_size_in_bytes for p in (lean, usual))
    assert lean_bytes <= 1.1 * usual_bytes
