"""Layers for Flax Linen."""

from jaxlstm.linen._gru import GRU
from jaxlstm.linen._lstm import LSTM
from jaxlstm.linen._quantize import quantize
from jaxlstm.linen._rnn import RNN
from jaxlstm.linen._softmax import LogSoftmax, Softmax, SoftmaxOutput

__all__ = ["GRU", "LSTM", "RNN", "LogSoftmax", "Softmax", "SoftmaxOutput", "quantize"]
