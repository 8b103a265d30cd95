"""The converters for PyTorch, Gluon and Keras, against PyTorch and Keras themselves."""

import re
import subprocess
import sys
import types

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx
from oracle import assert_close, assert_equal

import jaxlstm
from jaxlstm import convert

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)
LENGTHS = np.array([6, 2, 3, 1])
VALID = np.arange(6) < LENGTHS[:, None]
FULL = {"num_layers": 2, "bidirectional": True, "proj_size": 2}
NORMAL = jax.nn.initializers.normal(0.5)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


def torch_lstm(**settings):
    torch.manual_seed(0)
    return torch.nn.LSTM(3, 5, batch_first=True, **settings)


def run_torch(model):
    """(c, h, y) on the ragged batch, with the states as [layers * directions, B, H]."""
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(torch.from_numpy(X), LENGTHS, True, enforce_sorted=False)
    with torch.no_grad():
        y, (h, c) = model(packed)
    return c.numpy(), h.numpy(), rnn.pad_packed_sequence(y, True)[0].numpy()


def run(layer):
    carry, y = jax.jit(lambda x: layer(x, seq_lengths=LENGTHS, return_carry=True))(X)
    states = jax.tree.leaves(carry)
    return np.stack(states[::2]), np.stack(states[1::2]), y


def params_of(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def bound(module_and_variables):
    module, variables = module_and_variables
    return module.bind(variables)


@pytest.mark.parametrize("settings", [{}, {"num_layers": 3, "bias": False}, FULL], ids=str)
def test_torch_both_ways(settings):
    model = torch_lstm(**settings)
    expected, state_dict = run_torch(model), model.state_dict()
    for layer in (
        jaxlstm.nnx.LSTM.from_torch(state_dict, time_major=False),
        bound(jaxlstm.linen.LSTM.from_torch(state_dict, time_major=False)),
    ):
        assert_close(run(layer), expected)
        other = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(3, 5, batch_first=True, **settings)})
        arrays = convert.to_torch(layer, "rnn.")
        other.load_state_dict({key: torch.from_numpy(a) for key, a in arrays.items()})
        assert_close(run_torch(other.rnn), expected)


def test_torch_cell():
    cell = torch.nn.LSTMCell(3, 5)
    layer = jaxlstm.nnx.LSTM.from_torch(cell.state_dict())
    h, c = (a.detach().numpy() for a in cell(torch.from_numpy(X[:, 0])))
    assert_close(layer.step(layer.initialize_carry(4), X[:, 0]), ((c, h), h))


def test_prefix_and_safetensors(tmp_path):
    parts = {"rnn": torch_lstm(num_layers=2, bidirectional=True), "head": torch.nn.Linear(5, 2)}
    model = torch.nn.ModuleDict(parts | {"rnn2": torch.nn.GRU(3, 5)})
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model")
    arrays = safetensors.numpy.load_file(tmp_path / "model")
    layer = jaxlstm.nnx.LSTM.from_torch(arrays, "rnn.", time_major=False)
    assert_close(run(layer), run_torch(model.rnn))
    for prefix in ("", "rnn", "head."):
        with pytest.raises(ValueError, match=re.escape("would match: ['rnn.', 'rnn2.']")):
            convert.from_torch(arrays, prefix)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_torch_types(dtype):
    """From the parameters themselves, which require gradients."""
    model = torch_lstm().to(getattr(torch, dtype))
    converted = convert.from_torch(dict(model.named_parameters()))
    layer = jaxlstm.nnx.LSTM.from_converted(converted, time_major=False)
    stored = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    assert {a.dtype for a in jax.tree.leaves(params_of(layer))} == {stored}
    wide = jaxlstm.nnx.LSTM.from_converted(converted, param_dtype=jnp.float32, time_major=False)
    assert_close(run(wide), run_torch(model.float()))
    back = torch.from_numpy(convert.to_torch(layer)["weight_hh_l0"])
    assert torch.equal(back.float(), model.weight_hh_l0)


def test_nothing_is_shared_with_the_source():
    model = torch_lstm(**FULL)
    converted = convert.from_torch(model.state_dict())
    before = jax.tree.map(np.copy, converted.params)
    for array in [*model.state_dict().values(), *convert.to_torch(converted).values()]:
        array *= 2
    assert_equal(converted.params, before)


def test_a_converted_layer_is_like_any_other():
    state_dict = torch_lstm(num_layers=2).state_dict()
    settings = {"dropout_rate": 0.5, "time_major": False}
    layer = jaxlstm.nnx.LSTM.from_torch(state_dict, **settings, rngs=nnx.Rngs(0))
    fresh = jaxlstm.nnx.LSTM(3, 5, num_layers=2, **settings, rngs=nnx.Rngs(0))
    assert nnx.graphdef(layer) == nnx.graphdef(fresh)
    assert not np.array_equal(layer(X), layer(X))
    with pytest.raises(ValueError, match="`rngs`"):
        jaxlstm.nnx.LSTM.from_torch(state_dict, **settings)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_settings_must_fit_the_weights(kind):
    layer, state_dict = getattr(jaxlstm, kind).LSTM, torch_lstm(**FULL).state_dict()
    for settings, name in [
        ({"num_layers": 1}, "layer_1"),
        ({"merge": "sum"}, "layer_1"),
        ({"use_bias": False}, "layer_0"),
    ]:
        with pytest.raises(ValueError, match=f"do not fit the weights.*`{name}` would be"):
            layer.from_torch(state_dict, **settings, time_major=False)
    with pytest.raises(TypeError, match="`converted` must come from a reader"):
        layer.from_converted(state_dict)


def test_each_missing_key_and_wrong_shape_is_named():
    state_dict = torch_lstm(**FULL).state_dict(prefix="rnn.")
    for key, value in state_dict.items():
        for faulty in [
            {k: v for k, v in state_dict.items() if k != key},
            state_dict | {key: value[1:]},
            state_dict | {key: value[None]},
            state_dict | {key: value.long()},
        ]:
            with pytest.raises((ValueError, TypeError), match=f"`{key}`"):
                convert.from_torch(faulty, "rnn.")


def test_torch_errors():
    lstm = torch_lstm(num_layers=3).state_dict()
    for state_dict, error, message in [
        (torch.nn.RNNCell(3, 4).state_dict(), ValueError, "`weight_hh`.* of a plain RNN"),
        ({k: v for k, v in lstm.items() if "l1" not in k}, ValueError, "no `weight_ih_l1`"),
        (lstm | {"norm.weight": X}, ValueError, r"no part of an LSTM or GRU: \['norm.weight'\]"),
        ({"loss": 1.5, "epoch": 3}, ValueError, r"No key ends like .*\['loss', 'epoch'\]"),
        ({"model": lstm, "ema": lstm}, ValueError, r"several models.* checkpoint\['model'\]"),
        ("model.pt", TypeError, "but is a str. Read a file with `torch.load`"),
        (torch.nn.Linear(3, 4), ValueError, "The Linear holds no torch.nn.LSTM"),
    ]:
        with pytest.raises(error, match=message):
            convert.from_torch(state_dict)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_peepholes": True},
        {"cell_clip": 3.0},
        {"activations": ("sigmoid", "relu", "tanh")},
        {"reverse": True},
        {"merge": "sum", "bidirectional": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_torch_lacks_is_refused(settings):
    layer = jaxlstm.nnx.LSTM(3, 5, **settings, recurrent_kernel_init=NORMAL, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=f"nothing like `{next(iter(settings))}="):
        convert.to_torch(layer)


def test_to_torch_needs_a_layer_with_weights():
    with pytest.raises(ValueError, match="bind"):
        convert.to_torch(jaxlstm.linen.LSTM(5))
    with pytest.raises(TypeError, match="`layer` must be"):
        convert.to_torch({})


def test_gluon():
    """MXNet does not run on NumPy 2. Its layout is PyTorch's, under other names."""
    model, params = torch_lstm(**FULL), {"dense0_weight": X}
    for key, value in model.state_dict().items():
        kind, source, layer, *backward = key.split("_")
        name = f"lstm0_{'r' if backward else 'l'}{layer[1:]}_{'2'.join(source)}_{kind}"
        array = types.SimpleNamespace(asnumpy=value.numpy)
        parameter = types.SimpleNamespace(list_data=lambda array=array: [array])
        params[name] = [value.numpy(), array, parameter][len(params) % 3]
    assert {"lstm0_l0_i2h_weight", "lstm0_r1_h2h_bias", "lstm0_l1_h2r_weight"} < params.keys()
    layer = jaxlstm.nnx.LSTM.from_converted(convert.from_gluon(params, "lstm0_"), time_major=False)
    assert_close(run(layer), run_torch(model))

    cell = {key[9:]: value for key, value in params.items() if key.startswith("lstm0_l0_")}
    assert_equal(convert.from_gluon(cell).params, params_of(layer)["layer_0"])
    with pytest.raises(ValueError, match=re.escape("would match: ['lstm0_']")):
        convert.from_gluon(params)
    del params["lstm0_r0_h2h_bias"]
    with pytest.raises(ValueError, match="no `lstm0_r0_h2h_bias`"):
        convert.from_gluon(params, "lstm0_")


# Keras warns that it does not hand the mask on. Each layer is given it here.
@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
@pytest.mark.parametrize(
    ("depth", "merge", "theirs", "ours"),
    [
        (2, None, {}, {}),
        (2, "concat", {}, {}),
        (2, "sum", {"use_bias": False}, {}),
        (1, "separate", {}, {}),
        (
            1,
            None,
            {"recurrent_activation": "hard_sigmoid", "activation": "relu", "go_backwards": True},
            {"activations": (("hard_sigmoid", 1 / 6), "relu", "relu"), "reverse": True},
        ),
    ],
)
def test_keras(keras, lenient, depth, merge, theirs, ours):
    def make():
        inits = dict.fromkeys(["bias_initializer", "recurrent_initializer"], "glorot_uniform")
        lstm = keras.layers.LSTM(5, return_sequences=True, return_state=True, **inits, **theirs)
        mode = None if merge == "separate" else merge
        return keras.layers.Bidirectional(lstm, mode) if merge else lstm

    y, states, weights = X, [], []
    for layer in (make() for _ in range(depth)):
        results = layer(y, mask=VALID)
        y, rest = (results[:2], results[2:]) if merge == "separate" else (results[0], results[1:])
        states += rest
        weights += layer.weights if merge else layer.get_weights()
    if "go_backwards" in theirs:
        y = y[:, ::-1]
    converted = convert.from_keras(weights, merge=merge or "concat")
    expected = np.stack(states[1::2]), np.stack(states[::2]), np.where(VALID[..., None], y, 0)
    c, h, y = run(jaxlstm.nnx.LSTM.from_converted(converted, **ours))
    assert_close((c, h, np.asarray(y)), expected)


def test_keras_errors(keras, lenient):
    def weights(layer, width=3):
        layer.build((None, None, width))
        return layer.get_weights()

    layers, quick = keras.layers, {"recurrent_initializer": "zeros"}
    first, square = weights(layers.LSTM(5, **quick)), weights(layers.LSTM(5, **quick), 5)
    for given, options, message in [
        (weights(layers.SimpleRNN(4, **quick)), {}, r"`weights\[1\]`.* weights of a plain RNN"),
        (
            first + weights(layers.GRU(5, **quick), 5),
            {},
            r"an LSTM and `weights\[3\]` that of a GRU",
        ),
        (first + weights(layers.LSTM(4, **quick), 6), {}, r"`weights\[3\]` reads 6 features"),
        ([*first[:2], np.tile(first[2], 2)], {}, "8H entries.* CuDNNLSTM.*`load_weights`"),
        (first * 2 + square, {}, r"unit by unit.*=\(True, False\), merge=.sum"),
        (first + weights(layers.Dense(2), 5), {}, r"`weights\[4\]` must be a matrix"),
        (first + square[:2], {}, r"no bias after `weights\[4\]`"),
        ([*first[:2], first[2][1:]], {}, r"`weights\[2\]` must have shape \(20,\)"),
        (first, {"bidirectional": True}, "two directions for each bidirectional layer"),
        (square * 2, {}, r"several models(.|\n)*=\(False, False\)(.|\n)*=\(True,\)"),
        (square * 4, {}, r'several models(.|\n)*=\(True, True\), merge="sum"'),
        (first + square * 2, {}, r"several models(.|\n)*=\(False, True\)"),
        (first + square * 2, {"bidirectional": (True, True)}, "but holds 3"),
        (first, {"bidirectional": ()}, "but holds 1"),
        (first * 2, {"merge": "ave"}, "`merge`.* 'ave'"),
        (layers.LSTM(5).get_weights(), {}, "`weights` is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_keras(given, **options)
    with pytest.raises(TypeError, match="load_model"):
        convert.from_keras("model.keras")
    assert list(convert.from_keras(square * 2, bidirectional=False).params)[1] == "layer_1"
    assert list(convert.from_keras(square * 2, bidirectional=True).params)[1] == "layer_0_reverse"
    mixed = convert.from_keras(first + square * 2, bidirectional=[False, True])
    assert list(mixed.params) == ["layer_0", "layer_1", "layer_1_reverse"]


def run_gru(layer):
    carry, y = jax.jit(lambda x: layer(x, seq_lengths=LENGTHS, return_carry=True))(X)
    return np.stack(jax.tree.leaves(carry)), y


def run_torch_gru(model):
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(torch.from_numpy(X), LENGTHS, True, enforce_sorted=False)
    with torch.no_grad():
        y, h = model(packed)
    return h.numpy(), rnn.pad_packed_sequence(y, True)[0].numpy()


@pytest.mark.parametrize(
    "settings", [{"bias": False}, {"num_layers": 2, "bidirectional": True}], ids=str
)
def test_torch_gru_both_ways(settings):
    model = torch.nn.GRU(3, 5, batch_first=True, **settings)
    state_dict = model.state_dict()
    for layer in (
        jaxlstm.nnx.GRU.from_torch(state_dict, time_major=False),
        bound(jaxlstm.linen.GRU.from_torch(state_dict, time_major=False)),
    ):
        assert_close(run_gru(layer), run_torch_gru(model))
        assert_equal(convert.to_torch(layer), {key: a.numpy() for key, a in state_dict.items()})


def test_gluon_gru_and_lone_cells():
    cell = torch.nn.GRUCell(3, 5)
    named = {f"{'2'.join(key[-2:])}_{key[:-3]}": value for key, value in cell.state_dict().items()}
    assert "i2h_weight" in named
    expected = cell(torch.from_numpy(X[:, 0])).detach().numpy()
    for prefix in ("decoder0_", "model1_"):  # whose ends read like a direction and a layer
        prefixed = {prefix + key: value for key, value in named.items()}
        assert_equal(convert.from_gluon(prefixed, prefix).params, convert.from_gluon(named).params)
        with pytest.raises(ValueError, match=f"prefix='{prefix}': a GRU from 3 features to 5"):
            convert.from_gluon(prefixed)
    for converted in convert.from_torch(cell), convert.from_gluon(named):
        layer = jaxlstm.nnx.GRU.from_converted(converted)
        assert_close(layer.step(layer.initialize_carry(4), X[:, 0]), (expected, expected))


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_layer_refuses_the_other_cell_s_weights(kind):
    with pytest.raises(ValueError, match="weights of a GRU, and this layer is an LSTM"):
        getattr(jaxlstm, kind).LSTM.from_torch(torch.nn.GRU(3, 4).state_dict())
    with pytest.raises(ValueError, match="weights of an LSTM, and this layer is a GRU"):
        getattr(jaxlstm, kind).GRU.from_torch(torch_lstm().state_dict())


@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
@pytest.mark.parametrize(
    ("bidirectional", "settings"),
    [(True, {}), (False, {"reset_after": False}), (False, {"use_bias": False})],
    ids=str,
)
def test_keras_gru(keras, lenient, bidirectional, settings):
    inits = dict.fromkeys(["bias_initializer", "recurrent_initializer"], "glorot_uniform")
    gru = keras.layers.GRU(5, return_sequences=True, return_state=True, **inits, **settings)
    theirs = keras.layers.Bidirectional(gru) if bidirectional else gru
    y, *states = theirs(X, mask=VALID)
    converted = convert.from_keras(theirs.get_weights())
    unset = dict.fromkeys(converted.unset, True)
    assert list(unset) == ["reset_after"] * ("use_bias" in settings)
    layer = jaxlstm.nnx.GRU.from_converted(converted, **unset)
    assert_close(run_gru(layer), (np.stack(states), np.where(VALID[..., None], y, 0)))
    if "reset_after" in settings:
        with pytest.raises(ValueError, match="PyTorch's GRU has nothing like `reset_after=False`"):
            convert.to_torch(layer)


def test_a_keras_gru_s_bias_is_told_from_a_kernel_of_two_rows():
    def read(*shapes, **options):
        arrays = [np.ones(shape, np.float32) for shape in shapes]
        settings = convert.from_keras(arrays, **options).settings
        return settings["use_bias"], settings["bidirectional"], settings["num_layers"]

    assert read(*[(2, 15), (5, 15)] * 2) == (False, True, 1)
    assert read(*[(2, 15), (5, 15), (2, 15)] * 2) == (True, True, 1)
    either = (3, 6), *[(2, 6)] * 5
    with pytest.raises(ValueError, match=r"layers with biases(.|\n)*layers without biases"):
        read(*either, bidirectional=False)
    assert read(*either, bidirectional=[False] * 2) == (True, False, 2)
    assert read(*either, bidirectional=[False] * 3) == (False, False, 3)


@pytest.mark.parametrize("backward_units", backends.sample([4, 2], 2))
def test_the_arrays_of_a_keras_gru_without_biases_need_reset_after(keras, lenient, backward_units):
    def gru(units, **settings):
        older = {"use_bias": False, "reset_after": False, "recurrent_initializer": "glorot_uniform"}
        return keras.layers.GRU(units, return_sequences=True, **older, **settings)

    backward = gru(backward_units, go_backwards=True)
    theirs = keras.layers.Bidirectional(gru(4), backward_layer=backward)
    expected, converted = theirs(X), convert.from_keras(theirs.get_weights(), bidirectional=True)
    for use in jaxlstm.nnx.GRU.from_converted, convert.to_torch, convert.to_onnx:
        with pytest.raises(ValueError, match="does not record `reset_after`"):
            use(converted)
    assert_close(jaxlstm.nnx.GRU.from_converted(converted, reset_after=False)(X), expected)


def test_arrays_do_not_record_their_layout():
    rnn = torch.nn.LSTM(3, 5)
    gluon = {"l0_i2h_weight": np.ones((20, 3)), "l0_h2h_weight": np.ones((20, 5))}
    haiku = {"lstm/linear": {"w": np.ones((8, 20)), "b": np.ones(20)}}
    converted = convert.from_torch(rnn.state_dict())
    for source in converted, convert.from_gluon(gluon), convert.from_haiku(haiku):
        for use in (
            jaxlstm.nnx.LSTM.from_converted,
            jaxlstm.linen.LSTM.from_converted,
            convert.to_onnx,
        ):
            with pytest.raises(ValueError, match="does not record `time_major`"):
                use(source)
    layer = jaxlstm.nnx.LSTM.from_converted(converted, time_major=True)
    assert_close(layer(X), rnn(torch.from_numpy(X))[0].detach().numpy())


def test_no_framework_is_imported():
    frameworks = {"torch", "keras", "mxnet", "onnx", "flax", "haiku"}
    code = f"import sys, jaxlstm.convert; print(sys.modules.keys() & {frameworks})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr
