"""The stand-ins for Flax's RNN, against Flax's own."""

import dataclasses
import functools
import inspect

import backends
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import assert_close, assert_equal

import jaxlstm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 3)).astype(np.float32)
CARRY = tuple(RNG.normal(size=(2, 4, 5)).astype(np.float32))
LENGTHS = np.array([6, 2, 3, 1], np.int32)
VALID = (np.arange(6) < LENGTHS[:, None])[..., None]
NORMAL = jax.nn.initializers.normal(0.5)
# The orthogonal initialiser is slow to compile, and zero biases would hide their order.
INITS = {"recurrent_kernel_init": NORMAL, "bias_init": NORMAL}
KEY = jax.random.key(0)
FLAGS = ("return_carry", "time_major", "reverse", "keep_order")


@dataclasses.dataclass
class Framework:
    flax: object
    ours: object

    def cell(self, kind="OptimizedLSTMCell", seed=0, **settings):
        kind = getattr(self.flax, kind) if isinstance(kind, str) else kind
        if self.flax is nn:
            return kind(5, **INITS | settings)
        return kind(3, 5, **INITS | settings, rngs=nnx.Rngs(seed))

    def functional(self, module):
        """The module's parameters, and a function of those and a call's arguments."""
        if self.flax is nn:
            # Shapes alone, since compiling Linen's initialisers takes longer than most tests.
            shapes, rng = jax.eval_shape(module.init, KEY, X), np.random.default_rng(2)
            params = jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(a.dtype), shapes)
            return params, module.apply
        graph, params, rest = nnx.split(module, nnx.Param, ...)

        def apply(params, *args, **options):
            return nnx.merge(graph, params, rest, copy=True)(*args, **options)

        return params, apply

    def both(self, build):
        """The parameters, and the function with Flax's RNN and with ours."""
        params, ours = self.functional(build(self.ours.RNN))
        module = build(self.flax.RNN)
        theirs = module.apply if self.flax is nn else self.functional(module)[1]
        return params, compiled(jax.numpy_dtype_promotion("standard")(theirs)), compiled(ours)


def compiled(apply):
    return jax.jit(apply, static_argnames=FLAGS)


@pytest.fixture(params=["nnx", "linen"])
def framework(request):
    return Framework({"nnx": nnx, "linen": nn}[request.param], getattr(jaxlstm, request.param))


def with_gradients(apply, params, x, carry, valid=True, **options):
    """(carry, y) with y zeroed outside `valid`, and the gradients under fixed cotangents."""

    def loss(params, x, carry):
        final, y = apply(params, x, initial_carry=carry, **options)
        results = final, jnp.where(valid & np.ones(y.shape, bool), y, 0)
        rng = np.random.default_rng(1)
        terms = (a * rng.normal(size=a.shape).astype(a.dtype) for a in jax.tree.leaves(results))
        return sum(term.sum() for term in terms), results

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, x, carry)


def assert_same(actual, expected, dtype=jnp.float32):
    """The same containers, types and values."""
    assert jax.tree.map(lambda a: a.dtype, actual) == jax.tree.map(lambda a: a.dtype, expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual, expected, dtype)


@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signature(framework, method):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(package.RNN, method)).parameters.values()
            if p.name not in ("implementation", "mask", "reset", "parent", "name")
        ]
        for package in (framework.ours, framework.flax)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("kind", "ragged", "settings"),
    [
        ("LSTMCell", False, {}),
        ("LSTMCell", True, {"reverse": True, "keep_order": True}),
        ("OptimizedLSTMCell", False, {"reverse": True, "unroll": 2}),
        ("GRUCell", False, {}),
        ("GRUCell", True, {"reverse": True}),
        ("OptimizedLSTMCell", True, {"reverse": True, "time_major": True}),
    ],
)
def test_values_and_gradients(framework, kind, ragged, settings):
    params, theirs, ours = framework.both(
        lambda rnn: rnn(framework.cell(kind), return_carry=True, **settings)
    )
    x, valid = (a.swapaxes(0, 1) if settings.get("time_major") else a for a in (X, VALID))
    options = {"seq_lengths": LENGTHS, "valid": valid} if ragged else {}
    carry = CARRY[0] if kind == "GRUCell" else CARRY
    assert_same(*(with_gradients(f, params, x, carry, **options) for f in (ours, theirs)))


def test_a_call_overrides_the_attributes(framework):
    params, theirs, ours = framework.both(
        lambda rnn: rnn(framework.cell(), **dict.fromkeys(FLAGS, True))
    )
    for options in [dict.fromkeys(FLAGS, False), {"keep_order": False}]:
        assert_same(ours(params, X, **options), theirs(params, X, **options))


@pytest.mark.parametrize("x", [X[0], X.reshape(2, 2, 6, 3)], ids=["no batch", "two axes"])
def test_batch_axes(framework, x):
    params, theirs, ours = framework.both(lambda rnn: rnn(framework.cell(), return_carry=True))
    assert_same(ours(params, x, reverse=True), theirs(params, x, reverse=True))


def test_inside_bidirectional(framework):
    params, theirs, ours = framework.both(
        lambda rnn: framework.flax.Bidirectional(
            rnn(framework.cell()), rnn(framework.cell("LSTMCell", seed=1)), return_carry=True
        )
    )
    options = {"seq_lengths": LENGTHS, "valid": VALID}
    assert_same(*(with_gradients(f, params, X, None, **options) for f in (ours, theirs)))


def test_padding_and_empty_rows(framework):
    params, theirs, ours = framework.both(
        lambda rnn: rnn(framework.cell(), return_carry=True, reverse=True)
    )
    lengths = np.array([9, 0, 3, -1])
    valid = (np.arange(6) < lengths[:, None])[..., None]
    clean, dirty = (
        with_gradients(ours, params, np.where(valid, X, fill), CARRY, seq_lengths=lengths)
        for fill in (0, np.nan)
    )
    assert_equal(dirty, clean)
    carry, y = dirty[1]
    assert not np.where(valid, 0, y).any()
    assert_equal([a[1::2] for a in carry], [a[1::2] for a in CARRY])
    assert_close(y[0], theirs(params, X, initial_carry=CARRY)[1][0])

    fold = functools.partial(jax.tree.map, lambda a: a.reshape(2, 2, *a.shape[1:]))
    folded = ours(params, fold(X), initial_carry=fold(CARRY), seq_lengths=fold(lengths))
    assert_close(folded, fold((carry, y)))
    no_steps = ours(params, X[:, :0], initial_carry=CARRY, seq_lengths=lengths)
    assert_equal(no_steps, (CARRY, np.zeros((4, 0, 5))))


@pytest.mark.parametrize(
    ("x_type", "settings", "carry_type"),
    [
        (jnp.bfloat16, {}, None),
        (jnp.int32, {}, None),
        (jnp.float32, {"dtype": jnp.bfloat16}, None),
        (jnp.float32, {"dtype": jnp.float16}, jnp.float16),
        (jnp.bfloat16, {"param_dtype": jnp.bfloat16}, None),
        (jnp.bfloat16, {"param_dtype": jnp.bfloat16}, jnp.float32),
    ],
)
def test_types(framework, x_type, settings, carry_type):
    params, theirs, ours = framework.both(
        lambda rnn: rnn(framework.cell(**settings), return_carry=True)
    )
    x, carry = X.astype(x_type), carry_type and tuple(a.astype(carry_type) for a in CARRY)
    actual, expected = (f(params, x, initial_carry=carry) for f in (ours, theirs))
    assert "_lstm_" in backends.targets(ours.lower(params, x, initial_carry=carry).as_text())[0]
    assert_same(actual, expected, next(iter(settings.values()), jnp.float32))


@pytest.mark.parametrize(
    ("gate_fn", "activation_fn"),
    [
        (nn.hard_sigmoid, nnx.relu),
        (jax.lax.logistic, nn.leaky_relu),
        (jax.scipy.special.expit, functools.partial(nn.leaky_relu, negative_slope=0.3)),
        (jax.lax.tanh, functools.partial(nn.elu, alpha=0.7)),
        (nn.soft_sign, nn.softplus),
        (nnx.sigmoid, jax.nn.identity),
        (jax.nn.tanh, nn.elu),
    ],
)
def test_activations(gate_fn, activation_fn):
    linen = Framework(nn, jaxlstm.linen)
    cell = linen.cell(gate_fn=gate_fn, activation_fn=activation_fn)
    params, theirs, ours = linen.both(lambda rnn: rnn(cell, return_carry=True))
    assert_same(ours(params, X), theirs(params, X))
    assert backends.targets(ours.lower(params, X).as_text()) not in ([], ["simd_loop"])


@pytest.mark.parametrize(
    "settings",
    [
        {"gate_fn": nn.hard_sigmoid, "activation_fn": nn.relu},
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.bfloat16},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_gru_settings(framework, settings):
    params, theirs, ours = framework.both(
        lambda rnn: rnn(framework.cell("GRUCell", **settings), return_carry=True)
    )
    x = X.astype(settings.get("param_dtype", jnp.float32))
    assert_same(ours(params, x), theirs(params, x), settings.get("dtype", x.dtype))
    assert "_gru_" in backends.targets(ours.lower(params, x).as_text())[0]
    with pytest.raises(TypeError, match="`initial_carry` must be one array, h, for a GRU cell"):
        ours(params, x, initial_carry=CARRY)


def test_gru_checkpoints_are_flax_s():
    theirs, ours = (
        jax.jit(rnn(nn.GRUCell(5, **INITS)).init)(KEY, X) for rnn in (nn.RNN, jaxlstm.linen.RNN)
    )
    assert flax.serialization.to_bytes(ours) == flax.serialization.to_bytes(theirs)
    cell = Framework(nnx, None).cell("GRUCell")
    assert jax.tree.structure(nnx.state(jaxlstm.nnx.RNN(cell))) == jax.tree.structure(
        nnx.state(nnx.RNN(cell))
    )


def test_linen_carry_init():
    linen = Framework(nn, jaxlstm.linen)
    params, theirs, ours = linen.both(lambda rnn: rnn(linen.cell(carry_init=NORMAL)))
    for key in (None, jax.random.key(3)):
        assert_same(ours(params, X, init_key=key), theirs(params, X, init_key=key))


class RandomStart(nnx.LSTMCell):
    def initialize_carry(self, input_shape, rngs=None):
        return super().initialize_carry(input_shape, rngs, NORMAL)


@pytest.mark.filterwarnings("ignore:carry_init is provided")
@pytest.mark.parametrize("settings", [{"carry_init": NORMAL}, {"kind": RandomStart}])
def test_nnx_carry_init(settings):
    def calls(rnn):
        layer = rnn(Framework(nnx, None).cell(**settings), rngs=nnx.Rngs(1))
        return layer(X), layer(X), layer(X, rngs=nnx.Rngs(2)), layer(X, rngs=nnx.Rngs(3).carry)

    assert_same(calls(jaxlstm.nnx.RNN), calls(nnx.RNN))


def test_nnx_whole_state_loads():
    cell = Framework(nnx, None).cell
    theirs, ours = nnx.RNN(cell(seed=1)), jaxlstm.nnx.RNN(cell(seed=2))
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    nnx.update(ours, nnx.state(theirs))
    assert_same(nnx.jit(lambda layer: layer(X))(ours), theirs(X))


def test_linen_checkpoint_of_a_compact_model_loads():
    class Model(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self, x):
            boxed = nn.with_partitioning(NORMAL, (None, "model"))
            x = self.rnn(nn.LSTMCell(5, kernel_init=boxed, **INITS))(x)
            shared = self.rnn(nn.OptimizedLSTMCell(5, **INITS))
            return shared(shared(x))

    theirs, ours = Model(nn.RNN), Model(jaxlstm.linen.RNN)
    variables, own = theirs.init(KEY, X), ours.init(KEY, X)
    assert_equal(own, variables)
    loaded = flax.serialization.from_bytes(own, flax.serialization.to_bytes(variables))
    assert_same(ours.apply(loaded, X), theirs.apply(variables, X))
    del loaded["params"]["LSTMCell_0"]["hf"]["bias"]
    with pytest.raises(flax.errors.ScopeParamNotFoundError, match=r"bias.*LSTMCell_0/hf"):
        ours.apply(loaded, X)


def test_closed_over(framework):
    rnn = framework.ours.RNN(framework.cell(), return_carry=True)
    both = framework.flax.Bidirectional(rnn, framework.ours.RNN(framework.cell(seed=1)))
    if framework.flax is nn:
        rnn, both = (module.bind(framework.functional(module)[0]) for module in (rnn, both))
    carry, y = rnn(X, initial_carry=CARRY)
    assert_close(jax.jit(lambda x: both(x))(X), both(X))
    chunks = np.stack(np.split(X, 2, axis=1))
    final, parts = jax.lax.scan(lambda carry, x: rnn(x, initial_carry=carry), CARRY, chunks)
    assert_close((final, np.concatenate(parts, axis=1)), (carry, y))


@pytest.mark.parametrize("name", ["xla", "simd"])
def test_implementation(framework, name):
    params, theirs, _ = framework.both(lambda rnn: rnn(framework.cell()))
    _, named = framework.functional(framework.ours.RNN(framework.cell(), implementation=name))
    with backends.use(name) as backend:
        assert_close(backend.run(named, params, X), theirs(params, X))


def test_fused_by_default(framework):
    if reason := jaxlstm.features().missing.get("simd"):
        pytest.skip(reason)
    params, apply = framework.functional(framework.ours.RNN(framework.cell()))
    assert len(backends.targets(jax.jit(apply).lower(params, X).as_text())) == 1


def test_sharded_batch(framework):
    params, apply = framework.functional(framework.ours.RNN(framework.cell(), reverse=True))
    expected = jax.jit(apply)(params, X, seq_lengths=LENGTHS)
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), explicit, devices=jax.devices("cpu")[:2])):
        x, lengths = jax.device_put((X, LENGTHS), P("data"))
        params = jax.device_put(params, P())
        program = jax.jit(apply).lower(params, x, seq_lengths=lengths).compile()
        assert "all-gather" not in program.as_text()
        assert_close(program(params, x, seq_lengths=lengths), expected)


def assert_steps_like_flax(framework, build, x=X, **options):
    """The cell's own step runs, natively, and gives Flax's values and gradients."""
    params, theirs, _ = framework.both(lambda rnn: build(functools.partial(rnn, return_carry=True)))
    native = functools.partial(framework.ours.RNN, return_carry=True, implementation="simd")
    ours = compiled(framework.functional(build(native))[1])
    assert backends.targets(ours.lower(params, x).as_text()) == ["simd_loop"]
    assert_same(*(with_gradients(f, params, x, None, **options) for f in (ours, theirs)))


def doubled(base):
    class Doubled(base):
        def __call__(self, carry, inputs):
            return super().__call__(carry, 2 * inputs)

    return Doubled


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True}, {"reverse": True, "keep_order": True}],
    ids=lambda options: " ".join(options) or "forward",
)
@pytest.mark.parametrize("kind", ["simple", "subclass", "gelu"])
def test_other_cells(framework, kind, options, lenient):
    settings = {
        "simple": {"kind": "SimpleCell"},
        "subclass": {"kind": doubled(framework.flax.GRUCell)},
        "gelu": {"activation_fn": nn.gelu},
    }[kind]
    options = options | {"seq_lengths": LENGTHS, "valid": VALID}
    assert_steps_like_flax(framework, lambda rnn: rnn(framework.cell(**settings)), **options)


def test_a_subclass_that_computes_the_same_takes_the_kernel(framework):
    class Logged(framework.flax.LSTMCell):
        def __call__(self, carry, inputs):
            return super().__call__(carry, inputs)

    params, theirs, ours = framework.both(lambda rnn: rnn(framework.cell(Logged)))
    assert backends.targets(ours.lower(params, X).as_text()) == ["simd_lstm_inference"]
    assert_same(ours(params, X), theirs(params, X))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y / 2,
        lambda y: y[..., ::-1],
        jax.lax.stop_gradient,
        lambda y: y.astype(jnp.bfloat16).astype(y.dtype),
    ],
    ids=["halved", "flipped", "frozen", "rounded"],
)
@pytest.mark.every_combination
def test_an_interceptor_changes_the_cell(change):
    def intercept(call, args, kwargs, context):
        result = call(*args, **kwargs)
        return change(result) if context.module.path == ("cell", "hf") else result

    linen = Framework(nn, jaxlstm.linen)
    with nn.intercept_methods(intercept):
        assert_steps_like_flax(linen, lambda rnn: rnn(linen.cell("LSTMCell")))


def test_lora_that_starts_at_zero():
    def build(rnn):
        cell = framework.cell()
        cell.dense_i = nnx.LoRALinear(3, 20, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))
        return rnn(cell)

    framework = Framework(nnx, jaxlstm.nnx)
    assert_steps_like_flax(framework, build)
    with pytest.raises(ValueError, match=r"'cuda'.* only the standard LSTM and GRU"):
        build(functools.partial(jaxlstm.nnx.RNN, implementation="cuda"))(X)


def test_a_linen_cell_with_noise_and_variables_of_its_own():
    class Noisy(nn.GRUCell):
        def __call__(self, carry, inputs):
            self.sow("intermediates", "h", carry)
            kept = jax.random.bernoulli(self.make_rng("dropout"), 0.5, inputs.shape)
            return super().__call__(carry, inputs * kept.astype(inputs.dtype))

    def run(rnn, **settings):
        module = rnn(Noisy(5, **INITS), split_rngs={"params": False, "dropout": True}, **settings)
        variables = jax.jit(module.init)({"params": KEY, "dropout": KEY}, X)
        apply = functools.partial(module.apply, rngs={"dropout": KEY}, mutable="intermediates")
        return variables, jax.jit(apply)({"params": variables["params"]}, X)

    for settings in [{}, {"variable_axes": {"intermediates": 0}}]:
        assert_same(run(jaxlstm.linen.RNN, **settings), run(nn.RNN, **settings))


def test_an_nnx_cell_with_noise_and_variables_of_its_own(lenient):
    class Noisy(nnx.GRUCell):
        def __init__(self):
            super().__init__(3, 5, **INITS, rngs=nnx.Rngs(0))
            self.dropout, self.norm = (
                nnx.Dropout(0.5, rngs=nnx.Rngs(1)),
                nnx.BatchNorm(3, rngs=nnx.Rngs(2)),
            )

        def __call__(self, carry, inputs):
            return super().__call__(carry, self.dropout(self.norm(inputs)))

    def run(rnn):
        layer = rnn(Noisy())
        y = nnx.jit(lambda layer: layer(X, seq_lengths=LENGTHS))(layer)
        return np.where(VALID, y, 0), layer.cell.norm.mean[...], layer.cell.dropout.rngs.count[...]

    assert_same(run(jaxlstm.nnx.RNN), run(nnx.RNN))


def test_a_cell_with_spatial_axes(lenient):
    x, cell = RNG.normal(size=(2, 3, 4, 4, 2)).astype(np.float32), nn.ConvLSTMCell(3, (3, 3))
    variables = jax.tree.map(
        lambda a: RNG.normal(0, 0.3, a.shape).astype(a.dtype),
        jax.eval_shape(nn.RNN(cell).init, KEY, x),
    )
    assert_same(*(jax.jit(rnn(cell).apply)(variables, x) for rnn in (jaxlstm.linen.RNN, nn.RNN)))


@pytest.mark.parametrize("reverse", [False, True])
def test_both_routes_agree(framework, reverse):
    """On padding, empty rows, masks, resets, and a carry that is narrow and shared."""
    options = {"seq_lengths": np.array([9, 0, 3, 5]), "reverse": reverse, "return_carry": True}
    options |= {"mask": RNG.random((4, 6)) < 0.8, "reset": RNG.random((4, 6)) < 0.3}
    live = (options["mask"] & (np.arange(6) < options["seq_lengths"][:, None]))[..., None]
    x, carry = np.where(live, X, np.nan), tuple(a[0].astype(jnp.bfloat16) for a in CARRY)
    results = []
    for activation in (jnp.tanh, lambda x: 1 * jnp.tanh(x)):
        params, apply = framework.functional(
            framework.ours.RNN(framework.cell(activation_fn=activation))
        )
        (of_params, of_x, _), outputs = with_gradients(apply, params, x, carry, **options)
        results.append((of_params, of_x, outputs))
    assert_same(*results)


def test_bad_arguments(framework):
    with pytest.raises(ValueError, match="`implementation`"):
        framework.ours.RNN(framework.cell(), implementation="fast")
    params, apply = framework.functional(framework.ours.RNN(framework.cell()))
    for x, options, error, message in [
        (X[0, 0], {}, ValueError, r"`inputs` must have shape \[\*batch, T, D\]"),
        (X[..., :2], {}, ValueError, "must have size 3"),
        (X, {"initial_carry": CARRY[0]}, TypeError, r"`initial_carry` must be a pair"),
        (X, {"initial_carry": (CARRY[0], CARRY[1][:2])}, ValueError, r"`carry\.h`"),
        (X, {"seq_lengths": LENGTHS[:2]}, ValueError, "`seq_lengths`"),
    ]:
        with pytest.raises(error, match=message):
            apply(params, x, **options)


@pytest.mark.parametrize("kind", ["OptimizedLSTMCell", "GRUCell"])
def test_mask_and_reset(framework, kind):
    """Masking the third step equals leaving it out, and a reset equals a call of its own."""
    params, theirs, ours = framework.both(lambda rnn: rnn(framework.cell(kind)))
    y = ours(params, X, mask=np.arange(6) != 2, reset=np.tile(np.arange(6) == 4, (4, 1)))
    first, second = theirs(params, X[:, [0, 1, 3]]), theirs(params, X[:, 4:])
    assert_close(y, np.concatenate([np.insert(np.asarray(first), 2, 0, axis=1), second], axis=1))
