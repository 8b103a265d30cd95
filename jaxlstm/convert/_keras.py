"""Reads Keras's recurrent layers, with the settings in their configs."""

import sys
from collections.abc import Sequence
from typing import Any

from jaxlstm.convert import _join, _keras_list, _keras_model
from jaxlstm.convert._assemble import tensor
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._keras_model import base

_ACTIVATIONS = {
    **{name: name for name in ("sigmoid", "tanh", "relu", "elu", "softsign", "softplus")},
    "leaky_relu": ("leaky_relu", 0.2),
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
    "linear": ("affine", 1.0, 0.0),
}
# The layers that may stand for an activation, and where each keeps its parameter.
_ACTIVATION_LAYERS = {"LeakyReLU": ("leaky_relu", "negative_slope"), "ELU": ("elu", "alpha")}


def from_keras(
    weights: Any, *, bidirectional: bool | None = None, merge: str = "concat"
) -> Converted:
    """Reads a Keras `LSTM`, `GRU`, `RNN`, cell or `Bidirectional`, or a stack of them.

    A layer or a model gives its activations, directions and merges. A list of arrays does not
    record those: give them here and to `from_converted`. A GRU's bias shows its `reset_after`, and
    one with no bias is taken to have Keras's default, True.

    Args:
        weights: A Keras 3 layer, a model whose recurrent layers are a stack, or a list of layers to
            stack. Or what `get_weights()` returns: for a stack, the lists one after another.
        bidirectional: For arrays, whether the layers are. The default tells from the shapes.
        merge: For arrays, the `merge_mode`: "concat", "sum", or "separate" for Keras's None.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input((10, 3)), keras.layers.LSTM(8)])
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_keras(model))
    """
    is_list = isinstance(weights, list | tuple)
    if is_list and not any(base(own, "Layer") for own in weights):
        return _keras_list.read(weights, bidirectional, merge)
    given = weights if is_list else [weights]
    for own in given:
        if not (layer_class := base(own, "Layer")):
            raise TypeError(
                "`weights` must be a Keras layer or model, a list of layers, or a list of arrays "
                f"from `get_weights()`, but is or holds a {type(own).__name__}. Read a file with "
                "`keras.models.load_model` first."
            )
        if sys.modules[layer_class.__module__.partition(".")[0]].__version__.startswith("2."):
            raise TypeError("`weights` is a layer of Keras 2. Pass its `get_weights()`.")
    if bidirectional is not None or merge != "concat":
        raise ValueError("`bidirectional` and `merge` are for arrays. A layer records its own.")
    return _read([layer for own in given for layer in _keras_model.stack_of(own)])


def _read(stack: Sequence[Any]) -> Converted:
    # A layer with `go_backwards` leaves its output flipped, and the next reads that. Ours keep
    # every output in input order, so each such layer turns the direction of all that follow.
    layers, is_flipped = [], False
    for layer in stack:
        if base(layer, "Bidirectional"):
            _check_class(layer, "Bidirectional")
            both = layer.forward_layer, layer.backward_layer
            reverses = [is_flipped != own.go_backwards for own in both]
            cells = [_cells(own) for own in both]
            if len(cells[0] + cells[1]) != 2:
                raise ValueError(f"{layer.name!r} has stacked cells within each direction.")
            parts = [_part(layer, own, back) for (own,), back in zip(cells, reverses, strict=True)]
            layers.append(_join.Layer(parts, layer.merge_mode or "separate"))
            is_flipped = reverses[0]
        else:
            is_flipped ^= getattr(layer, "go_backwards", False)
            layers += [_join.Layer([_part(layer, cell, is_flipped)]) for cell in _cells(layer)]
    # A layer that returns only its last output has nothing to flip.
    flip_output = is_flipped and getattr(stack[-1], "return_sequences", True)
    is_mixed = stack[0].compute_dtype != stack[0].variable_dtype
    settings = {"dtype": stack[0].compute_dtype} if is_mixed else {}
    return _join.join(layers, flip_output=flip_output, **settings)


def _check_class(layer: Any, *names: str) -> None:
    """The layer must compute what one of Keras's classes does."""
    kind = next(filter(None, (base(layer, name) for name in names)), None)
    fault = f"is not one of Keras's {', '.join(names)}"
    if kind is not None:
        methods = [
            name for name in ("call", "inner_loop", "get_initial_state") if name in dir(kind)
        ]
        own = [name for name in methods if getattr(type(layer), name) is not getattr(kind, name)]
        if not own:
            return
        fault = f"overrides `{kind.__name__}.{own[0]}`, and so may compute anything"
    raise TypeError(f"{layer.name!r} is a {type(layer).__name__}, which {fault}.")


def _cells(layer: Any) -> list[Any]:
    """The cells that run one after another within a layer of one direction."""
    if base(layer, "RNN"):
        _check_class(layer, "LSTM", "GRU", "RNN")
        return _cells(layer.cell)
    _check_class(layer, "LSTMCell", "GRUCell", "StackedRNNCells")
    if base(layer, "StackedRNNCells"):
        return [cell for own in layer.cells for cell in _cells(own)]
    return [layer]


def _part(layer: Any, cell: Any, reverse: bool) -> _join.Part:
    if not cell.built:
        raise ValueError(f"{layer.name!r} has no weights. Keras makes them when it is built.")
    fields = ["kernel", "recurrent_kernel", "bias"][: 2 + cell.use_bias]
    arrays = [tensor(f"{layer.name}.{field}", getattr(cell, field).numpy()) for field in fields]
    config = cell.get_config()
    gate, squash = (
        _activation(layer, config, key) for key in ("recurrent_activation", "activation")
    )
    return _join.part(
        _keras_list.direction(arrays),
        transposed=False,
        orders=_keras_list.ORDERS,
        reverse=reverse,
        reset_after=config.get("reset_after", True),
        activations=(gate, squash) if base(cell, "GRUCell") else (gate, squash, squash),
    )


def _activation(layer: Any, config: dict[str, Any], key: str) -> Any:
    given = config[key]
    if isinstance(given, str) and given in _ACTIVATIONS:
        return _ACTIVATIONS[given]
    is_layer = isinstance(given, dict) and given.get("module") == "keras.layers"
    if is_layer and given["class_name"] in _ACTIVATION_LAYERS:
        name, parameter = _ACTIVATION_LAYERS[given["class_name"]]
        return name, given["config"][parameter]
    raise ValueError(
        f"The `{key}` of {layer.name!r} is {given!r}, and not one of Keras's "
        f"{[*_ACTIVATIONS, *_ACTIVATION_LAYERS]}."
    )
