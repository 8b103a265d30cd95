"""Forward-mode derivatives of every op, layer and drop-in, on the native implementations."""

import functools

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen as nn
from flax import nnx
from oracle import assert_close, problem

import jaxlstm

P = problem(5, 3, 4, 4, masking=("seq_lengths", "mask", "reset"))
LABELS = np.arange(15).reshape(3, 5) % 4
INIT = {"recurrent_kernel_init": nn.initializers.normal(0.5)}


def in_linen(module, **options):
    variables = jax.jit(module.init)(jax.random.key(0), P.x)
    return lambda x: module.apply(variables, x, **options)


def ops(on):
    def function(x):
        _, y = jaxlstm.lstm(x, P.weights, **P.options, **on)
        y += jaxlstm.lstm_step(y[:, 0], P.weights, P.carry, **on)[1][:, None]
        y += jaxlstm.softmax(y, 1, **on) + jaxlstm.log_softmax(y, **on) + jaxlstm.softmin(y, **on)
        losses = jaxlstm.cross_entropy(y, LABELS, ignore_index=1, **on)
        losses += jaxlstm.linear_cross_entropy(y, P.weights.kernel, LABELS, chunk_size=4, **on)
        return jaxlstm.vecmath.tanh(y, **on) + losses[..., None] / 9

    return function


def layers(on):
    rngs = nnx.Rngs(0)
    parts = [
        in_linen(jaxlstm.linen.LSTM(2, bidirectional=True, **INIT, **on)),
        jaxlstm.nnx.LSTM(4, 4, checkpoint_every=2, **INIT, **on, rngs=rngs),
        in_linen(jaxlstm.linen.RNN(nn.LSTMCell(4, **INIT), **on)),
        jaxlstm.nnx.RNN(nnx.OptimizedLSTMCell(4, 4, **INIT, rngs=rngs), reverse=True, **on),
        jaxlstm.nnx.SoftmaxOutput(4, 4, **on, rngs=rngs),
    ]
    return lambda x: functools.reduce(lambda y, part: y + part(y), parts, x)


def fixed_point(function, x):
    """z = x + function(z) / 50, differentiated by the implicit function theorem."""

    def iterate(step, start):
        return jax.lax.fori_loop(0, 20, lambda _, z: step(z), start)

    def solve_linear(linear, b):
        def solve(matvec, b):
            return iterate(lambda z: z + b - matvec(z), b)

        return jax.lax.custom_linear_solve(linear, b, solve, solve)

    def residual(z):
        return z - x - function(z) / 50

    return jax.lax.custom_root(
        residual, x, lambda f, z: iterate(lambda z: z - f(z), z), solve_linear
    )


TRANSFORMS = {
    "jvp": lambda f, x: jax.jvp(f, (x,), (jnp.cos(x),)),
    "jacfwd": lambda f, x: jax.jacfwd(lambda s: f(x * s[None, None]))(jnp.ones(4)),
    "linearize": lambda f, x: jax.linearize(f, x)[1](jnp.cos(x)),
    "custom_root": lambda f, x: jax.grad(lambda x: (fixed_point(f, x) ** 2).sum())(x),
}


CASES = [(make, transform) for make in (ops, layers) for transform in TRANSFORMS]


# The layers only call the ops, so CI gives them one transform.
@pytest.mark.parametrize(
    ("make", "transform"), backends.sample(CASES, *CASES[: len(TRANSFORMS) + 1])
)
def test_every_op_and_layer(make, transform):
    def compiled(implementation):
        function = make({"implementation": implementation})
        return jax.jit(functools.partial(TRANSFORMS[transform], function)).lower(P.x).compile()

    with backends.use("simd"):
        native = compiled("simd")
    derivative = "backward" if transform == "custom_root" else "tangents"
    assert {"simd_lstm_forward", f"simd_lstm_{derivative}"} <= {*backends.targets(native.as_text())}
    assert_close(native(P.x), compiled("xla")(P.x))


def central_difference(p, direction):
    """The oracle's tangents."""

    def moved(step):
        args = jax.tree.map(lambda a, d: a + step * d, *oracle.wide((p.args, direction)))
        return oracle.layer(*args, **p.options)

    return jax.tree.map(lambda a, b: (a - b) / 2e-6, moved(1e-6), moved(-1e-6))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@backends.with_cells(backends.NATIVE)
def test_tangents_in_every_operand(backend, cell, dtype):
    whole = (
        {"masking": ("seq_lengths", "mask", "reset"), "peepholes": True} if backend.masks else {}
    )
    p = problem(5, 3, 4, 7, dtype, cell=cell, **whole)
    backend.require(p.x, p.weights)
    direction = problem(5, 3, 4, 7, dtype, cell=cell, **whole, seed=1).args
    tangent = jax.jit(lambda *a: jax.jvp(lambda *a: backend.layer(*a, **p.options), *a)[1])
    assert_close(tangent(p.args, direction), central_difference(p, direction), dtype)


@pytest.mark.parametrize(
    ("sizes", "settings", "moving"),
    [
        ((19, 40, 19, 67), {"cell": "gru", "time_major": True}, ["recurrent_kernel"]),
        ((17, 3, 33, 291), {"cell": "gru", "activations": ("sigmoid", "softsign")}, ["kernel"]),
        ((17, 3, 9, 291), {"cell": "projected", "reverse": True}, ["projection", "bias"]),
        ((4, 2, 300, 290), {"cell_clip": 0.7}, ["kernel", "recurrent_kernel"]),
    ],
    ids=["by row", "by unit", "projected", "unpacked"],
)
@pytest.mark.parametrize(
    "backend", ["simd", "simd-avx2", "simd-avx512", "simd-baseline"], indirect=True
)
def test_native_tangents_in_some_weights(backend, sizes, settings, moving):
    """Two directions at once, in calls that two threads divide."""
    p = problem(*sizes, masking=("seq_lengths", "reset"), **settings)
    drawn = [problem(*sizes, seed=seed, **settings).weights for seed in (1, 2)]
    directions = [{name: getattr(weights, name) for name in moving} for weights in drawn]
    x, still, carry = jax.tree.map(np.zeros_like, p.args)
    expected = [central_difference(p, (x, still._replace(**d), carry)) for d in directions]

    def program(x, weights, directions):
        def run(some):
            return backend.layer(x, weights._replace(**some), p.carry, **p.options)

        at = {name: getattr(weights, name) for name in moving}
        return jax.vmap(lambda direction: jax.jvp(run, (at,), (direction,))[1])(directions)

    both, expected = (jax.tree.map(lambda *a: np.stack(a), *t) for t in (directions, expected))
    assert_close(backend.run(program, p.x, p.weights, both), expected)


def test_nan_tangents_of_what_is_skipped_have_no_effect():
    live = P.options["mask"][..., None]

    def function(x):
        y = jaxlstm.lstm(x, P.weights, mask=live[..., 0], implementation="simd")[1]
        losses = jaxlstm.cross_entropy(x, live[..., 0] - 1, ignore_index=-1, implementation="simd")
        return y, jaxlstm.softmax(x, where=live, implementation="simd"), losses

    tangent = jax.jit(lambda x: jax.jvp(function, (x,), (x,)))
    with backends.use("simd"):
        oracle.assert_equal(tangent(np.where(live, P.x, np.nan)), tangent(P.x))


@pytest.mark.parametrize("every", [None, 2])
def test_a_linearised_function_runs_by_itself_on_several_devices(every):
    mesh = jax.sharding.Mesh(jax.devices()[:3], "d")
    x = jax.device_put(P.x, jax.NamedSharding(mesh, jax.P("d")))

    def linearised(implementation):
        options = {"checkpoint_every": every, "implementation": implementation}
        _, linear = jax.linearize(lambda x: jaxlstm.lstm(x, P.weights, **options)[1], x)
        return jax.jit(lambda linear, x: linear(x))(linear, x)

    with backends.use("simd"):
        assert_close(linearised("simd"), linearised("xla"))
