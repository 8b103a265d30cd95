"""The reader of Keras's layers, models and lists of arrays."""

import sys
from collections.abc import Sequence

from jaxlstm.convert import _keras_list
from jaxlstm.convert._converted import Converted


def from_keras(
    weights: object, *, bidirectional: bool | Sequence[bool] | None = None, merge: str = "concat"
) -> Converted:
    """Reads a Keras `LSTM`, `GRU`, `RNN`, cell or `Bidirectional`, or a stack of them.

    A layer or a model gives its activations, directions and merges. It is run, and refused unless
    it computes what the converted layer does. If it has a mask or an initial state, or is
    stateful, the converted layer demands `mask` or `initial_carry` in each call.

    A list of arrays does not record those settings: give them here and to `from_converted`. A GRU's
    bias shows its `reset_after`, so for one with no bias `from_converted` needs that too.

    Args:
        weights: A Keras 3 layer, a model whose recurrent layers are a stack, or a list of layers to
            stack. Or what `get_weights()` returns: for a stack, the lists one after another.
        bidirectional: For arrays, whether the layers are, or a sequence that says so for each. It
            can be left out if the shapes allow only one answer.
        merge: For arrays, the `merge_mode`: "concat", "sum", or "separate" for Keras's None.

    Examples:
        >>> import keras
        >>> model = keras.Sequential([keras.Input((10, 3)), keras.layers.LSTM(8)])
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_keras(model))
    """
    if isinstance(weights, list | tuple) and not any(map(_keras_version, weights)):
        return _keras_list.read(weights, bidirectional, merge)
    given = weights if isinstance(weights, list | tuple) else [weights]
    for layer in given:
        if not (version := _keras_version(layer)):
            raise TypeError(
                "`weights` must be a Keras layer or model, a list of layers, or a list of arrays "
                f"from `get_weights()`, but is or holds a {type(layer).__name__}. Read a file with "
                "`keras.models.load_model` first."
            )
        if version.startswith("2."):
            raise TypeError("`weights` is a layer of Keras 2. Pass its `get_weights()`.")
    if bidirectional is not None or merge != "concat":
        raise ValueError("`bidirectional` and `merge` are for arrays. A layer records its own.")
    from jaxlstm.convert import _keras_layers  # only now, since it imports Keras

    return _keras_layers.read(given)


def _keras_version(value: object) -> str | None:
    """The version of Keras that made this layer, or None if it is no layer."""
    for kind in type(value).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ == "Layer" and package in ("keras", "tf_keras"):
            return sys.modules[package].__version__
    return None
