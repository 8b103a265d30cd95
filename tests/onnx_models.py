"""Builds small ONNX models, and runs them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import jaxlstm
from jaxlstm import convert

X = np.random.default_rng(0).normal(size=(6, 4, 3)).astype(np.float32)
LENGTHS = np.array([6, 2, 3, 1], np.int32)


def draw(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def lstm_node(name="lstm", x="X", width=3, omit=(), units=5, **attributes):
    """A node and its weights."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    shapes = {
        "W": (4 * units, width),
        "R": (4 * units, units),
        "B": (8 * units,),
        "P": (3 * units,),
    }
    weights = {f"{name}.{k}": draw(count, *shape) for k, shape in shapes.items() if k not in omit}
    names = {k: f"{name}.{k}" for k in shapes} | dict.fromkeys(omit, "")
    inputs = [x, *(names.get(k, k) for k in ("W", "R", "B", "lengths", "h", "c", "P"))]
    outputs = [f"{name}.{output}" for output in ("Y", "Y_h", "Y_c")]
    attributes = {"hidden_size": units} | attributes
    return helper.make_node("LSTM", inputs, outputs, name, **attributes), weights


def make_model(nodes, stored):
    def info(name):
        kind = onnx.TensorProto.INT32 if name == "lengths" else onnx.TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, None)

    read, made = ({k for node in nodes for k in getattr(node, s)} for s in ("input", "output"))
    inputs = map(info, sorted(read - made - {"", *stored}))
    tensors = [numpy_helper.from_array(value, name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "test", [*inputs], [*map(info, nodes[-1].output)], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def one_node(stored=None, **options):
    node, weights = lstm_node(**options)
    return make_model([node], weights | (stored or {}))


def run_runtime(model, optimise=True, **inputs):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def side_by_side(y):
    """From [T, directions, B, H]."""
    return np.concatenate(y.swapaxes(0, 1), axis=-1)


def layer_of(*args):
    return jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(*args))
