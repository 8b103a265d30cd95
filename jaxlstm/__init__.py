"""Fused LSTM kernels for JAX. The Flax layers are in `jaxlstm.nnx` and `jaxlstm.linen`."""

import importlib
from types import ModuleType

from jaxlstm._features import Features, export_checks, features
from jaxlstm._lstm.api import explain, lstm, lstm_step, zero_carry
from jaxlstm._lstm.dispatch import Explanation
from jaxlstm._lstm.types import Carry, LSTMWeights

__version__ = "0.1.0"

__all__ = [
    "Carry",
    "Explanation",
    "Features",
    "LSTMWeights",
    "explain",
    "export_checks",
    "features",
    "lstm",
    "lstm_step",
    "zero_carry",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the layers, and Flax with them, on first use."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxlstm.{name}")
    raise AttributeError(f"module 'jaxlstm' has no attribute {name!r}")
