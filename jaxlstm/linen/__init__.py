"""Layers for Flax Linen."""

from jaxlstm.linen._lstm import LSTM
from jaxlstm.linen._softmax import LogSoftmax, Softmax, SoftmaxOutput

__all__ = ["LSTM", "LogSoftmax", "Softmax", "SoftmaxOutput"]
