"""The model of examples/stream.py, as a `Stream` and as an ONNX graph with the same weights."""

import pathlib
import sys

import jax
import numpy as np
import onnx
import onnx.parser
import onnx_layers
from flax import nnx
from onnx import numpy_helper

import jaxlstm

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import stream as example

# ONNX has channels before time, so the front end's result is transposed for the LSTM.
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
model (float[1, 1, 256] frames, float[1, 1, 32] overlap, float[1, 1, 128] H, float[1, 1, 128] C)
    => (float[1, 1, 8] answer, float[1, 1, 32] next_overlap,
        float[1, 1, 128] next_H, float[1, 1, 128] next_C)
    <int64[1] start = {-32}, int64[1] end = {256}, int64[1] last = {2}, int64[3] row = {1, 1, 256}>
{
    window = Concat <axis = 2> (overlap, frames)
    next_overlap = Slice (frames, start, end, last)
    bands = Conv <strides = [32]> (window, filters_kernel, filters_bias)
    power = Mul (bands, bands)
    first_sums = Conv <strides = [2], pads = [0, 1]> (power, first_kernel, first_bias)
    first = Relu (first_sums)
    smooth = Conv <group = 128, pads = [1, 1]> (first, depthwise_kernel, depthwise_bias)
    both = Add (first, smooth)
    second_sums = Conv <strides = [2], pads = [0, 1]> (both, second_kernel, second_bias)
    second = Relu (second_sums)
    by_time = Transpose <perm = [0, 2, 1]> (second)
    flat = Reshape (by_time, row)
    X = LayerNormalization <epsilon = 0.000001> (flat, norm_scale, norm_bias)
    Y, next_H, next_C = LSTM <hidden_size = 128> (X, W, R, B, , H, C)
    products = MatMul (next_H, output_kernel)
    logits = Add (products, output_bias)
    answer = LogSoftmax (logits)
}
"""


def build() -> tuple[jaxlstm.Stream, np.ndarray, onnx.ModelProto, dict[str, np.ndarray]]:
    """The stream and its frames, and the graph and its inputs."""
    model, rng = example.Model(128, nnx.Rngs(0)), np.random.default_rng(0)
    frames = rng.normal(size=(1, example.FRAME)).astype(np.float32)
    carry = jax.tree.map(lambda a: rng.normal(0, 0.3, a.shape).astype(a.dtype), model.silence(1))

    params, graph = nnx.to_pure_dict(nnx.state(model, nnx.Param)), onnx.parser.parse_model(GRAPH)
    lstm = onnx_layers.model(jaxlstm.LSTMWeights(**params.pop("lstm")["layer_0"]))
    graph.graph.initializer.extend(lstm.graph.initializer)
    for layer, weights in params.items():
        for name, weight in weights.items():
            array = np.asarray(weight.T if weight.ndim == 3 else weight)
            graph.graph.initializer.append(numpy_helper.from_array(array, f"{layer}_{name}"))
    ((c, h),) = carry.lstm
    feeds = {"frames": frames, "overlap": carry.overlap, "H": h, "C": c}
    return (
        jaxlstm.Stream(model.step, carry, frames),
        frames,
        graph,
        {k: v[None] for k, v in feeds.items()},
    )
