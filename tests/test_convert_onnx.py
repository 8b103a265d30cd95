"""The ONNX converter, against ONNX Runtime."""

import jax
import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from onnx import helper, numpy_helper
from onnx_models import (
    LENGTHS,
    X,
    draw,
    layer_of,
    lstm_node,
    make_model,
    one_node,
    run_runtime,
    side_by_side,
)
from oracle import assert_close, assert_equal

import jaxlstm
from jaxlstm import convert


def activations(*names, alpha=None, beta=None):
    return {"activations": list(names), "activation_alpha": alpha, "activation_beta": beta}


@pytest.mark.parametrize(
    "options",
    [
        {"omit": ["B", "P"]},
        {"direction": "reverse", "input_forget": 0},
        {"direction": "bidirectional"},
        activations("HardSigmoid", "LeakyRelu", "Elu"),
        activations("HardSigmoid", "Relu", "Softsign", beta=[0.4]),
        activations("Sigmoid", "ScaledTanh", "Affine", alpha=[1.5, 0.7], beta=[0.6, 0.1]),
        activations("Sigmoid", "ThresholdedRelu", "Softplus", alpha=[0.3]),
        activations(*["HardSigmoid", "Tanh", "Elu"] * 2, alpha=[0.3, 0.8] * 2, beta=[0.4] * 2)
        | {"direction": "bidirectional"},
        activations("Sigmoid", *["Tanh"] * 4, "Relu") | {"direction": "bidirectional"},
        activations("Sigmoid", "Elu", "Tanh", alpha=[0.3, 1.0, 0.7], beta=[0.1, 0.2, 0.3]),
        activations("Sigmoid", "Elu", "LeakyRelu", alpha=[0.0, 0.0, 0.0]),
        {"activation_alpha": [0.3]},
        {"clip": 0.4},
        {"input_forget": 1, "direction": "reverse"},
        activations("Tanh", "Softsign", "Tanh") | {"input_forget": 1, "clip": 0.6},
    ],
    ids=lambda options: "-".join(options.get("activations", map(str, options.values()))),
)
def test_against_the_runtime(options):
    model, count = one_node(**options), 1 + (options.get("direction") == "bidirectional")
    c, h = draw(2, count, 4, 5)
    y, final_h, final_c = run_runtime(model, X=X, lengths=LENGTHS, h=h, c=c)
    pairs = tuple(zip(c, h, strict=True))
    actual = layer_of(model)(X, pairs if count == 1 else (pairs,), LENGTHS, return_carry=True)
    assert_close(actual, (list(zip(final_c, final_h, strict=True)), side_by_side(y)))


def test_batch_major_layout():
    """ONNX Runtime lacks this layout, and ONNX's own evaluator has it."""
    model, x = one_node(layout=1, omit=["lengths", "h", "c", "P"]), X.swapaxes(0, 1)
    del model.graph.node[0].output[2], model.graph.output[2]
    y, _ = onnx.reference.ReferenceEvaluator(model).run(None, {"X": x})
    assert_close(layer_of(model)(x), y[:, :, 0])


def test_constant_nodes_and_files(tmp_path):
    node, weights = lstm_node()
    constants = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in weights.items()
    ]
    expected = convert.from_onnx(one_node()).params
    assert_equal(convert.from_onnx(make_model([*constants, node], {})).params, expected)
    onnx.save(one_node(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_equal(convert.from_onnx(tmp_path / "m.onnx", "lstm").params, expected)


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_16_bit_weights(dtype):
    stored = {name: value.astype(dtype) for name, value in lstm_node()[1].items()}
    converted = convert.from_onnx(one_node(stored))
    assert converted.settings["param_dtype"] == dtype
    assert_close(converted.params, convert.from_onnx(one_node()).params, dtype)


def stack(between="Identity", **second):
    omit = ["h", "c"]
    first, weights = lstm_node("a", omit=[*omit, "B"])
    last, more = lstm_node("b", "hidden", **{"width": 5, "omit": [*omit, "P"]} | second)
    glue = [
        helper.make_node("Squeeze", ["a.Y", "axes"], ["squeezed"]),
        helper.make_node(between, ["squeezed"], ["hidden"]),
    ]
    return make_model([first, *glue, last], weights | more | {"axes": np.array([1])})


@pytest.mark.parametrize("second", [{}, {"units": 2, "direction": "reverse"}], ids=str)
def test_stack_whose_nodes_differ(second):
    model = stack(**second)
    y, _, _ = run_runtime(model, X=X, lengths=LENGTHS)
    assert_close(layer_of(model, ["a", "b"])(X, seq_lengths=LENGTHS), side_by_side(y))
    assert convert.from_onnx(model, 1).in_features == 5


@pytest.mark.filterwarnings("ignore")  # the exporter's, about itself
@pytest.mark.parametrize("fold", [True, False])
def test_exported_by_torch(tmp_path, fold):
    """Unfolded, the graph computes the node's weights from PyTorch's."""
    model, path = torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True), tmp_path / "m.onnx"
    torch.onnx.export(
        model, torch.from_numpy(X), path, input_names=["X"], do_constant_folding=fold, dynamo=False
    )
    assert_close(layer_of(path, [0, 1])(X), run_runtime(onnx.load(path), X=X)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": -3.0}, "`clip=-3.0` of node 'lstm'"),
        ({"zoneout": 1}, "`zoneout=1`"),
        ({"layout": 2}, "`layout=2`"),
        ({"direction": "up"}, "`direction='up'`"),
        (activations("Sigmoid", "Gelu", "Tanh"), "`activations=.*Gelu"),
        (activations("Sigmoid", "Tanh"), "must hold 3"),
        (activations("Sigmoid", "Affine", "Tanh", alpha=[1.0]), "`activation_beta`"),
        (activations("Sigmoid", "ThresholdedRelu", "Tanh"), "differ on the default"),
        ({"input_forget": "1"}, "`input_forget='1'`.*wrong type"),
        ({"activations": [1, 2, 3]}, "`activations=.*wrong type"),
        ({"hidden_size": 4}, "`hidden_size` of 4"),
        ({"omit": ["R"]}, "`R` of node 'lstm' must be a constant"),
        ({"stored": {"lstm.B": draw(1, 20)}}, r"`B of node 'lstm'` must have shape \(1, 40\)"),
        ({"stored": {"lstm.P": draw(2, 15)}}, r"`P of node 'lstm'` must have shape \(1, 15\)"),
        ({"stored": {"c": draw(1, 4, 5)}}, "`initial_c` of node 'lstm' is a constant"),
        ({"stored": {"lengths": LENGTHS}}, "`sequence_lens` of node 'lstm' is a constant"),
    ],
)
def test_refused_nodes(options, message):
    with pytest.raises(ValueError, match=message):
        convert.from_onnx(one_node(**options))


def test_refused_graphs():
    node, _ = lstm_node()
    rnn = helper.make_node("RNN", ["X", "W", "R"], ["Y"])
    for model, choice, message in [
        (make_model([rnn], {}), None, r"no LSTM or GRU node.*\['RNN'\]"),
        (make_model([node], {}), None, "`W` of node 'lstm' must be a constant"),
        (stack(), None, r"several LSTM nodes: \['a', 'b'\]"),
        (stack(), "c", r"among the recurrent nodes \['a', 'b'\], but is 'c'"),
        (stack(), [], "`node` must give"),
        (stack(), ["b", "a"], "node 'a' does not read the Y of node 'b'"),
        (stack("Relu"), [0, 1], "node 'b' does not read the Y of node 'a'"),
        (stack(omit=["h", "c", "lengths"]), [0, 1], "differ in `sequence_lens`"),
        (stack(), None, "node=1: 'b', an LSTM from 5 features to 5 units"),
        (stack(width=4), [0, 1], r"`W\[0\] of node 'b'` reads 4 features.* has 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_onnx(model, choice)
    with pytest.raises(TypeError, match="`model` must be"):
        convert.from_onnx(node)


def gru_node(**attributes):
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    weights = {"W": draw(count, 15, 3), "R": draw(count, 15, 5), "B": draw(count, 30)}
    inputs = ["X", *weights, "lengths", "h"]
    return helper.make_node("GRU", inputs, ["Y", "Y_h"], hidden_size=5, **attributes), weights


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "reverse"},
        {"linear_before_reset": 1, "direction": "bidirectional"},
        {
            "linear_before_reset": 1,
            **activations("HardSigmoid", "Elu", alpha=[0.3, 0.8], beta=[0.4]),
        },
        {"clip": 0.4},
        {"clip": 0.4, "linear_before_reset": 1},
    ],
    ids=["older form", "both directions", "activations", "older form with clip", "clip"],
)
def test_gru_against_the_runtime(options):
    node, weights = gru_node(**options)
    model, h = make_model([node], weights), draw(len(weights["W"]), 4, 5)
    y, final = run_runtime(model, X=X, lengths=LENGTHS, h=h)
    layer = jaxlstm.nnx.GRU.from_converted(convert.from_onnx(model))
    actual = layer(X, tuple(h) if len(h) == 1 else (tuple(h),), LENGTHS, return_carry=True)
    assert_close(actual, (list(final), side_by_side(y)))


def test_names_are_needed_where_a_gru_comes_before_an_lstm():
    (gru, weights), (lstm, more) = gru_node(), lstm_node()
    model = make_model([lstm, gru], weights | more)
    assert [convert.from_onnx(model, n).cell for n in (0, 1)] == ["lstm", "gru"]
    with pytest.raises(ValueError, match="must have one kind of cell"):
        convert.from_onnx(model, [0, 1])
    model = make_model([gru, lstm], weights | more)
    for position in (0, 1, ["lstm", 1]):
        with pytest.raises(ValueError, match=r"(?s)cannot be a position.*node='GRU:0': a GRU"):
            convert.from_onnx(model, position)
    assert [convert.from_onnx(model, n).cell for n in ("GRU:0", "lstm")] == ["gru", "lstm"]
