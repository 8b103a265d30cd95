"""ONNX files as they are really saved, and those that are damaged or ask for too much."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_alterations import FLOAT, Builder
from onnx_models import X, draw, one_node, run_runtime
from oracle import assert_close

import jaxlstm
from jaxlstm import convert

INPUTS = {"x": (FLOAT, ["time", "batch", 3])}
HUGE = 1 << 31


@pytest.mark.parametrize(("opset", "channels"), [(10, ()), (13, (20,)), (17, ()), (21, (20,))])
def test_weights_behind_dequantize_linear(opset, channels):
    g, scale = Builder(), np.abs(draw(20))[: 20 if channels else 1].reshape(channels) / 100
    zero = np.full(channels, 3, np.int8)
    integers = (draw(1, 20, 3) * 60).astype(np.int8), g.QuantizeLinear(draw(1, 20, 5), scale, zero)
    y = g.LSTM("x", *(g.DequantizeLinear(each, scale, zero) for each in integers), hidden_size=5)
    model = g.model(INPUTS, [y], opset)
    layer = jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(model))
    assert_close(layer(X), run_runtime(model, x=X)[0][:, 0])


def test_an_unrolled_cell_is_named_as_the_cause():
    g = Builder()
    gate = g.Sigmoid(g.Gemm("x", draw(3, 5)))
    with pytest.raises(ValueError, match=r"no LSTM or GRU node.*unrolled.*`from_torch`"):
        convert.from_onnx(g.model({"x": (FLOAT, ["batch", 3])}, [g.Mul(gate, g.Tanh(gate))]))


def test_external_data_that_cannot_be_read(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(one_node(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    with pytest.raises(ValueError, match=r"without its external data.*Pass the model's path"):
        convert.from_onnx(onnx.load(path, load_external_data=False))
    data.rename(tmp_path / "blob")
    with pytest.raises(ValueError, match=r"keeps its weights in another file.*weights"):
        convert.from_onnx(path)
    data.symlink_to(tmp_path / "blob")
    with pytest.raises(ValueError, match=r"symbolic link.*`cp -L`"):
        convert.from_onnx(path)


def test_damaged_files(tmp_path):
    path = tmp_path / "model.onnx"
    for size in (0, 300):
        path.write_bytes(one_node().SerializeToString()[:size])
        with pytest.raises(ValueError, match="is not a whole ONNX model"):
            convert.from_onnx(path)
    model = one_node()
    model.graph.initializer[0].dims[1] = HUGE
    with pytest.raises(ValueError, match=r"'lstm\.W' is damaged"):
        convert.from_onnx(model)
    model = one_node()
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(ValueError, match="damaged, or needs a newer onnx"):
        convert.from_onnx(model)


def doubled(g, value, times):
    for _ in range(times):
        value = g.Concat(value, value, axis=1)
    return value


def repeated(g):
    value = g.ConstantOfShape([1, 1 << 22, 5])
    for _ in range(1000):
        value = g.Neg(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda g: g.ConstantOfShape([1, HUGE, 5]), id="ConstantOfShape"),
        pytest.param(lambda g: g.Expand(1.0, [1, HUGE, 5]), id="Expand"),
        pytest.param(lambda g: g.Tile(draw(1, 1, 5), [1, HUGE, 1]), id="Tile"),
        pytest.param(lambda g: g.Range(0.0, 1e10, 1.0), id="Range"),
        pytest.param(lambda g: g.Pad(draw(1, 1, 5), [0, 0, 0, 0, HUGE, 0]), id="Pad"),
        pytest.param(lambda g: g.OneHot([1], HUGE, [0.0, 1.0]), id="OneHot"),
        pytest.param(
            lambda g: g.Add(g.Expand(1.0, [1 << 16, 1]), g.Expand(1.0, [1 << 16])), id="broadcast"
        ),
        pytest.param(lambda g: g.MatMul(*[g.Expand(1.0, [4096, 4096])] * 2), id="product"),
        pytest.param(lambda g: g.Erf(g.Expand(1.0, [1 << 24])), id="slow operator"),
        pytest.param(lambda g: doubled(g, g.store(draw(1, 1, 5)), 40), id="doubling"),
        pytest.param(repeated, id="many large steps"),
        pytest.param(lambda g: g.ReduceSum(g.ConstantOfShape([HUGE])), id="small in the end"),
    ],
)
def test_a_small_file_cannot_ask_for_much(make):
    g = Builder()
    y = g.LSTM("x", draw(1, 20, 3), draw(1, 20, 5), "", "", make(g), hidden_size=5)
    with pytest.raises(ValueError, match=r"we evaluate at most [\d,]+ elements"):
        convert.from_onnx(g.model(INPUTS, [y]))


def test_a_huge_input():
    model = one_node(omit=["lengths", "c"])
    model.graph.input[1].CopyFrom(helper.make_tensor_value_info("h", FLOAT, [1, 10**9, 5]))
    with pytest.raises(ValueError, match="we evaluate at most 67,108,864 elements"):
        convert.from_onnx(model)


def test_a_huge_front_end_is_not_run():
    g = Builder()
    x = g.Add("x", g.ReduceSum(g.ConstantOfShape([HUGE])))
    zeros = g.ConstantOfShape(g.Concat([1], g.size(x, 1), [5], axis=0))
    y = g.LSTM(x, draw(1, 20, 3), draw(1, 20, 5), "", "", zeros, hidden_size=5)
    assert convert.from_onnx(g.model(INPUTS, [y])).in_features == 3


@pytest.mark.parametrize(
    ("depth", "first", "message"),
    [(3, "Identity", None), (40, "Identity", "more than 50,000 nodes"), (3, "f2", "calls itself")],
)
def test_functions_that_call_one_another(depth, first, message):
    def call(name, *values):
        return helper.make_node(name, values[:1], values[1:], domain="local" * (name[0] == "f"))

    model, opsets = one_node(x="moved"), [helper.make_opsetid(*s) for s in [("", 17), ("local", 1)]]
    for level, callee in enumerate([first, *(f"f{i}" for i in range(depth - 1))]):
        body = [call(callee, "a", "b"), call(callee, "b", "c")]
        model.functions.append(
            helper.make_function("local", f"f{level}", ["a"], ["c"], body, opsets)
        )
    model.graph.node.insert(0, call(f"f{depth - 1}", "X", "moved"))
    model.opset_import.append(opsets[1])
    if message is None:
        assert convert.from_onnx(model).settings["time_major"]
        return
    with pytest.raises(ValueError, match=message):
        convert.from_onnx(model)
