"""Where `scan` and `fuse` reach, what they leave alone, and what `explain_loops` says of it."""

import functools
import re

import backends
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import loop_routes
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loop_routes import SPLIT, native_calls
from oracle import assert_close, assert_equal, problem

import jaxlstm

pytestmark = [
    pytest.mark.skipif(backends.ON_GPU, reason="for the CPU"),
    pytest.mark.usefixtures("lenient"),
]

RNG = np.random.default_rng(0)
NATIVE = functools.partial(jaxlstm.scan, implementation="simd")
HERE = re.escape(__file__)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


W, XS = normal(32, 32) / 6, normal(20, 8, 32)


def step(w, h, x):
    """It divides by what it saves, so a row of XLA's padding would give NaN."""
    a = h @ w + x
    h = jnp.tanh(a) + a / jnp.linalg.norm(a, axis=-1, keepdims=True)
    return h, h


def run(w, xs, scan=lax.scan):
    return scan(functools.partial(step, w), jnp.zeros_like(xs[0]), xs)[1]


def loss(w, xs, scan=lax.scan):
    return jnp.sin(run(w, xs, scan)).mean()


def assert_fused(function, *args, calls):
    """`fuse` of the function has so many native loops, and changes no result."""
    fused = jaxlstm.fuse(function)
    assert native_calls(fused, *args) == calls
    assert_close(jax.jit(fused)(*args), jax.jit(function)(*args))


@jax.custom_vjp
def with_own_gradient(w, xs):
    return run(w, xs)


with_own_gradient.defvjp(
    lambda w, xs: (run(w, xs), (w, xs)), lambda saved, dy: (saved[0], run(saved[0], dy))
)


@jax.custom_jvp
def with_own_tangent(w, xs):
    return run(w, xs)


with_own_tangent.defjvp(lambda args, tangents: (run(*args), 2 * tangents[1]))

AROUND = {
    "jit": jax.jit(run),
    "checkpoint": jax.checkpoint(run),
    "cond": lambda w, xs: lax.cond(xs[0, 0, 0] < 9, run, lambda w, xs: xs, w, xs),
    "scan": lambda w, xs: lax.scan(lambda xs, w: (run(w, xs), None), xs, jnp.stack([w, w.T]))[0],
    "custom_vjp": with_own_gradient,
    "custom_jvp": with_own_tangent,
}


@pytest.mark.parametrize("name", AROUND)
def test_it_reaches_inside(name):
    def total(w, xs):
        return jnp.sin(AROUND[name](w, xs)).sum()

    assert_fused(total, W, XS, calls=1)
    calls = {"checkpoint": 3, "custom_jvp": 1}.get(name, 2)
    assert_fused(jax.grad(total, (0, 1)), W, XS, calls=calls)
    inside = jax.grad(jaxlstm.fuse(total), (0, 1))
    assert native_calls(inside, W, XS) == calls
    assert_close(jax.jit(inside)(W, XS), jax.jit(jax.grad(total, (0, 1)))(W, XS))


def test_it_reaches_inside_a_while_loop():
    def repeat(w, xs):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, run(w, s[1])), (0, xs))[1]

    assert_fused(repeat, W, XS, calls=1)
    outer, inner = jaxlstm.explain_loops(repeat, W, XS)
    assert (outer.implementation, inner.implementation) == ("xla", "simd")
    assert "while_loop" in outer.reason


TRANSFORMS = {
    "jvp": lambda f: lambda w, xs: jax.jvp(f, (w, xs), (w.T, xs)),
    "linearize": lambda f: lambda w, xs: jax.linearize(f, w, xs)[1](w.T, xs),
    "forward over reverse": lambda f: lambda w, xs: jax.jvp(jax.grad(f), (w, xs), (w.T, xs)),
    "reverse over reverse": lambda f: jax.grad(lambda w, xs: (jax.grad(f)(w, xs) ** 2).sum()),
    "for each row": lambda f: jax.vmap(jax.grad(f), (None, 1)),
    "for each seed": lambda f: (
        lambda w, xs: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, w.T]), xs)
    ),
    "jacobian": lambda f: (
        lambda w, xs: jax.jacrev(lambda s: jnp.stack([f(w * s, xs), f(w, xs * s)]))(1.0)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    ours, theirs = (TRANSFORMS[name](functools.partial(loss, scan=s)) for s in (NATIVE, lax.scan))
    lowered = jax.jit(ours).lower(W, XS)
    assert "stablehlo.while" not in lowered.as_text()
    with jax.enable_x64():
        expected = jax.device_get(jax.jit(theirs)(W.astype(float), XS.astype(float)))
    assert_close(lowered.compile()(W, XS), expected)


def test_a_tile_within_a_row():
    def total(w, scan):
        def body(h, x):
            return step(w, jnp.tile(h.reshape(8, 2, 16)[:, :1, :4], (1, 2, 4)).reshape(h.shape), x)

        return jnp.sin(scan(body, XS[0], XS[:5])[1]).sum()

    assert_close(
        *(jax.jit(jax.value_and_grad(total), static_argnums=1)(W, s) for s in (NATIVE, lax.scan))
    )


def test_pooling_with_a_window_of_one():
    def step(h, x):
        return jnp.tanh(lax.reduce_window(h @ W + x, 0.0, lax.add, (1, 1), (1, 1), "SAME")), None

    assert_close(NATIVE(step, XS[0], XS), lax.scan(step, XS[0], XS))


def test_updates_of_an_axis_of_size_one():
    def step(carry, x):
        h, count = carry
        new = jnp.tanh(h[:, 0] @ W + x)
        h = lax.dynamic_update_slice_in_dim(h, new[:, None], count, 1)
        return (h.at[:, count].add(x), count + 1), h  # which adds nothing once it is out of range

    first = XS[0][:, None], np.int32(-1)
    assert_close(NATIVE(step, first, XS), lax.scan(step, first, XS))


def test_an_unused_norm_at_zero_gives_no_nan():
    def total(w, scan):
        def body(h, x):
            return jnp.tanh(h @ w + x), (h, jnp.linalg.norm(h, axis=-1))

        return scan(body, jnp.zeros((8, 32)), XS)[1][0].sum()

    assert_close(jax.grad(total)(W, NATIVE), jax.grad(total)(W, lax.scan))


@jax.custom_vjp
def with_clipped_gradient(w):
    return w


with_clipped_gradient.defvjp(lambda w: (w, None), lambda _, dw: (jnp.clip(dw, -0.1, 0.1),))


def test_a_custom_gradient_of_a_weight_is_that_of_each_step():
    def total(w, scan):
        return scan(lambda h, x: step(with_clipped_gradient(w), h, x), XS[0], XS)[1].sum()

    ours, theirs = (jax.grad(functools.partial(total, scan=s)) for s in (NATIVE, lax.scan))
    assert_close(jax.jit(ours)(W), jax.jit(theirs)(W))


@pytest.mark.parametrize("route", ["simd", SPLIT])
def test_16_bit_terms_are_summed_in_the_type_of_their_sum(route):
    """Each step's gradient of w is 8 * 1024, and their sum is past the largest float16."""

    def total(w, scan):
        def body(h, x):
            y = (x @ w.astype(np.float16)).astype(np.float32)
            return jnp.tanh(h + y), y

        return 1024 * scan(body, XS[0], np.ones(XS.shape, np.float16))[1].sum()

    with loop_routes.use(route):
        found = jax.jit(jax.grad(functools.partial(total, scan=jaxlstm.scan)))(W)
    assert_equal(found, np.full_like(W, 20 * 8 * 1024))


def test_a_loop_that_forms_values_beside_their_tangents():
    def push_forward(tangent):
        return jax.jvp(lambda w: jnp.sin(run(w, XS)), (W,), (tangent,))[1]

    ours, theirs = (jax.linear_transpose(f, W) for f in (jaxlstm.fuse(push_forward), push_forward))
    assert_close(jax.jit(ours)(XS), jax.jit(theirs)(XS))


def test_such_a_loop_as_a_custom_rule_under_checkpoint():
    @jax.custom_jvp
    def outputs(w):
        return run(w, XS)

    outputs.defjvp(jaxlstm.fuse(functools.partial(jax.jvp, outputs.fun)))
    ours, theirs = (
        jax.grad(jax.checkpoint(lambda w, f=f: jnp.sin(f(w)).sum())) for f in (outputs, outputs.fun)
    )
    assert "stablehlo.while" not in jax.jit(ours).lower(W).as_text()
    assert_close(jax.jit(ours)(W), jax.jit(theirs)(W))


def test_forward_mode_does_not_save_the_carries_of_a_long_loop():
    def last(w):
        return jaxlstm.scan(lambda h, _: (jnp.tanh(h @ w), None), XS[0], length=10**6)[0]

    tangent = jax.jit(lambda w: jax.jvp(last, (w,), (w,))).lower(W).compile()
    assert tangent.memory_analysis().temp_size_in_bytes < 100 * XS[0].nbytes
    assert native_calls(jax.grad(lambda w: last(w).sum()), W) == 2


def test_forward_mode_saves_nothing_for_a_loop_that_stays_as_it_was():
    def temporary_bytes(scan):
        def last(h):
            return scan(lambda h, _: (jnp.sort(jnp.tanh(h)), None), h, length=1000)[0]

        tangent = jax.jit(lambda h: jax.jvp(last, (h,), (h,))).lower(XS[0]).compile()
        return tangent.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jaxlstm.scan) == temporary_bytes(lax.scan)


def looked_up(w, tokens):
    return lax.scan(lambda h, token: step(w, h, jnp.asarray(W)[token]), XS[0], tokens)[1].sum()


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad], ids=["alone", "jit", "grad"]
)
def test_checkify_sees_inside_a_step(transform):
    checked = jax.jit(checkify.checkify(transform(jaxlstm.fuse(looked_up)), checkify.all_checks))
    tokens = RNG.integers(32, size=(20, 8))
    error, result = checked(W, tokens)
    assert error.get() is None
    assert_close(result, transform(looked_up)(W, tokens))
    tokens[3, 1] = 32
    assert "out-of-bounds indexing" in checked(W, tokens)[0].get()


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert native_calls(jax.grad(functools.partial(loss, scan=jaxlstm.scan)), W, XS) == 2


def mesh_of(kind):
    return jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))


@pytest.mark.parametrize(("kind", "rows"), [("Auto", 8), ("Auto", 5), ("Explicit", 8)], ids=str)
@pytest.mark.every_combination
def test_sharded_rows(kind, rows):
    mesh = mesh_of(getattr(AxisType, kind))
    sharding = NamedSharding(mesh, P(None, "rows"))

    def of_some(w, xs, scan):
        return loss(
            w, lax.with_sharding_constraint(xs[:, :rows], sharding) if rows < 8 else xs, scan
        )

    expected = jax.grad(lambda w, xs: loss(w, xs[:, :rows]), (0, 1))(W, XS)
    with jax.set_mesh(mesh):
        args = jax.device_put(W, P()), jax.device_put(XS, sharding)
        program = jax.jit(jax.grad(functools.partial(of_some, scan=jaxlstm.scan), (0, 1)))
        program = program.lower(*args).compile()
        assert_close(program(*args), expected)
    assert "simd_loop" in backends.targets(program.as_text())
    assert rows < 8 or "all-gather" not in program.as_text()


@pytest.mark.parametrize("is_inside", [False, True])
def test_shard_map_and_pmap(is_inside):
    wrap = jaxlstm.fuse
    gradient = jax.grad(lambda w, xs: lax.pmean(loss(w, xs), "rows"))
    mapped = functools.partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P(), P(None, "rows")), out_specs=P()
    )
    function = mapped(wrap(gradient)) if is_inside else wrap(mapped(gradient))
    assert native_calls(function, W, XS) == 2
    assert_close(jax.jit(function)(W, XS), jax.grad(loss)(W, XS))

    each = jax.pmap(jax.grad(wrap(loss)) if is_inside else wrap(jax.grad(loss)), in_axes=(None, 0))
    parts = np.stack(np.split(XS, 4, 1))
    assert backends.targets(each.lower(W, parts).as_text()) == ["simd_loop"] * 2
    assert_close(each(W, parts).mean(0), jax.grad(loss)(W, XS))


def test_a_step_that_names_an_axis_of_shard_map():
    def noisy(carry, x):
        h, key = carry
        key = jax.random.fold_in(key, 1)
        h, y = step(W, h, x + jax.random.uniform(key) * lax.axis_index("rows"))
        return (h, key), y

    @jax.custom_jvp
    def on_device(xs):
        return lax.scan(noisy, (xs[0], jax.random.key(0)), xs)[1]

    on_device.defjvp(lambda args, tangents: (on_device(*args), *tangents))
    rows = P(None, "rows")
    mapped = jax.shard_map(on_device, mesh=mesh_of(AxisType.Auto), in_specs=rows, out_specs=rows)
    assert [loop.implementation for loop in jaxlstm.explain_loops(mapped, XS)] == ["simd"]
    assert_fused(mapped, XS, calls=1)


def test_export_with_symbolic_steps_and_rows():
    gradient = jax.jit(jax.grad(functools.partial(loss, scan=jaxlstm.scan)))
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, b, 32"), np.float32)
    exported = jax.export.export(gradient, disabled_checks=jaxlstm.export_checks())(W, xs)
    assert backends.targets(exported.mlir_module()) == ["simd_loop"] * 2
    call = jax.export.deserialize(exported.serialize()).call
    for xs in (XS, XS[:3, :1]):
        assert_close(call(W, xs), jax.grad(loss)(W, xs))


def test_an_export_for_several_platforms_or_devices():
    export = functools.partial(jax.export.export, disabled_checks=jaxlstm.export_checks())
    exported = export(jax.jit(jaxlstm.fuse(run)), platforms=["cpu", "cuda", "tpu"])(W, XS)
    assert backends.targets(exported.mlir_module()) == ["simd_loop"]
    assert_close(exported.call(W, XS), run(W, XS))
    xs = jax.device_put(XS, NamedSharding(mesh_of(AxisType.Auto), P(None, "rows")))
    assert_close(export(jax.jit(jaxlstm.fuse(run)))(W, xs).call(W, xs), run(W, XS))


def test_outside_jit_it_compiles_once():
    def body(h, x):
        return step(W, h, x)

    compiled = []

    def count(event, *_, **__):
        compiled.append(event == "/jax/core/compile/backend_compile_duration")

    jaxlstm.scan(body, XS[0], XS)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        again = jaxlstm.scan(body, XS[0], XS)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert not any(compiled)
    assert_close(again, lax.scan(body, XS[0], XS))


def test_a_step_with_effects_runs_each_once():
    seen = []

    def total(w, scan):
        def body(h, x):
            jax.debug.callback(seen.append, h.sum())
            return step(w, h, x)

        return scan(body, XS[0], XS)[1].sum()

    gradient = jax.block_until_ready(jax.grad(total)(W, jaxlstm.scan))
    jax.effects_barrier()
    assert len(seen) == len(XS)
    assert_equal(gradient, jax.grad(total)(W, lax.scan))
    (explained,) = jaxlstm.explain_loops(lambda w: total(w, lax.scan), W)
    assert re.search(rf"`debug_callback` at {HERE}:\d+ .*body.* has an effect", explained.reason)
    with pytest.raises(ValueError, match="has an effect"):
        total(W, NATIVE)


def sorting(h, x):
    h = jnp.sort(h @ W + x)
    return jnp.tanh(h), h


def test_what_is_not_understood_stays_as_it_was():
    def function(xs):
        return lax.scan(sorting, XS[0], xs)

    line = sorting.__code__.co_firstlineno + 1
    message = rf"`sort` at {HERE}:{line} \(sorting\) has no native instructions"
    (explained,) = report = jaxlstm.explain_loops(
        function, jax.ShapeDtypeStruct(XS.shape, XS.dtype)
    )
    assert re.fullmatch(rf"{HERE}:\d+ \(.*function\)\n    xla: {message}", str(report))
    assert explained.implementation == "xla"
    assert_equal(jaxlstm.scan(sorting, XS[0], XS), function(XS))
    with pytest.raises(ValueError, match=message):
        NATIVE(sorting, XS[0], XS)


def test_both_passes_have_the_line_that_called_scan():
    gradient = jax.grad(functools.partial(loss, scan=jaxlstm.scan))
    line = f"{__file__}:{run.__code__.co_firstlineno + 1} (run)"
    report = jaxlstm.explain_loops(gradient, W, XS)
    assert [loop.source for loop in report] == [line, f"{line}, backward pass"]


def test_an_update_of_keys_runs_before_the_native_loop():
    def body(carry, x):
        h, keys = carry
        keys = keys.at[0].set(jax.random.fold_in(keys[0], 1))
        return (step(W, h, x + jax.random.uniform(keys[0]))[0], keys), h

    keys = jax.random.split(jax.random.key(0))
    assert_close(NATIVE(body, (XS[0], keys), XS)[1], lax.scan(body, (XS[0], keys), XS)[1])


def test_short_loops_within_loops_are_not_all_unrolled():
    def nested(h, depth):
        if not depth:
            return step(W, h, 1.0)[0]
        return lax.scan(lambda h, _: (nested(h, depth - 1), None), h, length=16)[0]

    report = jaxlstm.explain_loops(nested, jnp.ones((8, 32)), 4)
    assert ["more than 16 steps" in loop.reason for loop in report][:3] == [True, True, False]


def test_the_split_does_not_store_every_step_of_a_large_output_layer():
    def total(table):
        def body(h, x):
            return step(W, h, x)[0], jax.nn.logsumexp(h @ table, -1)

        return lax.scan(body, XS[0], XS)[1]

    with loop_routes.use(SPLIT):
        (loop,) = jaxlstm.explain_loops(total, jax.ShapeDtypeStruct((32, 10**6), np.float32))
    assert loop.reason == "splitting it would store 610 MB for all its steps"


def test_float64_stays_as_it_was():
    with jax.enable_x64():
        args = W.astype(float), XS.astype(float)
        assert_equal(jaxlstm.fuse(run)(*args), run(*args))
        assert "float64" in str(jaxlstm.explain_loops(run, *args))
        assert_fused(jax.grad(loss), W, XS, calls=2)


def transformer_layers(ws, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]


def accumulating(kernel, images):
    def add(total, batch):
        convolve = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
        return total + jax.grad(lambda k: jnp.tanh(convolve(batch, k)).sum())(kernel), None

    return lax.scan(add, jnp.zeros_like(kernel), images)[0]


def generating(table, h):
    def body(h, _):
        return jnp.tanh(h @ table[:, :32]), jnp.cumsum(h @ table, -1)[:, -1]

    return lax.scan(body, h, length=1000)[1]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda xs: lax.scan(lambda h, x: (0.9 * h + x,) * 2, xs[0], xs)[1], [(1000,)]),
        (transformer_layers, [(6, 256, 256), (128, 256)]),
        (accumulating, [(64, 3, 3, 3), (64, 32, 3, 32, 32)]),
        (generating, [(32, 30000), (8, 32)]),
    ],
    ids=["tiny", "weights for each step", "a sum that saves memory", "too much to store"],
)
def test_auto_leaves_what_it_would_make_slower_or_larger(function, shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    assert native_calls(jaxlstm.fuse(function), *args) == 0


def test_edge_cases_are_those_of_lax_scan():
    def body(h, x):
        return step(W, h, 1.0 if x is None else x)

    for init, options in [
        (XS[0], {"xs": XS[:0]}),
        (XS[0, :0], {"xs": XS[:, :0]}),
        (XS[0], {"length": 3}),
        (XS[0], {"xs": XS, "reverse": True, "unroll": 3}),
    ]:
        assert_close(jaxlstm.scan(body, init, **options), lax.scan(body, init, **options))
    assert_equal(jaxlstm.scan(lambda c, x: (c + x, c), 0, np.arange(4.0))[0], 6)
    with pytest.raises(TypeError, match="carry input and carry output must have equal types"):
        jaxlstm.scan(body, XS[0, 0], XS)
    with pytest.raises(ValueError, match=r"`implementation` must be one of .* but is 'cuda'"):
        jaxlstm.scan(body, XS[0], XS, implementation="cuda")
    with jax.disable_jit():
        assert_close(jaxlstm.scan(lambda c, x: (c + float(x), c), 0.0, np.ones(3))[0], 3)


def test_any_arguments_pass_through():
    def function(state, name, *, flip):
        state["ys"] = run(W, state["xs"][::-1] if flip else state["xs"])
        return name.upper(), state["ys"], 3

    state = {"xs": XS}
    name, ys, three = jaxlstm.fuse(function)(state, "a", flip=True)
    assert (name, three, list(state)) == ("A", 3, ["xs"])
    assert_close(ys, run(W, XS[::-1]))


def test_our_steps_and_losses_inside_a_step():
    weights, labels = problem(1, 1, 32, 32).weights, RNG.integers(0, 32, (20, 8), np.int32)

    def total(weights, w):
        def body(carry, inputs):
            carry, h = jaxlstm.lstm_step(inputs[0], weights, carry)
            attended = jaxlstm.softmax(h @ w)
            return carry, jaxlstm.soft_cross_entropy(h, attended) + jaxlstm.cross_entropy(
                h, inputs[1]
            )

        return lax.scan(body, jaxlstm.zero_carry(weights, 8), (XS, labels))[1].mean()

    gradient = jax.grad(total, (0, 1))
    assert set(backends.targets(jax.jit(jaxlstm.fuse(gradient)).lower(weights, W).as_text())) == {
        "simd_loop"
    }
    assert_fused(gradient, weights, W, calls=2)


X = XS.swapaxes(0, 1)


def test_nnx_variables_are_written_back():
    def train_step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        model.loss = nnx.Intermediate(value)
        return value

    def train(wrap):
        init = {"recurrent_kernel_init": jax.nn.initializers.normal(0.2)}
        model = nnx.RNN(nnx.GRUCell(32, 32, **init, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        report = jaxlstm.explain_loops(train_step, model, optimizer, X)
        assert [loop.implementation for loop in report] == ["simd"] * 2
        assert optimizer.step[...] == 0
        value = wrap(train_step)(model, optimizer, x=X)
        assert optimizer.step[...] == 1
        return value, nnx.state(model, (nnx.Param, nnx.Intermediate))

    expected = train(nnx.jit)
    assert_close(train(lambda f: nnx.jit(jaxlstm.fuse(f))), expected)
    assert_close(train(lambda f: jaxlstm.fuse(nnx.jit(f))), expected)


def test_nnx_attributes_are_written_back():
    def change(model):
        model.eval()
        model.head = nnx.Linear(32, 2, rngs=nnx.Rngs(0))
        del model.unused

    dropout = nnx.Dropout(0.5)
    model = nnx.Dict(dropout=dropout, unused=nnx.Param(jnp.ones(1)))
    jaxlstm.fuse(change)(model)
    assert dropout.deterministic
    assert not hasattr(model, "unused")
    assert model.head(W).shape == (32, 2)


def test_an_nnx_module_may_be_the_function_or_be_closed_over():
    dropout, linear = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(32, 2, rngs=nnx.Rngs(0))
    assert (jaxlstm.fuse(dropout)(W) != jaxlstm.fuse(dropout.__call__)(W)).any()
    assert dropout.rngs.count[...] == 2
    assert_close(jax.jit(lambda x: jaxlstm.fuse(linear)(x))(W), linear(W))


def test_linen_haiku_and_equinox():
    def drawn(init):
        shapes = jax.eval_shape(init, jax.random.key(0))
        return jax.tree.map(lambda a: normal(*a.shape) / 6, shapes)

    linen = nn.RNN(nn.OptimizedLSTMCell(32))
    haiku = hk.transform(lambda: hk.dynamic_unroll(hk.GRU(32), XS, XS[0])[0])

    def equinox(cell):
        one = lambda xs: lax.scan(lambda h, x: (cell(x, h),) * 2, xs[0], xs)[1]  # noqa: E731
        return jax.vmap(one)(X)

    for apply, init in [
        (lambda params: linen.apply(params, X), lambda key: linen.init(key, X)),
        (lambda params: haiku.apply(params, None), haiku.init),
        (equinox, lambda key: eqx.nn.GRUCell(32, 32, key=key)),
    ]:
        assert_fused(
            jax.grad(lambda params, f=apply: jnp.sin(f(params)).sum()), drawn(init), calls=2
        )


def test_keras(keras):
    layer = keras.layers.GRU(32, return_sequences=True, recurrent_initializer="random_normal")
    layer.build(X.shape)

    def total(variables):
        others = [variable.value for variable in layer.non_trainable_variables]
        return jnp.sin(layer.stateless_call(variables, others, X)[0]).sum()

    assert_fused(
        jax.grad(total), [variable.value for variable in layer.trainable_variables], calls=2
    )
