"""Drawn shapes, types, options and transforms, for every op and implementation, against float64.

The draws are the same on every run. `make stress` takes many more of them.
"""

import os

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_cross_entropy
import test_softmax
import ulps
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import assert_close, assert_equal

import jaxlstm

SETTINGS = settings(
    max_examples=int(os.environ.get("JAXLSTM_EXAMPLES", 2)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # each example is a compilation, so shrinking would take too long
    suppress_health_check=list(HealthCheck),
)
EDGES = st.sampled_from([n + step for n in (4, 8, 16, 24, 32, 64) for step in (-1, 0, 1)])
SIZES = st.integers(1, 7) | EDGES
SMALL = st.sampled_from([3, 2, 1, 5, 0])
TYPES = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])
SEEDS = st.integers(0, 999)
POISON = st.sampled_from([np.nan, np.inf, -np.inf])
LAYER_BACKENDS = [*backends.ALL, "simd-avx512_bf16"]

TRANSFORMS = {
    "jit": lambda f: f,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda *args: last(jax.vmap(f)(*twice(args))),
    "vmap of x": lambda f: lambda x, *rest: last(jax.vmap(lambda x: f(x, *rest))(twice(x))),
    "map": lambda f: lambda *args: last(jax.lax.map(lambda a: f(*a), twice(args))),
}


def twice(tree):
    return jax.tree.map(lambda a: jnp.stack([a / 2, a]), tree)


def last(tree):
    return jax.tree.map(lambda a: a[-1], tree)


def draw_layer(draw, backend, batch, steps):
    cells = [cell for cell in ("gru", "projected", "lstm") if backends.has_cell(backend.name, cell)]
    options = {"cell": draw(st.sampled_from(cells))}
    options |= {"reverse": draw(st.booleans()), "time_major": draw(st.booleans())}
    masking, dtype = (), jnp.float32
    if backend.masks:
        masking, dtype = (
            draw(st.sets(st.sampled_from(["seq_lengths", "mask", "reset"]))),
            draw(TYPES),
        )
        options["peepholes"] = draw(st.booleans()) and not backend.is_fast_kernel
    units = SIZES.filter(lambda units: units <= 64) if backend.is_fast_kernel else SIZES
    sizes = draw(steps), draw(batch), draw(SIZES), draw(units)
    return oracle.problem(*sizes, dtype, masking, draw(SEEDS), **options)


def training(backend, p, transform=TRANSFORMS["jit"]):
    @jax.jit
    def function(*args):
        outputs, pull_back = jax.vjp(transform(lambda *a: backend.layer(*a, **p.options)), *args)
        return outputs, pull_back(p.cotangents)

    return function


@pytest.mark.parametrize("label", LAYER_BACKENDS)
@SETTINGS
@given(st.data())
def test_layer(label, data):
    with backends.use(label) as backend:
        batch = st.tuples(SIZES) | st.lists(SMALL, max_size=2).map(tuple)
        p = draw_layer(data.draw, backend, batch, SMALL)
        p.options["checkpoint_every"] = data.draw(st.sampled_from([None, None, 2]))
        if data.draw(st.booleans()):  # saturates half of the gates
            p.weights.bias[::2] *= 60
        transform = TRANSFORMS[data.draw(st.sampled_from(list(TRANSFORMS)))]
        lowered = training(backend, p, transform).lower(*p.args)
        ran = {target.split("_")[0] for target in backends.targets(lowered.as_text())}
        assert ran == ({backend.name} - {"xla"} if p.x.size else set())
        assert_close(lowered.compile()(*p.args), p.expected(), p.x.dtype, floor=1)


@pytest.mark.parametrize("label", LAYER_BACKENDS)
@SETTINGS
@given(st.data(), POISON)
def test_layer_keeps_nan_and_infinity_in_their_row(label, data, poison):
    with backends.use(label) as backend:
        p = draw_layer(data.draw, backend, st.integers(2, 9), st.integers(1, 4))
        axis = int(p.options["time_major"])
        row = data.draw(st.integers(0, p.x.shape[axis] - 1))
        x = p.x.copy()
        np.moveaxis(x, axis, 0)[row, :, 0] = poison
        function = training(backend, p)

        def other_rows(x):
            (carry, y), (dx, _, dcarry) = function(x, *p.args[1:])
            states = [np.delete(a, row, 0) for a in jax.tree.leaves((carry, dcarry))]
            return states, np.delete(y, row, axis), np.delete(dx, row, axis)

        assert_equal(other_rows(x), other_rows(p.x))


@SETTINGS
@given(data=st.data(), dtype=TYPES, seed=SEEDS)
def test_softmax_family(row_backend, data, dtype, seed):
    shape = data.draw(st.lists(SIZES, min_size=1, max_size=2))
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, data.draw(st.integers(5, 7) | EDGES))
    test_softmax.check(
        row_backend,
        data.draw(st.sampled_from(["softmax", "log_softmax", "softmin"])),
        test_softmax.normal(shape, dtype, seed),
        axis,
        np.random.default_rng(seed).random(shape) < 0.8 if data.draw(st.booleans()) else None,
        data.draw(st.sampled_from([1.0, 2.5])),
    )


@SETTINGS
@given(batch=st.lists(SIZES, max_size=2), width=SIZES, dtype=TYPES, seed=SEEDS)
def test_loss(exact_backend, batch, width, dtype, seed):
    rng, smoothing = np.random.default_rng(seed), seed % 2 / 4
    logits = test_softmax.normal((*batch, width), dtype, seed)
    labels = rng.integers(-1, width, batch)
    actual = test_cross_entropy.with_gradient(
        exact_backend, logits, labels, ignore_index=-1, label_smoothing=smoothing
    )
    target = (np.arange(width) == labels[..., None]) * (1 - smoothing) + smoothing / width
    log_p, counts = oracle.log_softmax(oracle.wide(logits)), labels >= 0
    assert_close(actual[0], -(target * log_p).sum(-1) * counts)
    assert_close(actual[1], (np.exp(log_p) - target) * counts[..., None], dtype, floor=1)


@SETTINGS
@given(rows=st.integers(2, 19), width=SIZES, axis=st.integers(0, 1), poison=POISON, seed=SEEDS)
def test_softmax_keeps_nan_and_infinity_in_their_row(row_backend, rows, width, axis, poison, seed):
    on = {"implementation": row_backend.name}

    @jax.jit
    def function(x):
        y, pull_back = jax.vjp(lambda x: jaxlstm.softmax(jnp.moveaxis(x, 1, axis), axis, **on), x)
        results = [jnp.moveaxis(y, axis, 1), *pull_back(y)]
        if row_backend.masks:
            labels = np.zeros(rows, int)
            results.append(jax.grad(lambda x: jaxlstm.cross_entropy(x, labels, **on).sum())(x))
        return [jnp.delete(result, seed % rows, 0) for result in results]

    clean = test_softmax.normal((rows, width), seed=seed)
    x = clean.copy()
    x[seed % rows, seed % width] = poison
    assert_equal(function(x), function(clean))


@pytest.mark.parametrize("label", [name for name in backends.ALL if name.startswith("simd")])
@SETTINGS
@given(st.lists(SMALL | EDGES, max_size=2), st.sampled_from(list(ulps.EXACT)), TYPES, SEEDS)
def test_vecmath(label, shape, name, dtype, seed):
    x = np.abs(test_softmax.normal((2, *shape), dtype, seed)) / 2
    x = x.astype(dtype) + np.asarray(0.01, dtype)
    with backends.use(label):
        actual = jax.vmap(lambda x: getattr(jaxlstm.vecmath, name)(x, implementation="simd"))(x)
    assert_close(actual, ulps.EXACT[name](oracle.wide(x)), dtype)
