"""Layers for Flax NNX."""

from jaxlstm.nnx._gru import GRU
from jaxlstm.nnx._lstm import LSTM
from jaxlstm.nnx._quantize import quantize
from jaxlstm.nnx._rnn import RNN
from jaxlstm.nnx._softmax import LogSoftmax, Softmax, SoftmaxOutput

__all__ = ["GRU", "LSTM", "RNN", "LogSoftmax", "Softmax", "SoftmaxOutput", "quantize"]
