"""Pickles from 0.1.0 name this module as the home of these two classes."""

from jaxlstm._cells.lstm import Carry, LSTMWeights

__all__ = ["Carry", "LSTMWeights"]
