"""JAX's transforms give the same on each native implementation as on `xla`."""

from functools import cache, partial

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import Backend, matrix, sample, targets
from jax import grad, jit, vmap
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close, problem

import jaxlstm


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def first(tree, count):
    return jax.tree.map(lambda a: a[:count], tree)


PROBLEMS = [problem(5, 4, 2, 3, seed=seed) for seed in range(6)]
X, W, CARRY = PROBLEMS[0].args
XS, WS = stack([p.x for p in PROBLEMS[:2]]), stack([p.weights for p in PROBLEMS])
N = np.int32([5, 0, 2, 4])


def loss_on(backend, masks):
    def loss(w, x, n, carry=None, **options):
        carry, y = backend.layer(x, w, carry, seq_lengths=n if masks else None, **options)
        return (y**2).sum() + (carry.c * carry.h).sum()

    return loss


def scanned(loss):
    def total(w, x, n):
        return jax.lax.scan(lambda s, x: (s + loss(w, x, n), None), 0.0, jnp.stack([x, -x]))[0]

    return total


def penalty(loss):
    return grad(lambda w: (grad(loss, 1)(w, X, N) ** 2).sum())(W)


def hessian(loss):
    return jax.hessian(lambda r: loss(W._replace(recurrent_kernel=r), X, N))(W.recurrent_kernel)


def linear_in_cotangent(loss):
    """Differentiates the backward pass alone, which then reads natively saved residuals."""
    return jax.jvp(jax.vjp(lambda w: loss(w, X, N), W)[1], (jnp.float32(1),), (jnp.float32(2),))


USES = {
    "eager": lambda f: f(W, X, N),
    "eager grad": lambda f: grad(f, (0, 1, 3))(W, X, N, CARRY),
    "jit disabled": lambda f: jax.disable_jit()(grad(f))(W, X, N),
    "remat": lambda f: grad(jax.checkpoint(f))(W, X, N),
    "jacobian of remat": lambda f: jax.jacrev(
        jax.checkpoint(lambda w: f(w, X, N) * jnp.arange(3.0))
    )(W),
    "nothing mapped": lambda f: vmap(lambda s: s * grad(f, 1)(W, X, N))(jnp.arange(3.0)),
    "empty map": lambda f: vmap(grad(f), (0, None, None))(first(WS, 0), X, N),
    "hessian": hessian,
    "grad of grad": penalty,
    "jvp of vjp": linear_in_cotangent,
    "grad in scan": lambda f: grad(scanned(f))(W, X, N),
    "grad of grad in scan": lambda f: penalty(scanned(f)),
    "hessian in scan": lambda f: hessian(scanned(f)),
    "pmap": lambda f: jax.pmap(grad(f), in_axes=(None, 0, None))(W, XS[: jax.device_count()], N),
}

MAPS = {
    "inputs": lambda f: vmap(f, (None, 0, None))(W, XS, N),
    "weights": lambda f: vmap(f, (0, None, None))(WS, X, N),
    "both": lambda f: vmap(f, (0, 0, None))(first(WS, 2), XS, N),
    "one": lambda f: vmap(f, (0, None, None))(first(WS, 1), X, N),
    "rows": lambda f: vmap(f, (None, 0, 0))(W, X, N),
    "inner axis": lambda f: vmap(f, (None, 2, None))(W, np.moveaxis(XS, 0, 2), N),
    "bias": lambda f: vmap(lambda b: f(W._replace(bias=b), X, N))(WS.bias),
    "nested": lambda f: vmap(vmap(f, (None, 0, None)), (0, None, None))(WS, XS, N),
    "nested inside out": lambda f: vmap(vmap(f, (0, None, None)), (None, 0, None))(WS, XS, N),
    "directions": lambda f: vmap(lambda r: f(W, X, N, reverse=r))(jnp.array([False, True])),
}


@cache
def on_xla(use, masks):
    return jax.device_get(use(loss_on(Backend("xla"), masks)))


def compare(native, use):
    assert_close(use(loss_on(native, native.masks)), on_xla(use, native.masks))


def in_one_program(use):
    """Taking a transform op by op would compile dozens of small programs."""
    return lambda f: jit(lambda: use(f))()


OP_BY_OP = ("eager", "eager grad", "jit disabled", "pmap", "grad of grad")
USES = {name: use if name in OP_BY_OP else in_one_program(use) for name, use in USES.items()}


# The drawn programs of test_programs.py also stack scans and second derivatives.
STACKED = "grad of grad in scan", "hessian in scan"


@matrix(
    sample(USES, *(name for name in USES if name not in STACKED)),
    others=["eager grad", "empty map"],
)
def test_transform(native, name):
    compare(native, USES[name])


@cache
def mapped_on_xla(name, masks):
    return jit(mapped(name, loss_on(Backend("xla"), masks)))()


def mapped(name, loss):
    return lambda: (MAPS[name](loss), MAPS[name](grad(loss, (0, 1))))


# Each implementation lays out the mapped axes in its own way.
@matrix(MAPS, others=["rows", "bias", "nested", "directions"])
def test_vmap_is_one_native_call_for_each_pass(native, name):
    lowered = jit(mapped(name, loss_on(native, native.masks))).lower()
    text = lowered.as_text()
    assert [target.split("_")[0] for target in targets(text)] == [native.name] * 3
    assert "stablehlo.while" not in text
    assert_close(lowered.compile()(), mapped_on_xla(name, native.masks))


OTHERS = {
    "grad of vmap": lambda f: grad(lambda w: vmap(f, (None, 0, None))(w, XS, N).sum())(W),
    "grad of a mapped bias": lambda f: grad(
        lambda w, b: vmap(lambda b: f(w._replace(bias=b), X, N))(b).sum(), (0, 1)
    )(W, WS.bias),
    "mapped lengths": lambda f: vmap(grad(f), (None, None, 0))(W, X, np.stack([N, N[::-1]])),
    "forward mode": lambda f: jax.jacfwd(f, 1)(W, X, N),
}
OTHERS = {name: in_one_program(use) for name, use in OTHERS.items()}


@pytest.mark.parametrize("name", OTHERS)
def test_on_every_implementation(native, name):
    compare(native, OTHERS[name])


def test_a_traced_direction_equals_a_static_one(masking_backend):
    p = problem(6, 3, 4, 5, masking=("seq_lengths", "mask", "reset"))

    def run(reverse):
        return masking_backend.layer(*p.args, **p.options, reverse=reverse)

    assert_close(vmap(run)(jnp.array([False, True])), stack([run(False), run(True)]))


@cache
def some_gradients(wanted, every):
    return lambda f: jit(grad(scanned(partial(f, checkpoint_every=every)), wanted))(W, X, N)


@matrix(sample([None, 2], None), others=[])
def test_the_wanted_gradients_may_change_between_calls(native, name):
    """Each set of them is traced once, and one that comes again is read from JAX's caches."""
    for wanted in (1, 0, (0, 1), 1):
        compare(native, some_gradients(wanted, every=name))


ROWS = P(), P("d"), P("d")
GRID = XS.repeat(2, axis=1)[:, :4], np.stack([N, N[::-1]])
SHARDED = {
    "inference": (lambda f: f, (W, X, N), ROWS),
    "grad": (lambda f: grad(f, (0, 1)), (W, X, N), ROWS),
    "unsharded lengths and carry": (
        lambda f: grad(f, (0, 1, 3)),
        (W, X, N, CARRY),
        (P(), P("d"), P(), P()),
    ),
    "two mesh axes": (lambda f: grad(f, (0, 1)), (W, X, N), (P(), P(("d", "e")), P(("d", "e")))),
    "second batch axis": (lambda f: grad(f, (0, 1)), (W, *GRID), (P(), P(None, "d"), P(None, "d"))),
    "both batch axes": (lambda f: grad(f, (0, 1)), (W, *GRID), (P(), P("e", "d"), P("e", "d"))),
    "time major": (
        lambda f: grad(lambda *args: f(*args, time_major=True), (0, 1)),
        (W, X.swapaxes(0, 1), N),
        (P(), P(None, "d"), P("d")),
    ),
    "in scan": (lambda f: grad(scanned(f)), (W, X, N), ROWS),
    "grad of grad": (lambda f: grad(lambda *a: (grad(f, 1)(*a) ** 2).sum()), (W, X, N), ROWS),
    "mapped, by row": (lambda f: vmap(grad(f), (0, None, None)), (WS, X, N), ROWS),
    "mapped, by model": (lambda f: vmap(grad(f), (0, None, None)), (WS, X, N), (P("d"), P(), P())),
    "mapped, by example": (
        lambda f: vmap(grad(f), (None, 0, None)),
        (W, XS, N),
        (P(), P("d"), P()),
    ),
}


def on_mesh(kind, function, args, specs, shape=(2, 2)):
    """The results, and the compiled program."""
    if jax.device_count() < np.prod(shape):
        pytest.skip(f"needs {np.prod(shape)} devices")
    with jax.set_mesh(jax.make_mesh(shape, ("d", "e"), axis_types=(kind, kind))):
        args = [jax.device_put(a, spec) for a, spec in zip(args, specs, strict=True)]
        compiled = jit(function).lower(*args).compile()
        return jax.device_get(compiled(*args)), compiled.as_text()


@cache
def on_one_device(name, masks):
    transform, args, _ = SHARDED[name]
    return jit(transform(loss_on(Backend("xla"), masks)))(*args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(SHARDED, others=["both batch axes", "mapped, by model"])
def test_sharded_without_gathering(native, name, kind):
    transform, args, specs = SHARDED[name]
    actual, text = on_mesh(kind, transform(loss_on(native, native.masks)), args, specs)
    assert_close(actual, on_one_device(name, native.masks))
    assert "all-gather" not in text or name == "unsharded lengths and carry"
    assert targets(text) or name == "grad of grad"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_arguments_without_a_mesh_context(native, kind):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("d",), axis_types=(kind,))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("d")))
    carry, y = native.layer(x, W, seq_lengths=N if native.masks else None)
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    assert_close((carry, y), Backend("xla").layer(X, W, seq_lengths=N if native.masks else None))
    if kind == AxisType.Auto:  # on an explicit mesh, JAX's own gradients need the context
        actual = jit(grad(loss_on(native, native.masks), (0, 1)))(W, x, N)
        assert_close(actual, on_one_device("grad", native.masks))


@pytest.mark.parametrize("name", sample(SHARDED, "grad", "time major", "mapped, by model"))
def test_xla_on_an_explicit_mesh(name):
    transform, args, specs = SHARDED[name]
    function = transform(loss_on(Backend("xla"), True))
    assert_close(on_mesh(AxisType.Explicit, function, args, specs)[0], on_one_device(name, True))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(["2 x 2", "1 x 1"], others=["1 x 1"])
def test_sharded_weights_and_features(native, kind, name):
    specs = jaxlstm.LSTMWeights(P(None, "e"), P(None, "e"), P("e")), P("d", None, "e"), P("d")
    shape = (2, 2) if name == "2 x 2" else (1, 1)
    actual, _ = on_mesh(kind, grad(loss_on(native, native.masks), (0, 1)), (W, X, N), specs, shape)
    assert_close(actual, on_one_device("grad", native.masks))


MANUAL = {"some axes": {"d"}, "all axes": {"d", "e"}}


def check_shard_map(backend, kind, name):
    loss = loss_on(backend, backend.masks)
    total = jax.shard_map(
        lambda *a: jax.lax.psum(loss(*a), "d"),
        in_specs=ROWS,
        out_specs=P(),
        axis_names=MANUAL[name],
    )
    actual, text = on_mesh(kind, grad(total, (0, 1)), (W, X, N), ROWS)
    assert_close(actual, on_one_device("grad", backend.masks))
    assert "all-gather" not in text
    assert bool(targets(text)) == (backend.name != "xla")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(MANUAL, others=["all axes"])
def test_shard_map(native, kind, name):
    check_shard_map(native, kind, name)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", sample(MANUAL, "some axes"))
def test_xla_under_shard_map(kind, name):
    check_shard_map(Backend("xla"), kind, name)


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("manual", [False, True], ids=["explicit mesh", "shard_map"])
def test_sharded_tangents(manual, every):
    def tangent(backend):
        def function(w, x):
            return jax.jvp(partial(backend.layer, checkpoint_every=every), (x, w), (x, w))[1]

        return function

    with backends.use("simd") as backend:
        function, specs = tangent(backend), ROWS[:2]
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=P("d"))
        actual, text = on_mesh(AxisType.Explicit, function, (W, X), specs)
    assert_close(actual, jit(tangent(Backend("xla")))(W, X))
    assert "all-gather" not in text
