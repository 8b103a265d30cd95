"""Layers as ONNX models with their weights as initializers, in float32 or in int8."""

import logging
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import timing
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import jaxlstm


def model(weights: Any) -> onnx.ModelProto:
    """From time-major X and a carry, H and for an LSTM C, to Y and the next carry."""
    is_gru = isinstance(weights, jaxlstm.GRUWeights)
    ours, theirs = ("rzn", "zrn") if is_gru else ("ifgo", "iofg")

    def reordered(array: Any) -> np.ndarray:
        blocks = dict(zip(ours, np.split(np.asarray(array).T, len(ours)), strict=True))
        return np.concatenate([blocks[gate] for gate in theirs])[None]

    def typed(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        shapes = ([None] * (4 if name == "Y" else 3) for name in names)
        return [*map(helper.make_tensor_value_info, names, [TensorProto.FLOAT] * 3, shapes)]

    recurrent_bias = getattr(weights, "recurrent_bias", None)
    biases = weights.bias, np.zeros_like(weights.bias) if recurrent_bias is None else recurrent_bias
    initializers = {
        "W": reordered(weights.kernel),
        "R": reordered(weights.recurrent_kernel),
        "B": np.concatenate([*map(reordered, biases)], axis=1),
    }
    carry = ["H"] if is_gru else ["H", "C"]
    outputs = ["Y", *(f"next_{name}" for name in carry)]
    node = helper.make_node(
        "GRU" if is_gru else "LSTM",
        ["X", *initializers, "", *carry],
        outputs,
        name="layer",
        hidden_size=len(weights.recurrent_kernel),
        **({"linear_before_reset": 1} if is_gru else {}),
    )
    arrays = [numpy_helper.from_array(value, name) for name, value in initializers.items()]
    graph = helper.make_graph([node], "layer", typed(["X", *carry]), typed(outputs), arrays)
    return _model_of(graph)


def dense(kernel: Any) -> onnx.ModelProto:
    """Y is X, which has three axes, times the kernel."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3) for name in "XY")
    node = helper.make_node("MatMul", ["X", "W"], ["Y"], name="layer")
    arrays = [numpy_helper.from_array(np.asarray(kernel), "W")]
    return _model_of(helper.make_graph([node], "layer", [x], [y], arrays))


def quantized(floats: onnx.ModelProto) -> onnx.ModelProto:
    """Its dynamic int8, with a scale for each column. It has none for a GRU, and leaves that."""
    # Without VNNI, its sums of pairs of products saturate unless the weights have only 7 bits.
    lacks_vnni = jaxlstm.features().instruction_set in ("avx2", "avx512")
    logging.disable(logging.WARNING)  # its advice on preparing a larger graph
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = pathlib.Path(folder, "float.onnx"), pathlib.Path(folder, "int8.onnx")
            onnx.save(floats, source)
            quantization.quantize_dynamic(source, result, per_channel=True, reduce_range=lacks_vnni)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def session(layer: onnx.ModelProto, threads: int | None = None) -> onnxruntime.InferenceSession:
    """With its default settings, under which its threads spin from one call to the next."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or timing.cores()
    return onnxruntime.InferenceSession(
        layer.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def feeds(x: Any, carry: Any) -> dict[str, np.ndarray]:
    """The model's inputs, from x and a jaxlstm carry."""
    states = {"C": carry[0], "H": carry[1]} if isinstance(carry, tuple) else {"H": carry}
    return {"X": np.asarray(x)} | {name: np.asarray(state)[None] for name, state in states.items()}


def _model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
