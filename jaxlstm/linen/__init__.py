"""Layers for Flax Linen."""

from jaxlstm.linen._lstm import LSTM

__all__ = ["LSTM"]
