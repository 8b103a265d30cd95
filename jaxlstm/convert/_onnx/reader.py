"""Reads ONNX's LSTM and GRU operators, and ONNX Runtime's quantised LSTM."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxlstm.convert._converted import Converted
from jaxlstm.convert._onnx import import_onnx

if TYPE_CHECKING:
    import onnx


def from_onnx(
    model: "onnx.ModelProto | str | os.PathLike[str]",
    node: str | int | Sequence[str | int] | None = None,
    *,
    input_name: str | None = None,
) -> Converted:
    """Reads an `LSTM` or `GRU` node, or a stack of them, with every attribute.

    A learned initial state is kept. Lengths and states that come from the model's inputs become
    arguments of the layer's call, which the layer demands if the model computes them. If the model
    transposes its data before the node, `from_converted` needs `time_major`.

    Args:
        model: An `onnx.ModelProto`, or the path of one.
        node: A node's name or position. A list of them is a stack, in which each node must read
            the one before. If the model has several, the error for the default lists them.
        input_name: The name of the first node's input, to say that you compute that value
            yourself. Without it, a model that flips or crops its data for the node is refused.

    Examples:
        >>> model = convert.to_onnx(jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0)))
        >>> converted = convert.from_onnx(model, node=[0, 1])
        >>> layer = jaxlstm.nnx.LSTM.from_converted(converted, time_major=False)
    """
    import_onnx()
    from jaxlstm.convert._onnx import loading, nodes  # only now, since they import onnx

    return nodes.read(loading.load(model), node, input_name)
