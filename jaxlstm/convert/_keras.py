"""Keras's weight lists."""

from collections.abc import Sequence
from typing import Any

from jaxlstm._runtime import arguments
from jaxlstm.convert._assemble import Direction, assemble, sizes, tensor
from jaxlstm.convert._converted import Converted


def from_keras(
    weights: Sequence[Any], *, bidirectional: bool | None = None, merge: str = "concat"
) -> Converted:
    """Reads the weights of a Keras `LSTM`, `LSTMCell` or `Bidirectional`, or of a stack of them.

    The list does not record activations or `go_backwards`. Give those to `LSTM.from_converted`.

    Args:
        weights: What `get_weights()` returns. For a stack, the layers' lists one after another.
        bidirectional: Whether the layers are. The default tells from the shapes, and raises an
            error if they fit both.
        merge: The `merge_mode`: "concat", "sum", or "separate" for Keras's None.
    """
    if merge not in ("concat", "sum", "separate"):
        raise ValueError(f"`merge` must be 'concat', 'sum' or 'separate', but is {merge!r}.")
    directions = _directions(weights)
    if bidirectional is None:
        bidirectional = merge != "concat" or _is_bidirectional(directions)
    size = 1 + arguments.flag("bidirectional", bidirectional)
    if len(directions) % size:
        raise ValueError(
            "`weights` must hold two LSTMs for each bidirectional layer, "
            f"but holds {len(directions)}."
        )
    layers = [directions[i : i + size] for i in range(0, len(directions), size)]
    return assemble(layers, transposed=False, merge=merge)


def _directions(weights: Any) -> list[Direction]:
    if not isinstance(weights, list | tuple):
        raise TypeError(
            f"`weights` must be a list, as from `get_weights()`, but is a {type(weights).__name__}."
        )
    if not weights:
        raise ValueError("`weights` is empty. Keras makes a layer's weights when it is built.")
    tensors = [tensor(f"weights[{i}]", value) for i, value in enumerate(weights)]
    fields = ["kernel", "recurrent_kernel"]
    if len(tensors) > 2 and tensors[2].value.ndim == 1:
        fields.append("bias")
    directions = []
    for start in range(0, len(tensors), len(fields)):
        own = tensors[start : start + len(fields)]
        if len(own) > 1:
            directions.append(Direction(own[0], own[1], own[2:]))
            sizes(directions[-1], transposed=False)  # a GRU is a likelier fault than a short list
        if len(own) < len(fields):
            raise ValueError(
                f"`weights` must hold {', '.join(fields)} for each LSTM, but has no "
                f"{fields[len(own)]} after `{own[-1].name}`."
            )
    return directions


def _is_bidirectional(directions: Sequence[Direction]) -> bool:
    width, units, _ = sizes(directions[0], transposed=False)
    widths = [len(direction.kernel.value) for direction in directions]
    if widths == [units, units]:
        raise ValueError(
            "`weights` fits both one bidirectional layer and a stack of two, since the input is as "
            "wide as h. Pass `bidirectional=True` or `bidirectional=False`."
        )
    return widths[1:2] == [width] and (width != units or widths[2] == 2 * units)
