"""Layers for Flax NNX."""

from jaxlstm.nnx._lstm import LSTM

__all__ = ["LSTM"]
