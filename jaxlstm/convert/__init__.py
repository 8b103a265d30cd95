"""Reads the LSTM and GRU weights of other frameworks, and writes PyTorch's.

No framework is imported, except that `from_onnx` needs the `onnx` package. The `from_converted` of
`LSTM` and `GRU`, in `jaxlstm.nnx` and `jaxlstm.linen`, makes a layer from what the readers return.
"""

from jaxlstm.convert._converted import Converted
from jaxlstm.convert._gluon import from_gluon
from jaxlstm.convert._keras import from_keras
from jaxlstm.convert._onnx import from_onnx
from jaxlstm.convert._torch import from_torch, to_torch

__all__ = ["Converted", "from_gluon", "from_keras", "from_onnx", "from_torch", "to_torch"]
