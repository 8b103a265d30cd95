"""The readers of whole models, each against its own framework: PyTorch, Keras, Flax and Haiku."""

import copy
import functools

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import nnx
from onnx_models import run_runtime
from oracle import assert_close, assert_equal
from sources import QuickLayers, X, layer_of, random_like, run, run_torch, sequential
from torch.nn.utils import parametrizations, prune

import jaxlstm
from jaxlstm import convert

NORMAL = jax.nn.initializers.normal(0.5)

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.fixture
def layers(keras):
    return QuickLayers(keras)


@pytest.mark.parametrize("batch_first", backends.sample([False, True], False))
def test_a_torch_module_gives_its_layout_and_dropout(batch_first):
    rnn = torch.nn.GRU(3, 5, num_layers=2, dropout=0.5, batch_first=batch_first)
    model = torch.nn.ModuleDict({"rnn": rnn, "head": torch.nn.Linear(5, 2)})
    training = jaxlstm.nnx.GRU.from_torch(model)
    assert not np.array_equal(training(X), training(X))
    expected = run_torch(model.eval().rnn)
    layer = jaxlstm.nnx.GRU.from_torch(model)
    module, variables = jaxlstm.linen.GRU.from_torch(model, "rnn")
    assert_close((layer(X), module.apply(variables, X)), (expected, expected))
    layer.train()
    assert not np.allclose(layer(X), expected, atol=1e-3)


REPARAMETRISE = {
    "older weight_norm": lambda rnn: torch.nn.utils.weight_norm(rnn, "weight_hh_l0"),
    "weight_norm of the whole": lambda rnn: torch.nn.utils.weight_norm(rnn, "weight_ih_l0", None),
    "pruning": lambda rnn: prune.l1_unstructured(rnn, "weight_hh_l0", 0.5),
    "weight_norm": lambda rnn: parametrizations.weight_norm(rnn, "weight_hh_l0"),
    "spectral_norm": lambda rnn: parametrizations.spectral_norm(rnn, "weight_hh_l0"),
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("kind", REPARAMETRISE)
def test_parametrised_torch_weights(kind):
    rnn = torch.nn.LSTM(3, 5, batch_first=True)
    REPARAMETRISE[kind](rnn)
    rnn.eval()
    for parameter in rnn.parameters():  # as an optimiser would, with no call after it
        parameter.data += 0.1
    checkpoint = {"epoch": 3, "state_dict": copy.deepcopy(rnn.state_dict(prefix="rnn."))}
    y = jaxlstm.nnx.LSTM.from_torch(rnn)(X)
    assert_close(y, run_torch(rnn))
    if kind in ("weight_norm", "spectral_norm"):
        with pytest.raises(ValueError, match=r"parametrised weight.* pass the module"):
            convert.from_torch(checkpoint, "rnn.")
    else:
        assert_close(jaxlstm.nnx.LSTM.from_torch(checkpoint, "rnn.", time_major=False)(X), y)


def test_torch_modules_that_need_a_word():
    class Doubled(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(2 * x)

    two = torch.nn.ModuleDict({"a": torch.nn.LSTM(3, 5, 2), "b": torch.nn.GRUCell(5, 4)})
    listing = (
        r"prefix='a.': an LSTM from 3 features to 5 units, 2 layers deep\n.*'b.': a GRU from 5"
    )
    for source in two, two.state_dict():
        with pytest.raises(ValueError, match=listing):
            convert.from_torch(source)
    with pytest.raises(TypeError, match="Doubled with a `forward` of its own"):
        convert.from_torch(Doubled(3, 5))


def test_states_go_to_and_from_torch():
    rnn = torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True)
    h, c = torch.randn(2, 4, 4, 5)
    with torch.no_grad():
        y, state = rnn(torch.from_numpy(X), (h, c))
    layer = jaxlstm.nnx.LSTM.from_torch(rnn)
    carry, ours = layer(X, convert.to_carry(layer, h, c), return_carry=True)
    assert_close((ours, convert.from_carry(layer, carry)), (y.numpy(), [a.numpy() for a in state]))
    assert_equal(convert.to_carry(layer, list(h), list(c)), convert.to_carry(layer, h, c))
    with pytest.raises(TypeError, match="`c` is missing"):
        convert.to_carry(layer, h)
    with pytest.raises(ValueError, match=r"`c` must have an entry .* \[5, 5, 5, 5\] units"):
        convert.to_carry(layer, h, c[:2])
    with pytest.raises(ValueError, match="one batch shape"):
        convert.to_carry(layer, h, c[0])
    with pytest.raises(ValueError, match="`carry` must be this layer's"):
        convert.from_carry(layer, carry[0])


STACKS = {
    "plain, then bidirectional": lambda k: [k.LSTM(4), k.Dropout(0.5), k.Bidirectional(k.LSTM(4))],
    "summed, with D = H": lambda k: [k.Bidirectional(k.LSTM(3), "sum") for _ in range(2)],
    "go_backwards": lambda k: [
        k.GRU(4, go_backwards=True),
        k.Bidirectional(k.GRU(2)),
        k.GRU(5, reset_after=False),
    ],
    "go_backwards twice": lambda k: [k.LSTM(4, go_backwards=True) for _ in range(2)],
    "activations": lambda k: [
        k.LSTM(4, activation="leaky_relu", recurrent_activation="hard_sigmoid"),
        k.LSTM(2, activation=k.LeakyReLU(0.1), use_bias=False),
    ],
    "merges": lambda k: [k.Bidirectional(k.GRU(4), mode) for mode in ("mul", "ave")],
    "stacked cells": lambda k: [k.RNN([k.LSTMCell(4), k.LSTMCell(2, activation=None)])],
    "own backward layer": lambda k: [
        k.Bidirectional(k.LSTM(4, go_backwards=True), backward_layer=k.LSTM(2, activation="relu"))
    ],
}


@pytest.mark.parametrize("name", backends.sample(STACKS, *list(STACKS)[:3], "activations"))
def test_keras_models(keras, layers, name):
    model = sequential(keras, STACKS[name](layers))
    expected, converted = jax.jit(model)(X), convert.from_keras(model)
    assert_close(run(converted), expected)
    assert_close(run_runtime(convert.to_onnx(converted), x=X), expected)


def test_an_irregular_model_keeps_its_structure_and_can_be_quantised(keras, layers):
    converted = convert.from_keras(sequential(keras, [layers.Bidirectional(layers.GRU(4), "mul")]))
    with pytest.raises(TypeError, match=r"\['bidirectional'\] cannot be set"):
        layer_of(converted, bidirectional=False)
    layer = layer_of(converted)
    assert 0 < abs(jaxlstm.nnx.quantize(layer)(X) - layer(X)).max() < 0.02


@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
@pytest.mark.parametrize("is_off", backends.sample([True, False], True))
def test_the_last_output_and_dropout_of_an_irregular_model(keras, layers, is_off):
    first = layers.GRU(4)
    last = layers.Bidirectional(layers.GRU(2, return_sequences=False), "ave")
    converted = convert.from_keras(sequential(keras, [first, last]))
    mask, lengths = np.random.default_rng(0).random((4, 6)) < 0.7, np.array([6, 4, 0, 5])
    is_live = mask & (np.arange(6) < lengths[:, None])
    expected = jax.jit(lambda: last(first(X, mask=is_live), mask=is_live))()
    module, variables = jaxlstm.linen.GRU.from_converted(converted, dropout_rate=0.5)
    layer = layer_of(converted, dropout_rate=0.5, rngs=nnx.Rngs(0))
    options = {"mask": mask, "seq_lengths": lengths, "return_sequences": False}

    @jax.jit
    def outputs(key):
        calls = [
            functools.partial(layer, rngs=nnx.Rngs(key)),
            functools.partial(module.apply, variables, rngs=key),
        ]
        return [call(X, **options, deterministic=is_off) for call in calls]

    for y in outputs(jax.random.key(0)):
        if is_off:
            assert_close(y, expected)
        else:
            assert not np.allclose(y, expected, atol=1e-3)


@backends.stress_only
def test_keras_s_mixed_precision(keras, layers):
    model = sequential(keras, [layers.LSTM(4, dtype="mixed_bfloat16")])
    assert jax.eval_shape(lambda: layer_of(convert.from_keras(model))(X)).dtype == jnp.bfloat16


def test_a_saved_keras_model_and_its_bare_weights(keras, layers, tmp_path):
    inputs = keras.Input((None, 3))
    y = layers.LSTM(2)(layers.Dropout(0.1)(layers.Bidirectional(layers.LSTM(4))(inputs)))
    model = keras.Model(inputs, y)
    model.set_weights(random_like(model.get_weights()))
    model.save(tmp_path / "model.keras")
    converted = convert.from_keras(keras.models.load_model(tmp_path / "model.keras"))
    assert_close(run(converted), jax.jit(model)(X))
    for other in model.get_weights(), [model.layers[1], model.layers[3]]:
        assert_equal(convert.from_keras(other).params, converted.params)
        assert convert.from_keras(other).settings == converted.settings


@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
def test_keras_models_that_need_a_word(keras, layers):
    class Doubled(keras.layers.LSTM):
        def call(self, sequences):
            return super().call(2 * sequences)

    def functional(build):
        inputs = keras.Input((None, 3))
        return keras.Model(inputs, build(inputs))

    def encoder_and_decoder(x):
        y, *state = layers.LSTM(4, return_state=True)(x)
        return layers.LSTM(4)(y, initial_state=state)

    normed = [layers.LSTM(4), layers.LayerNormalization(name="norm"), layers.LSTM(2, name="top")]
    for source, message in [
        (sequential(keras, normed), r"but norm(.|\n)*get_layer\('top'\): an LSTM from 4 .* to 2"),
        (functional(lambda x: layers.LSTM(3)(x) + layers.LSTM(3)(x)), "does not read"),
        (functional(encoder_and_decoder), "computes the initial state"),
        (sequential(keras, [layers.LSTM(4, activation="gelu")]), "`activation` of .* is 'gelu'"),
        (sequential(keras, [layers.Identity()]), "has no recurrent layer"),
        (layers.LSTM(4), "has no weights"),
        (layers.SimpleRNN(4), "is a SimpleRNN"),
        (Doubled(4), "overrides `LSTM.call`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            convert.from_keras(source)


CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell"]


@pytest.mark.parametrize("kind", backends.sample(CELLS, "LSTMCell"))
def test_nnx(kind):
    def rnn(width, **settings):
        inits = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], jax.nn.initializers.zeros)
        cell = getattr(nnx, kind)(width, 5, **inits, **settings, rngs=nnx.Rngs(0))
        params = nnx.state(cell, nnx.Param)
        nnx.update(cell, jax.tree.map(lambda a: a * (1 + len(settings) / 2), random_like(params)))
        return nnx.RNN(cell)

    first = nnx.nn.recurrent.Bidirectional(rnn(3), rnn(3, activation_fn=nnx.soft_sign))
    second = rnn(10)
    expected = nnx.jit(lambda first, second: second(first(X)))(first, second)
    assert_close(run(convert.from_flax([first, second])), expected)
    saved = nnx.state(second, nnx.Param)
    assert_equal(convert.from_flax(saved).params, convert.from_flax(second.cell).params)


@pytest.mark.parametrize("kind", backends.sample(CELLS, "GRUCell"))
def test_linen(kind):
    both = [nn.RNN(getattr(nn, kind)(5)) for _ in range(2)]
    module = nn.Bidirectional(*both, merge_fn=jnp.add, time_major=True)
    variables = random_like(jax.eval_shape(module.init, jax.random.key(0), X))
    converted = convert.from_flax(module, variables)
    assert_close(run(converted), jax.jit(module.apply)(variables, X))
    assert_equal(convert.from_flax(variables).params, converted.params)


def test_flax_sources_that_are_refused():
    cell = nn.GRUCell(5)
    variables = random_like(jax.eval_shape(nn.RNN(cell).init, jax.random.key(0), X))
    params = variables["params"]["cell"]
    for arguments, message in [
        ((nn.RNN(cell),), "has no parameters. Pass `variables`"),
        ((nn.RNN(cell, reverse=True), variables), "`keep_order=True`"),
        ((nn.RNN(nn.GRUCell(5, carry_init=NORMAL)), variables), "initial carry of its own"),
        ((nn.RNN(nn.SimpleCell(5)), variables), "is a SimpleCell"),
        (({"a": params, "b": params},), r"source\['b'\]: a GRU from 3 features to 5 units"),
        ((params | {"norm": {"scale": X}},), r"no part of an LSTM or GRU: \['norm'\]"),
        ((nn.Dense(3),), "holds a Dense"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            convert.from_flax(*arguments)


@pytest.mark.parametrize("kind", backends.sample(["LSTM", "GRU"], "LSTM"))
def test_haiku(kind):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.DeepRNN([getattr(hk, kind)(units) for units in (5, 2)])
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)

    params = random_like(jax.eval_shape(model.init, jax.random.key(0), X))
    before, names = jax.tree.map(np.copy, params), [kind.lower(), f"{kind.lower()}_1"]
    layer = layer_of(convert.from_haiku(params, names), time_major=False)
    carry, y = jax.jit(lambda x: layer(x, return_carry=True))(X)
    expected, states = jax.jit(model.apply)(before, X)
    if kind == "LSTM":
        states = [state.hidden for state in states], [state.cell for state in states]
    assert_close((y, convert.from_carry(layer, carry)), (expected, states))
    assert_equal(params, before)
    with pytest.raises(ValueError, match=f"name='{names[1]}': an? {kind} from 5 features to 2"):
        convert.from_haiku(params)
