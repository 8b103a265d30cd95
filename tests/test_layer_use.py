"""The layers among the rest of JAX and Flax, and the mistakes that their users make."""

import collections
import copy
import functools
import pickle
import re

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close, assert_equal, problem
from processes import python

import jaxlstm

X, WEIGHTS, CARRY = problem(6, 4, 3, 8).args
KEY = jax.random.key(0)
# JAX's initialisers take longer to compile than these tests do to run.
NORMAL = lambda key, shape, dtype: np.random.default_rng(shape).normal(0, 0.5, shape).astype(dtype)  # noqa: E731
INITS = {"kernel_init": NORMAL, "recurrent_kernel_init": NORMAL, "bias_init": NORMAL}
HaikuState = collections.namedtuple("HaikuState", ["hidden", "cell"])
both_frameworks = pytest.mark.parametrize("framework", ["nnx", "linen"])
both_cells = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def build(framework, kind="LSTM", **settings):
    """A layer that can be called, and that has the same shapes in both frameworks."""
    settings = INITS | settings
    if framework == "nnx":
        return getattr(jaxlstm.nnx, kind)(3, 8, **settings, rngs=nnx.Rngs(0))
    module = getattr(jaxlstm.linen, kind)(8, **settings)
    return module.bind(module.init(KEY, X))


def mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2,), ("devices",), (axis_type,), devices=jax.devices("cpu")[:2])


def test_a_named_carry_must_have_c_before_h():
    cell = nnx.LSTMCell(3, 8, **INITS, rngs=nnx.Rngs(0))
    layer, both = build("nnx"), build("linen", bidirectional=True)
    calls = [
        lambda carry: jaxlstm.lstm(X, WEIGHTS, carry),
        lambda carry: jaxlstm.lstm_step(X[:, 0], WEIGHTS, carry),
        lambda carry: jaxlstm.gates_and_states(X, WEIGHTS, carry),
        lambda carry: layer(X, carry),
        lambda carry: layer.step((carry,), X[:, 0]),
        lambda carry: both(X, ((CARRY, carry),)),
        lambda carry: jaxlstm.nnx.RNN(cell)(X, initial_carry=carry),
        lambda carry: jaxlstm.linen.RNN(nn.LSTMCell(8, **INITS)).init(KEY, X, initial_carry=carry),
    ]
    for call in calls:
        jax.eval_shape(call, collections.namedtuple("State", "c h")(*CARRY))
        for wrong in (HaikuState, collections.namedtuple("State", "h c")):
            with pytest.raises(TypeError, match=r"must hold \(c, h\).*fields \('h"):
                jax.eval_shape(call, wrong(*CARRY))


def test_a_named_tuple_may_hold_the_layers_or_the_directions():
    deep, both = build("nnx", "GRU", num_layers=2), build("nnx", "GRU", bidirectional=True)
    for layer, fields in [(deep, "first second"), (both, "forward backward")]:
        carry = collections.namedtuple("State", fields)(*CARRY)
        assert type(jax.eval_shape(lambda: layer(X, carry, return_carry=True))[0]) is type(carry)  # noqa: B023
    backward_first = collections.namedtuple("State", "backward forward")(*CARRY)
    for layer, carry in [(deep, CARRY), (both, HaikuState(*CARRY)), (both, backward_first)]:
        with pytest.raises(TypeError, match="with the fields"):
            layer(X, carry)


def test_a_reset_of_floats_is_true_where_it_is_not_zero():
    reset = np.resize(np.float32([0, 1, 0, 0, 0.5, -0.0, -2]), X.shape[:2])
    layer = build("nnx", "GRU", learn_initial_state=True)
    drop_in = jaxlstm.nnx.RNN(nnx.GRUCell(3, 8, **INITS, rngs=nnx.Rngs(0)))

    def calls(reset):
        return (
            jaxlstm.lstm(X, WEIGHTS, CARRY, reset=reset),
            jaxlstm.lstm_step(X[:, 0], WEIGHTS, CARRY, reset=reset[:, 1]),
            layer.step(CARRY.h, X[:, 0], reset[:, 1]),
            drop_in(X, reset=reset),
        )

    assert_equal(calls(reset), calls(reset != 0))


@pytest.mark.parametrize(
    "specs",
    [
        {"reset": P(None, "devices")},
        {"reset": P(None, "devices"), "mask": P("devices"), "x": P(None, "devices")},
        {"mask": P(None, "devices"), "seq_lengths": P("devices"), "x": P("devices")},
    ],
    ids=" ".join,
)
def test_masking_sharded_along_time(specs):
    steps = np.arange(24).reshape(4, 6)
    given = {
        "x": X,
        "reset": steps % 5 == 0,
        "mask": steps % 7 > 0,
        "seq_lengths": 6 - steps[0, :4],
    }
    run = jax.jit(lambda given: jaxlstm.lstm(**given, weights=WEIGHTS, reverse=True))
    expected = run(given)
    with jax.set_mesh(mesh()):
        actual = run({name: jax.device_put(a, specs.get(name, P())) for name, a in given.items()})
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        nnx.relu,
        jax.nn.hard_sigmoid,
        jax.nn.identity,
        functools.partial(nn.elu, alpha=0.3),
    ],
    ids=["tanh", "relu", "hard_sigmoid", "identity", "elu"],
)
def test_a_function_may_stand_for_an_activation(function):
    x_t, (c, h) = X[:, 0], CARRY
    i, f, g, o = np.split(
        x_t @ WEIGHTS.kernel + h @ WEIGHTS.recurrent_kernel + WEIGHTS.bias[None], 4, -1
    )
    expected = nn.sigmoid(o) * function(nn.sigmoid(f) * c + nn.sigmoid(i) * function(g))
    copied = cloudpickle.loads(cloudpickle.dumps(function))
    for given in [function, copied] + ["identity"] * (function is jax.nn.identity):
        activations = nn.sigmoid, given, given
        assert_close(jaxlstm.lstm_step(x_t, WEIGHTS, CARRY, activations=activations)[1], expected)


@both_frameworks
def test_each_layer_may_have_its_own_functions(framework):
    named = build(framework, "GRU", activations=[("sigmoid", "relu"), ("sigmoid", "identity")])
    functions = [(nn.sigmoid, nn.relu), (nn.sigmoid, jax.nn.identity)]
    assert_equal(build(framework, "GRU", activations=functions)(X), named(X))


def test_a_function_is_not_known_by_its_name():
    @jax.custom_jvp
    @functools.wraps(jax.nn.relu.fun)
    def straight_through(x):
        return jax.nn.relu.fun(x)

    straight_through.defjvp(lambda x, dx: (straight_through(*x), *dx))
    for function in [straight_through, jax.jit(functools.wraps(jnp.tanh)(lambda x: 2 * x))]:
        with pytest.raises(ValueError, match=r"`activations.1.` must be a name"):
            jaxlstm.lstm(X, WEIGHTS, activations=("sigmoid", function, "tanh"))


@pytest.mark.every_combination
@pytest.mark.parametrize(
    ("framework", "absent"), [("linen", ["flax.nnx", "jaxlstm.nnx"]), ("nnx", ["jaxlstm.linen"])]
)
def test_each_framework_s_layers_import_without_the_other_s(framework, absent):
    """`import flax` itself imports Linen, so only our layers for it can be absent."""
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import jaxlstm.{framework}"
    assert python("-c", f"{code}; print(jaxlstm.{framework}.RNN.__name__)").stdout == "RNN\n"


@both_cells
def test_pickle(kind):
    settings = {"activations": (nn.sigmoid, nn.relu, nn.tanh)[: 2 + (kind == "LSTM")]}
    layer = build("nnx", kind, **settings, weight_dropout_rate=0.5)  # its initialisers are closures
    assert_equal(pickle.loads(pickle.dumps(layer))(X), layer(X))
    module = getattr(jaxlstm.linen, kind)(8, **settings)
    assert pickle.loads(pickle.dumps(module)) == module


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(cloudpickle.dumps(a))])
def test_a_copy_of_a_drop_in(duplicate):
    layer = jaxlstm.nnx.RNN(nnx.LSTMCell(3, 8, **INITS, activation_fn=nn.relu, rngs=nnx.Rngs(0)))
    assert_equal(duplicate(layer)(X), layer(X))
    module = jaxlstm.linen.RNN(nn.GRUCell(8, **INITS))
    variables = module.init(KEY, X)
    assert_equal(duplicate(module).apply(variables, X), module.apply(variables, X))


def test_the_default_initialiser_has_no_batched_qr():
    """Several of those at once can wait forever for each other's threads."""
    module = jaxlstm.linen.LSTM(8, num_layers=2, bidirectional=True)
    init = jax.jit(jax.vmap(lambda key: module.init(key, X)))
    text = init.trace(jax.random.split(KEY, 5)).lower(lowering_platforms=("cpu",)).as_text()
    assert set(re.findall(r"lapack_sgeqrf.* : \(tensor<(\w+)>\)", text)) == {"32x8xf32"}


def test_the_default_initialiser_is_jax_s_under_vmap_too():
    keys, default = jax.random.split(KEY, 4), jaxlstm.linen.GRU(2).recurrent_kernel_init
    expected = jax.jit(jax.vmap(lambda key: jax.nn.initializers.orthogonal()(key, (2, 6))))(keys)
    draw = jax.jit(jax.vmap(lambda key: default(key, (2, 6))))
    assert_close(draw(keys), expected)
    assert jax.eval_shape(jax.vmap(draw), keys.reshape(2, 2)).shape == (2, 2, 2, 6)
    with jax.set_mesh(mesh()):
        sharded = draw(jax.device_put(keys, P("devices")))
    assert sharded.sharding.spec[0] == "devices"
    assert_close(sharded, expected)


def partitioned(flax):
    def init(key, shape, dtype):
        return jnp.ones(shape, dtype) * NORMAL(key, shape, dtype)  # which puts it on the mesh

    matrix = flax.with_partitioning(init, (None, "devices"))
    bias = flax.with_partitioning(init, ("devices",))
    return {"kernel_init": matrix, "recurrent_kernel_init": matrix, "bias_init": bias}


RECIPE = {"bidirectional": True, "per_gate_init": True, "forget_bias": 1.0}


@both_cells
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_nnx_partitioned_initialisers(kind, axis_type):
    def results(layer):
        return nnx.jit(nnx.value_and_grad(lambda layer: (layer(X) ** 2).sum()))(layer)

    plain = build("nnx", kind, **RECIPE)
    expected, served = results(plain), jaxlstm.nnx.quantize(plain)(X)
    with jax.set_mesh(mesh(axis_type)):
        layer = build("nnx", kind, **RECIPE, **partitioned(nnx))
        imported = type(layer).from_converted(plain._as_converted(), **partitioned(nnx))
        for direction in (layer.layer_0, imported.layer_0_reverse):
            assert direction.kernel.get_value().sharding.spec == P(None, "devices")
            assert direction.bias.get_value().sharding.spec == P("devices")
        assert_close(jax.tree.leaves(results(layer)), jax.tree.leaves(expected))
        assert_close(jaxlstm.nnx.quantize(layer)(X), served)


@both_cells
def test_linen_partitioned_initialisers(kind):
    plain = build("linen", kind, **RECIPE)
    layer = build("linen", kind, **RECIPE, **partitioned(nn))
    _, imported = type(layer).from_converted(plain._as_converted(), **partitioned(nn))
    for variables in (layer.variables, imported):
        specs = nn.get_partition_spec(variables)["params"]["layer_0_reverse"]
        assert (specs["kernel"], specs["bias"]) == (P(None, "devices"), P("devices"))
        assert_equal(nn.unbox(variables), plain.variables)
    assert_equal(layer(X), plain(X))


def test_bidirectional_says_what_to_do():
    module = nn.Bidirectional(jaxlstm.linen.GRU(8), jaxlstm.linen.GRU(8))
    for call in (
        nnx.Bidirectional(build("nnx"), build("nnx")),
        functools.partial(module.init, KEY),
    ):
        with pytest.raises(TypeError, match="Set `bidirectional=True`"):
            call(X)


@both_frameworks
@both_cells
def test_a_swapped_input_and_carry(framework, kind):
    layer = build(framework, kind)
    whole = layer.initialize_carry(4)
    for carry in (whole, whole[0]):
        with pytest.raises(TypeError, match=r"swapped.*`step` takes \(carry, x_t\)"):
            layer.step(X[:, 0], carry)
        with pytest.raises(TypeError, match="swapped"):
            layer(carry, X)
    weights = getattr(jaxlstm, f"{kind}Weights")(**layer._params()["layer_0"])
    with pytest.raises(TypeError, match="swapped"):
        getattr(jaxlstm, f"{kind.lower()}_step")(whole[0], weights, X[:, 0])


def test_explain_takes_a_layer():
    settings = {"bidirectional": [True, False]}
    layer = jaxlstm.nnx.LSTM(3, [8, 2], **settings, **INITS, rngs=nnx.Rngs(0))
    module, variables = jaxlstm.linen.LSTM.from_converted(layer._as_converted())
    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    for given in (layer, module, module.bind(variables)):
        found = jaxlstm.explain(x, given, seq_lengths=np.arange(4), platform="cpu")
        assert found.implementation == "simd, xla"
        first, second = found.reason.splitlines()
        assert first.startswith("layer_0 and layer_0_reverse on simd")
        assert second.startswith("layer_1 on xla: ")
        with pytest.raises(ValueError, match="`seq_lengths`"):
            jaxlstm.explain(x, given, seq_lengths=np.arange(3))
    assert jaxlstm.explain(x, jaxlstm.nnx.quantize(layer), platform="cpu").implementation == "simd"
    with pytest.raises(TypeError, match=r"`jaxlstm\.nnx\.quantize`"):
        jaxlstm.quantize(layer)


@pytest.mark.parametrize("show_repeated", [False, True])
def test_tabulate_prints_shapes(show_repeated):
    options = {"show_repeated": show_repeated, "console_kwargs": {"width": 300}}
    table = jaxlstm.linen.LSTM(8, num_layers=2).tabulate(KEY, X, **options)
    assert "function" not in table
    assert "[3,32]" in table
    assert "Total Parameters: 928" in table
