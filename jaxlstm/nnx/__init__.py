"""Layers for Flax NNX."""

from jaxlstm.nnx._lstm import LSTM
from jaxlstm.nnx._softmax import LogSoftmax, Softmax, SoftmaxOutput

__all__ = ["LSTM", "LogSoftmax", "Softmax", "SoftmaxOutput"]
