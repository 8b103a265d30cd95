"""Quantises the layers of an NNX model."""

from typing import TypeVar

from flax import nnx

from jaxlstm._cells.any_cell import quantize_matrix
from jaxlstm._layers import quantized
from jaxlstm._runtime import arguments, int8
from jaxlstm.nnx._recurrent import Recurrent
from jaxlstm.nnx._softmax import SoftmaxOutput

Model = TypeVar("Model")


def quantize(model: Model, *, int8_input: bool = False) -> Model:
    """A copy of a model in which every `LSTM`, `GRU` and `SoftmaxOutput` has int8 matrices.

    Other layers stay as they are. An output layer that was tied to an embedding gets a kernel of
    its own, and the embedding keeps its floats.

    Args:
        model: Any NNX module, or a container of them.
        int8_input: As in `jaxlstm.quantize`, for the first layer of each `LSTM` and `GRU`. Their
            later layers and every `SoftmaxOutput` are wholly in int8 either way.

    Examples:
        >>> served = jaxlstm.nnx.quantize(jaxlstm.nnx.LSTM(3, 8, rngs=nnx.Rngs(0)))
        >>> y = served(jnp.ones((2, 10, 3)))
    """
    int8_input = arguments.flag("int8_input", int8_input)
    model = nnx.clone(model)
    layers = [
        (path, node)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Recurrent | SoftmaxOutput)
    ]
    if not layers:
        raise quantized.no_layer(model)
    for path, layer in layers:
        prefix = "".join(f"{key}." for key in path)
        if isinstance(layer, Recurrent):
            _quantize_recurrent(prefix, layer, int8_input)
        else:
            _quantize_output(prefix, layer)
    return model


def _quantize_recurrent(prefix: str, layer: Recurrent, int8_input: bool) -> None:
    found = quantized.of_stack(prefix, layer._settings, layer._params(), int8_input)
    for name, matrices in found.items():
        for field, matrix in matrices.items():
            setattr(getattr(layer, name), field, nnx.Param(matrix))


def _quantize_output(prefix: str, layer: SoftmaxOutput) -> None:
    if layer.bias is not None:
        int8.check_finite(f"{prefix}bias", layer.bias[...])
    if layer.kernel is not None:
        kernel = layer.kernel.get_value()
    else:
        assert layer.embedding is not None
        kernel = layer.embedding.embedding[...].mT
    layer.kernel = nnx.data(nnx.Param(quantize_matrix(f"{prefix}kernel", kernel)))
    layer.embedding = None
