"""What lies around ONNX's recurrent nodes: real exports, initial states, stacks and bodies."""

import io

import backends
import jax
import numpy as np
import onnx
import pytest
import torch
from flax import nnx
from onnx import helper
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

node = helper.make_node
ALONE = ["lengths", "h", "c"]
DYNAMIC = {"X": {0: "time", 1: "batch"}}
exports = pytest.mark.filterwarnings("ignore")  # the exporters', about themselves


class Learned(torch.nn.Module):
    """Two layers with a learned state, which is repeated over the batch in two ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True)
        self.h, self.c = (torch.nn.Parameter(torch.randn(4, 1, 5)) for _ in "hc")

    def forward(self, x):
        rows = x.shape[1]
        return self.rnn(x, (self.h.expand(-1, rows, -1).contiguous(), self.c.repeat(1, rows, 1)))[0]


class Pair(torch.nn.Module):
    def __init__(self, between, cell=torch.nn.LSTM, before=lambda x: x):
        super().__init__()
        self.first, self.second, self.between, self.before = cell(3, 6), cell(6, 2), between, before

    def forward(self, x):
        return self.second(self.between(self.first(self.before(x))[0]))[0]


def export(model, *more, axes=DYNAMIC):
    file, inputs = io.BytesIO(), (torch.from_numpy(X), *more)
    torch.onnx.export(model, inputs, file, input_names=["X"], dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def run_torch(model, x=X):
    return model(torch.from_numpy(x)).detach().numpy()


@exports
@pytest.mark.parametrize(
    ("exporter", "is_dynamic"),
    backends.sample(
        [("script", True), ("script", False), ("dynamo", True), ("dynamo", False)],
        *[("script", True), ("dynamo", False)],
    ),
)
def test_a_learned_state_is_kept(exporter, is_dynamic):
    model = Learned().eval()
    if exporter == "script":
        exported = export(model, axes=DYNAMIC if is_dynamic else None)
    else:
        shapes = ({1: "batch"},) if is_dynamic else None
        program = torch.onnx.export(model, (torch.from_numpy(X),), dynamic_shapes=shapes)
        exported = program.model_proto
    x = X[:5, :3]  # whatever sizes it was exported with
    assert_close(layer_of(exported, [0, 1])(x), run_torch(model, x))


def test_a_learned_state_is_a_parameter_and_the_default_carry():
    state = {name: np.tile(draw(1, 1, 5) * k, (1, 4, 1)) for k, name in enumerate("hc", 1)}
    model = one_node(state, omit=["lengths"])
    y = side_by_side(run_runtime(model, X=X)[0])
    converted = convert.from_onnx(model)
    module, variables = jaxlstm.linen.LSTM.from_converted(converted)
    shapes = jax.eval_shape(module.init, jax.random.key(0), X)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, variables)
    layer = jaxlstm.nnx.LSTM.from_converted(converted)
    assert_equal(nnx.to_pure_dict(nnx.state(layer, nnx.Param)), variables)
    for each in layer, module.bind(variables):
        assert_close(each(X), y)
        assert_close(each.step(each.initialize_carry(4), X[0])[1], y[0])

    def loss(variables):
        return module.apply(variables, X).sum()

    def moved(step):
        return run_runtime(one_node(state | {"c": state["c"] + step}, omit=["lengths"]), X=X)[0]

    slope = (moved(np.float32(0.01)) - moved(np.float32(-0.01))).sum() / 0.02
    gradient = jax.jit(jax.grad(loss))(variables)["params"]["layer_0"]["initial_c"]
    np.testing.assert_allclose(gradient.sum(), slope, rtol=1e-3)

    with pytest.raises(ValueError, match="as `initialize_carry` gives"):
        layer(X, y[0])
    with pytest.raises(ValueError, match="bind"):
        module.initialize_carry(4)
    with pytest.raises(ValueError, match="nothing like `learn_initial_state=True`"):
        convert.to_torch(convert.from_onnx(one_node(state, omit=["lengths", "P"])))


def test_a_state_that_the_layer_cannot_make_is_reported():
    lstm, weights = lstm_node(omit=["lengths", "c"])
    model = make_model([node("Tanh", ["summary"], ["h"]), lstm], weights)
    assert convert.from_onnx(model).settings["requires"] == ("initial_carry",)
    looked_up = [node("Gather", ["table", "lengths"], ["h"], axis=1), lstm]
    model = make_model(looked_up, weights | {"table": draw(1, 9, 5)})
    model.graph.input[1].CopyFrom(helper.make_tensor_value_info("lengths", 6, ["batch"]))
    assert convert.from_onnx(model).settings["requires"] == ("initial_carry",)
    for maker, message in [
        (node("RandomNormal", [], ["h"], shape=[1, 1, 5]), "not one .* for every row"),
        (node("Mystery", [], ["h"]), "Mystery cannot be evaluated"),
        (node("Identity", ["h"], ["h"]), "'h' depends on itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_onnx(make_model([maker, lstm], weights))


def test_lengths_that_are_the_whole_sequence():
    lstm, weights = lstm_node(omit=["h", "c"])
    before = [
        node("Shape", ["X"], ["steps"], end=1),
        node("Shape", ["X"], ["rows"], start=1, end=2),
        node("Expand", ["steps", "rows"], ["wide"]),
        node("Cast", ["wide"], ["lengths"], to=onnx.TensorProto.INT32),
    ]
    model = make_model([*before, lstm], weights)
    assert_close(layer_of(model)(X), side_by_side(run_runtime(model, X=X)[0]))


@exports
@pytest.mark.parametrize("batch_first", backends.sample([False, True], True))
def test_packed_sequences(batch_first):
    class Packed(Learned):
        def forward(self, x, lengths):
            rnn = torch.nn.utils.rnn
            packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
            return rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first)[0]

    # With `batch_first`, X is 6 rows of 4 steps.
    lengths = np.array([4, 2, 3, 1, 4, 2], np.int32) if batch_first else LENGTHS
    model, tensor = Packed(), torch.from_numpy(lengths).long()
    converted = convert.from_onnx(export(model, tensor, axes=None), [0, 1])
    assert converted.settings["requires"] == ("seq_lengths",)
    assert bool(converted.unset) == batch_first
    layer = jaxlstm.nnx.LSTM.from_converted(converted, time_major=not batch_first)
    assert_close(layer(X, seq_lengths=lengths), model(torch.from_numpy(X), tensor).detach().numpy())


@exports
@pytest.mark.parametrize("cell", backends.sample(["LSTM", "GRU"], "LSTM"))
def test_a_stack_that_narrows(cell):
    model = Pair(
        lambda y: y.flip(0).permute(2, 0, 1).permute(1, 2, 0).flip(0), getattr(torch.nn, cell)
    )
    layer = getattr(jaxlstm.nnx, cell).from_converted(convert.from_onnx(export(model), [0, 1]))
    assert_close(layer(X), run_torch(model))


@exports
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(Pair(lambda y: y.flip(0)), id="flip in time"),
        pytest.param(Pair(lambda y: y.flip(2)), id="flip of the units"),
        pytest.param(Pair(lambda y: y.transpose(0, 1)), id="transpose"),
        pytest.param(Pair(lambda y: y[::2]), id="every other step"),
        pytest.param(Pair(lambda y: y[-100:]), id="the last hundred steps"),
        pytest.param(Pair(lambda y: y.half().float()), id="rounding"),
        pytest.param(Pair(lambda y: y.flip(0), before=lambda x: x[::8]), id="flip after a stride"),
    ],
)
def test_what_is_no_stack(model):
    with pytest.raises(ValueError, match="no stack: node '/second/LSTM' does not read the Y"):
        convert.from_onnx(export(model), [0, 1])


@exports
def test_a_front_end_that_cannot_run_on_short_input():
    """As in a text reader, whose convolutions need a wider image than the converter tries."""

    class Reader(Learned):
        def __init__(self):
            super().__init__()
            self.front = torch.nn.Sequential(torch.nn.Conv2d(1, 3, (4, 9)), torch.nn.MaxPool2d(2))

        def forward(self, image):
            rows, channels, _, columns = (features := self.front(image)).shape
            return super().forward(features.view(rows, channels, columns).permute(2, 0, 1))

    model, file = Reader(), io.BytesIO()
    options = {"input_names": ["X"], "dynamic_axes": {"X": {0: "batch", 3: "width"}}}
    torch.onnx.export(model, (torch.zeros(2, 1, 5, 40),), file, **options, dynamo=False)
    converted = convert.from_onnx(onnx.load_from_string(file.getvalue()), [0, 1])
    assert_equal(converted.params, convert.from_onnx(export(Learned()), [0, 1]).params)


def test_a_decoder_is_not_stacked_on_its_encoder():
    (first, weights), (last, more) = lstm_node("a", omit=ALONE), lstm_node("b", "y", 5, ALONE)
    last.input[5] = "a.Y_h"
    nodes = [first, node("Squeeze", ["a.Y", "axes"], ["y"]), last]
    model = make_model(nodes, weights | more | {"axes": np.array([1])})
    with pytest.raises(ValueError, match="`initial_h` of node 'b' comes from another"):
        convert.from_onnx(model, [0, 1])


def body(nodes, inputs, outputs):
    info = helper.make_empty_tensor_value_info
    return helper.make_graph(nodes, "body", [*map(info, inputs)], [*map(info, outputs)])


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_nodes_inside_a_body(kind):
    """Their weights are outside it. The two branches use the same names for different values."""
    lstm, weights = lstm_node(omit=["lengths", "c"])
    state = draw(1, 1, 5)
    if kind == "If":
        branches = {
            name: body([node(operator, ["start"], ["h"]), lstm], [], ["lstm.Y"])
            for name, operator in [("then_branch", "Identity"), ("else_branch", "Neg")]
        }
        owner = node("If", ["flag"], ["Y"], **branches)
    elif kind == "Loop":
        inner = body([lstm], ["i", "go", "h"], ["go", "lstm.Y_h"])
        owner = node("Loop", ["count", "", "start"], ["Y"], body=inner)
    else:
        inner = body([lstm], ["h", "X"], ["lstm.Y_h"])
        owner = node("Scan", ["start", "chunks"], ["Y"], body=inner, num_scan_inputs=1)
    model = make_model([owner], weights | {"start": state})

    def expected(state):
        return convert.from_onnx(one_node({"h": state}, omit=["lengths", "c"])).params

    if kind != "If":
        assert_equal(convert.from_onnx(model, "lstm").params, expected(state))
        return
    for position, start in enumerate([-state, state]):
        assert_equal(convert.from_onnx(model, position).params, expected(start))
    for choice in (None, "lstm"):
        with pytest.raises(
            ValueError, match=r"node=1: 'lstm', an LSTM from 3 .* then_branch of If"
        ):
            convert.from_onnx(model, choice)


@exports
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_by_the_runtime(tmp_path, per_channel):
    from onnxruntime import quantization

    original, path = export(Learned()), tmp_path / "quantised.onnx"
    weights = convert.from_onnx(original, [0, 1]).params
    kind = quantization.QuantType.QInt8 if per_channel else quantization.QuantType.QUInt8
    # With the whole range, the runtime's own sums saturate on some CPUs.
    quantization.quantize_dynamic(
        original, path, per_channel=per_channel, weight_type=kind, reduce_range=True
    )
    assert [each.op_type for each in onnx.load(path).graph.node].count("DynamicQuantizeLSTM") == 2
    converted = convert.from_onnx(path, [0, 1])
    half_step = 5**-0.5 / 127  # PyTorch draws weights within 1 / sqrt(H), and there are 7 bits
    for ours, theirs in zip(*map(jax.tree.leaves, (converted.params, weights)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=half_step * 1.01)
    # The runtime also rounds x and h to 8 bits, and we do not.
    y = jaxlstm.nnx.LSTM.from_converted(converted)(X)
    np.testing.assert_allclose(y, run_runtime(onnx.load(path), X=X)[0], rtol=0, atol=0.01)
