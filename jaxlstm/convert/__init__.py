"""Reads the LSTMs and GRUs of other frameworks, and writes ours for PyTorch and ONNX.

A framework is imported only to read its own modules, so arrays need none. ONNX needs the `onnx`
package. The `from_converted` of `LSTM` and `GRU`, in `jaxlstm.nnx` and `jaxlstm.linen`, makes a
layer from what the readers return.
"""

from collections.abc import Mapping

from jaxlstm.convert._carry import from_carry, to_carry
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._gluon import from_gluon
from jaxlstm.convert._haiku import from_haiku
from jaxlstm.convert._keras import from_keras
from jaxlstm.convert._onnx.reader import from_onnx
from jaxlstm.convert._onnx.writer import to_onnx
from jaxlstm.convert._torch import from_torch, to_torch

__all__ = [
    "Converted",
    "from_carry",
    "from_flax",
    "from_gluon",
    "from_haiku",
    "from_keras",
    "from_onnx",
    "from_torch",
    "to_carry",
    "to_onnx",
    "to_torch",
]


def from_flax(
    source: object, variables: Mapping[str, Mapping[str, object]] | None = None
) -> Converted:
    """Reads an `LSTMCell`, `OptimizedLSTMCell` or `GRUCell` of NNX or Linen.

    A module is run, and refused unless it computes what the converted layer does.

    Args:
        source: The cell, or an `RNN` or `Bidirectional` around it. Or a parameter tree that holds
            one of those, which is taken to have the default settings. A list of them is a stack.
        variables: Those of a Linen module that is not bound.

    Examples:
        >>> rnn = nnx.RNN(nnx.OptimizedLSTMCell(3, 8, rngs=nnx.Rngs(0)))
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_flax(rnn))
    """
    from jaxlstm.convert import _flax  # only now, since it imports Flax

    return _flax.read(source, variables)
