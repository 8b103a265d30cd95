"""Fused recurrent cells and softmax for JAX. Flax layers are in `nnx` and `linen`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxlstm import vecmath
from jaxlstm._cells.any_cell import explain, gates_and_states, quantize, zero_carry
from jaxlstm._cells.gru import GRUWeights, gru, gru_step
from jaxlstm._cells.lstm import Carry, LSTMWeights, lstm, lstm_step
from jaxlstm._cross_entropy.api import cross_entropy, linear_cross_entropy, soft_cross_entropy
from jaxlstm._extras.clipping import clip_by_average_norm
from jaxlstm._extras.crelu import crelu
from jaxlstm._loops.api import explain_loops, fuse, scan
from jaxlstm._loops.stream import Stream
from jaxlstm._runtime.arguments import Implementation as Implementation  # for annotations
from jaxlstm._runtime.dispatch import Explanation
from jaxlstm._runtime.features import Features, export_checks, features
from jaxlstm._runtime.int8 import QuantizedMatrix
from jaxlstm._softmax.api import log_softmax, softmax, softmin

__version__ = "0.3.0.dev0"

__all__ = [
    "Carry",
    "Explanation",
    "Features",
    "GRUWeights",
    "LSTMWeights",
    "QuantizedMatrix",
    "Stream",
    "clip_by_average_norm",
    "crelu",
    "cross_entropy",
    "explain",
    "explain_loops",
    "export_checks",
    "features",
    "fuse",
    "gates_and_states",
    "gru",
    "gru_step",
    "linear_cross_entropy",
    "log_softmax",
    "lstm",
    "lstm_step",
    "quantize",
    "scan",
    "soft_cross_entropy",
    "softmax",
    "softmin",
    "vecmath",
    "zero_carry",
]


if TYPE_CHECKING:  # which must not see `__getattr__`, or a misspelt name would pass for a module
    from jaxlstm import convert as convert
    from jaxlstm import linen as linen
    from jaxlstm import nnx as nnx
    from jaxlstm import tensorboard as tensorboard
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports the layers and tools, and what they depend on, on first use."""
        if name in ("convert", "linen", "nnx", "tensorboard"):
            return importlib.import_module(f"jaxlstm.{name}")
        raise AttributeError(f"module 'jaxlstm' has no attribute {name!r}")
