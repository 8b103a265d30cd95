"""Fused LSTM and softmax kernels for JAX. Flax layers are in `jaxlstm.nnx` and `jaxlstm.linen`."""

import importlib
from types import ModuleType

from jaxlstm import vecmath
from jaxlstm._cross_entropy.api import cross_entropy, linear_cross_entropy
from jaxlstm._extras.clipping import clip_by_average_norm
from jaxlstm._extras.crelu import crelu
from jaxlstm._lstm.api import explain, lstm, lstm_step, zero_carry
from jaxlstm._lstm.types import Carry, LSTMWeights
from jaxlstm._runtime.dispatch import Explanation
from jaxlstm._runtime.features import Features, export_checks, features
from jaxlstm._softmax.api import log_softmax, softmax, softmin

__version__ = "0.2.0.dev0"

__all__ = [
    "Carry",
    "Explanation",
    "Features",
    "LSTMWeights",
    "clip_by_average_norm",
    "crelu",
    "cross_entropy",
    "explain",
    "export_checks",
    "features",
    "linear_cross_entropy",
    "log_softmax",
    "lstm",
    "lstm_step",
    "softmax",
    "softmin",
    "vecmath",
    "zero_carry",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the layers and tools, and what they depend on, on first use."""
    if name in ("convert", "linen", "nnx", "tensorboard"):
        return importlib.import_module(f"jaxlstm.{name}")
    raise AttributeError(f"module 'jaxlstm' has no attribute {name!r}")
