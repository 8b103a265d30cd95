"""The NNX and Linen layers."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import Backend, targets
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import assert_close, assert_equal

import jaxlstm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 3)).astype(np.float32)
LENGTHS = np.array([6, 0, 3, 1])
RESET = RNG.random((4, 6)) < 0.3
NONZERO = {"bias_init": jax.nn.initializers.normal(0.5)}


def make_nnx(kind="LSTM", **settings):
    layer = getattr(jaxlstm.nnx, kind)(3, 5, **NONZERO | settings, rngs=nnx.Rngs(0))
    return layer, nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def make_linen(kind="LSTM", **settings):
    module = getattr(jaxlstm.linen, kind)(5, **NONZERO | settings)
    variables = module.init(jax.random.key(0), X)
    return module.bind(variables, rngs={"dropout": jax.random.key(1)}), variables["params"]


@pytest.fixture(params=[make_nnx, make_linen], ids=["nnx", "linen"])
def make(request):
    """Gives a callable layer with D = 3 and H = 5, and its parameters."""
    return request.param


def by_hand(params, x, carry, **options):
    finals, is_gru = [], "recurrent_bias" in params["layer_0"]
    container = jaxlstm.GRUWeights if is_gru else jaxlstm.LSTMWeights
    for k, start in enumerate(carry):
        results = [
            oracle.layer(x, container(**params[name]), own, reverse=reverse, **options)
            for name, own, reverse in (
                [(f"layer_{k}", start[0], False), (f"layer_{k}_reverse", start[1], True)]
                if "layer_0_reverse" in params
                else [(f"layer_{k}", start, False)]
            )
        ]
        finals.append([final for final, _ in results])
        x = np.concatenate([y for _, y in results], axis=-1)
    return finals, x


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_values(make, bidirectional, implementation):
    layer, params = make(num_layers=2, bidirectional=bidirectional, implementation=implementation)
    zero = layer.initialize_carry(4)
    carry = jax.tree.map(lambda a: RNG.normal(size=a.shape).astype(a.dtype), zero)
    masking = {"seq_lengths": LENGTHS, "mask": np.roll(~RESET, 1), "reset": RESET}
    actual = layer(X, carry, **masking, return_carry=True)
    assert_close(actual, by_hand(params, X, carry, **masking))
    assert jax.tree.structure(actual[0]) == jax.tree.structure(zero)
    default = layer(X, return_carry=True)
    assert jax.tree.structure(default[0]) == jax.tree.structure(zero)
    assert_close(default, by_hand(params, X, zero))


def test_padding_does_not_leak_into_the_reverse_direction(make):
    layer, _ = make(num_layers=2, bidirectional=True)
    y = layer(np.where(np.arange(6)[:, None] < LENGTHS[:, None, None], X, np.nan), None, LENGTHS)
    for row, length in enumerate(LENGTHS):
        assert_close(y[row, :length], layer(X[row, :length]))
        assert not y[row, length:].any()


def test_both_directions_are_one_native_call(make):
    layer, _ = make(bidirectional=True)
    text = jax.jit(jax.grad(lambda x: layer(x).sum())).lower(X).as_text()
    assert [name.split("_")[-1] for name in targets(text)] == ["forward", "backward"]


def test_parameter_tree(make):
    """Checkpoints hold this tree, so it must never change."""
    _, params = make(num_layers=2, bidirectional=True, dropout_rate=0.1)
    bottom = {"kernel": (3, 20), "recurrent_kernel": (5, 20), "bias": (20,)}
    top = bottom | {"kernel": (10, 20)}
    assert jax.tree.map(np.shape, params) == {
        "layer_0": bottom,
        "layer_0_reverse": bottom,
        "layer_1": top,
        "layer_1_reverse": top,
    }
    assert not np.allclose(params["layer_0"]["kernel"], params["layer_0_reverse"]["kernel"])
    layer, params = make(use_bias=False)
    assert set(params["layer_0"]) == {"kernel", "recurrent_kernel"}
    assert_equal(layer(X), jaxlstm.lstm(X, jaxlstm.LSTMWeights(**params["layer_0"]))[1])


def test_gradients_agree_between_frameworks_and_implementations():
    settings = {"num_layers": 2, "bidirectional": True}
    layer, params = make_nnx(**settings)
    module = jaxlstm.linen.LSTM(5, **settings, implementation="xla")
    actual = nnx.jit(nnx.grad(lambda layer: (layer(X, None, LENGTHS) ** 2).sum()))(layer)
    expected = Backend("xla").run(
        jax.grad(lambda p: (module.apply({"params": p}, X, None, LENGTHS) ** 2).sum()), params
    )
    assert_close(nnx.to_pure_dict(actual), expected)


def test_steps_equal_a_sequence_when_closed_over_by_scan(make):
    layer, _ = make(num_layers=2, time_major=True)
    x, reset = X.swapaxes(0, 1), RESET.T
    carry = [tuple(entry) for entry in layer.initialize_carry((4,))]
    stepped = jax.lax.scan(lambda carry, inputs: layer.step(carry, *inputs), carry, (x, reset))
    assert_close(stepped, jax.jit(lambda x: layer(x, reset=reset, return_carry=True))(x))


def test_dropout_acts_between_layers_only(make):
    layer, _ = make(num_layers=2, dropout_rate=0.5)
    plain, _ = make(num_layers=2)
    carry, y = layer(X, return_carry=True)
    expected_carry, expected = plain(X, return_carry=True)
    assert_equal(layer(X, deterministic=True), expected)
    assert_equal(carry[0], expected_carry[0])
    assert np.all(y != 0)
    assert not np.allclose(y, expected)
    assert not np.allclose(y, layer(X))
    assert_equal(make(dropout_rate=0.5)[0](X), make()[0](X))


def test_nnx_eval_and_explicit_keys():
    layer, _ = make_nnx(num_layers=2, dropout_rate=0.5)
    keyed = jax.jit(lambda key: layer(X, rngs=nnx.Rngs(dropout=key)))
    assert not np.allclose(keyed(jax.random.key(0)), keyed(jax.random.key(1)))
    layer.eval()
    assert_equal(layer(X), layer(X, deterministic=True))


@pytest.mark.parametrize(
    ("settings", "given", "computed"),
    [
        ({}, jnp.bfloat16, jnp.float32),
        ({"dtype": jnp.bfloat16}, jnp.float32, jnp.bfloat16),
        ({"param_dtype": jnp.bfloat16}, jnp.bfloat16, jnp.bfloat16),
        ({"param_dtype": jnp.float16}, jnp.float32, jnp.float32),
    ],
)
def test_types(make, settings, given, computed):
    layer, params = make(**settings)
    assert all(a.dtype == settings.get("param_dtype", jnp.float32) for a in jax.tree.leaves(params))
    carry, y = layer(X.astype(given), return_carry=True)
    assert y.dtype == computed
    zero = layer.initialize_carry(4, given)
    assert jax.tree.map(jax.typeof, zero) == jax.tree.map(jax.typeof, carry)


def test_sharded_batch_on_an_explicit_mesh(make):
    layer, _ = make(num_layers=2, bidirectional=True)
    function = jax.jit(jax.grad(lambda x: (layer(x, None, LENGTHS) ** 2).sum()))
    expected = function(X)
    devices = min(jax.device_count(), 2)
    with jax.set_mesh(jax.make_mesh((devices,), ("d",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, P("d"))
        assert "all-gather" not in function.lower(x).compile().as_text()
        assert_close(function(x), expected)


def test_linen_layer_called_twice_shares_its_parameters():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            lstm = jaxlstm.linen.LSTM(5, 2)
            carry, _ = lstm(x[:, :-1], lstm.initialize_carry(4), return_carry=True)
            return lstm.step(carry, x[:, -1])[1], lstm(x)[:, -1]

    (stepped, whole), variables = Model().init_with_output(jax.random.key(0), X)
    assert_close(stepped, whole)
    assert set(variables["params"]["LSTM_0"]) == {"layer_0", "layer_1"}


@pytest.mark.parametrize(
    "settings",
    [
        {"num_layers": 0},
        {"num_layers": 1.5},
        {"dropout_rate": 1.0},
        {"bidirectional": "yes"},
        {"dtype": jnp.int32},
        {"param_dtype": "wide"},
        {"implementation": "fast"},
    ],
    ids=str,
)
def test_bad_settings_are_named(make, settings):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(settings))}` must"):
        make(**settings)


def test_bad_calls_are_named(make):
    layer, _ = make(num_layers=2)
    carry = layer.initialize_carry(4)
    with pytest.raises(ValueError, match=r"`initial_carry` must have one \(c, h\) for each layer"):
        layer(X, carry[0])
    with pytest.raises(ValueError, match=r"`carry.c` must have shape \(2, 5\)"):
        layer(X[:2], carry)
    with pytest.raises(ValueError, match=r"`x` must have size 3.*\(4, 6, 2\)"):
        layer(X[..., :2])
    with pytest.raises(TypeError, match=r"`x` must be float32.*int32"):
        layer(X.astype(np.int32))
    with pytest.raises(ValueError, match="`step` needs `bidirectional=False`"):
        make(bidirectional=True)[0].step(carry, X[:, 0])


@pytest.mark.parametrize("merge", ["sum", "separate"])
def test_merges(make, merge):
    layer, params = make(num_layers=2, bidirectional=True, merge=merge)
    y, zero = X, (np.zeros((4, 5)),) * 2
    for k in range(2):
        weights = (jaxlstm.LSTMWeights(**params[f"layer_{k}{end}"]) for end in ("", "_reverse"))
        pair = [
            oracle.layer(y, w, zero, reverse=bool(i), seq_lengths=LENGTHS)[1]
            for i, w in enumerate(weights)
        ]
        y = sum(pair) if merge == "sum" else np.concatenate(pair, axis=-1)
    assert_close(layer(X, seq_lengths=LENGTHS), y if merge == "sum" else pair)


@pytest.mark.parametrize("projection", [None, 2])
def test_the_whole_cell_in_reverse(make, projection):
    cell = {"activations": ("hard_sigmoid", ("elu", 0.5), "softsign"), "cell_clip": 0.4}
    layer, params = make(
        reverse=True,
        use_peepholes=True,
        peephole_init=NONZERO["bias_init"],
        projection_features=projection,
        **cell,
    )
    weights, (zero,) = jaxlstm.LSTMWeights(**params["layer_0"]), layer.initialize_carry(4)
    expected = oracle.layer(X, weights, zero, reverse=True, seq_lengths=LENGTHS, **cell)
    assert_close(layer(X, seq_lengths=LENGTHS, return_carry=True), expected)
    assert (weights.projection is None) == (projection is None)


def test_checkpoint_every_saves_less_for_the_same_gradient(make):
    x, sizes, gradients = X.repeat(8, axis=1), [], []
    for every in (None, 8):
        layer, _ = make(checkpoint_every=every)
        y, pull_back = jax.vjp(layer.__call__, x)
        sizes.append(sum(leaf.size for leaf in jax.tree.leaves(pull_back)))
        gradients.append(pull_back(y))
    assert sizes[1] < sizes[0] / 2
    assert_close(*gradients)


def test_gru_values_and_parameter_tree(make):
    layer, params = make("GRU", num_layers=2, bidirectional=True)
    bottom = {
        "kernel": (3, 15),
        "recurrent_kernel": (5, 15),
        "bias": (15,),
        "recurrent_bias": (15,),
    }
    own = {"layer_0": bottom, "layer_1": bottom | {"kernel": (10, 15)}}
    assert jax.tree.map(np.shape, params) == own | {f"{k}_reverse": v for k, v in own.items()}
    zero = layer.initialize_carry(4)
    assert jax.tree.map(np.shape, zero) == (((4, 5), (4, 5)),) * 2
    carry = jax.tree.map(lambda a: RNG.normal(size=a.shape).astype(a.dtype), zero)
    masking = {"seq_lengths": LENGTHS, "mask": np.roll(~RESET, 1), "reset": RESET}
    program = jax.jit(lambda x: layer(x, carry, **masking, return_carry=True)).lower(X)
    assert [name.split("_", 1)[1] for name in targets(program.as_text())] == ["gru_inference"] * 2
    assert_close(program.compile()(X), by_hand(params, X, carry, **masking))
    with pytest.raises(ValueError, match="`initial_carry` must have one h for each layer"):
        make("GRU")[0](X, zero[0])


@pytest.mark.parametrize("reset_after", [True, False])
def test_gru_steps_equal_a_sequence(make, reset_after):
    layer, params = make("GRU", time_major=True, dtype=jnp.bfloat16, reset_after=reset_after)
    assert ("recurrent_bias" in params["layer_0"]) == reset_after
    x, reset, zero = X.swapaxes(0, 1), RESET.T, layer.initialize_carry(4)
    stepped = jax.lax.scan(lambda carry, inputs: layer.step(carry, *inputs), zero, (x, reset))
    weights = jaxlstm.GRUWeights(**{"recurrent_bias": np.zeros(15), **params["layer_0"]})
    options = {"time_major": True, "reset": reset, "reset_after": reset_after}
    assert_close(stepped, oracle.layer(x, weights, zero[0], **options), jnp.bfloat16)
