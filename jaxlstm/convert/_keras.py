"""Keras's weight lists."""

import warnings
from collections.abc import Sequence
from typing import Any

from jaxlstm._runtime import arguments
from jaxlstm.convert._assemble import Direction, Tensor, assemble, sizes, tensor
from jaxlstm.convert._converted import Converted

_ORDERS = {"lstm": "ifgo", "gru": "zrn"}


def from_keras(
    weights: Sequence[Any], *, bidirectional: bool | None = None, merge: str = "concat"
) -> Converted:
    """Reads the weights of a Keras `LSTM`, `GRU`, cell or `Bidirectional`, or of a stack of them.

    The list does not record activations or `go_backwards`. Give those to `from_converted`. A GRU's
    bias shows its `reset_after`. One with no bias is taken to have Keras's default, True.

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
            "`weights` must hold two directions for each bidirectional layer, "
            f"but holds {len(directions)}."
        )
    layers = [directions[i : i + size] for i in range(0, len(directions), size)]
    settings: dict[str, Any] = {"merge": merge}
    if sizes(directions[0], transposed=False).cell == "gru":
        if len({len(direction.biases) for direction in directions}) > 1:
            raise ValueError(
                "The GRUs in `weights` must agree in `reset_after`, but some biases are [2, 3H] "
                "and some are [3H]."
            )
        settings["reset_after"] = len(directions[0].biases) != 1
    return assemble(layers, transposed=False, orders=_ORDERS, **settings)


def _directions(weights: Any) -> list[Direction]:
    if not isinstance(weights, list | tuple):
        raise TypeError(
            f"`weights` must be a list, as from `get_weights()`, but is a {type(weights).__name__}."
        )
    if not weights:
        raise ValueError("`weights` is empty. Keras makes a layer's weights when it is built.")
    tensors = [tensor(f"weights[{i}]", value) for i, value in enumerate(weights)]
    fields = ["kernel", "recurrent_kernel"]
    if _has_biases([own.value.shape for own in tensors]):
        fields.append("bias")
    directions = []
    for start in range(0, len(tensors), len(fields)):
        own = tensors[start : start + len(fields)]
        if len(own) > 1:
            # Another kind of layer is a likelier fault than a short list.
            cell = sizes(Direction(own[0], own[1]), transposed=False).cell
            directions.append(Direction(own[0], own[1], _biases(own[2:], cell)))
        if len(own) < len(fields):
            raise ValueError(
                f"`weights` must hold {', '.join(fields)} for each layer, but has no "
                f"{fields[len(own)]} after `{own[-1].name}`."
            )
    return directions


def _has_biases(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether every third array is a bias. That of a GRU may be [2, 3H], and so may a kernel."""
    if len(shapes) < 3 or len(shapes[2]) != 2:
        return len(shapes) > 2 and len(shapes[2]) == 1
    recurrent = shapes[1]
    if len(recurrent) != 2 or shapes[2] != (2, 3 * recurrent[0]):
        return False
    if len(shapes) % 2 or set(shapes[1::2]) != {recurrent}:  # they are no pairs of kernels
        return True
    fits_biases = (
        len(shapes) % 3 == 0
        and set(shapes[2::3]) == {shapes[2]}
        and set(shapes[1::3]) == {recurrent}
    )
    if fits_biases:
        warnings.warn(
            f"`weights` is read as {len(shapes) // 3} GRUs with biases. With H = 2 it also fits "
            f"{len(shapes) // 2} without. If it is those, convert each layer by itself.",
            stacklevel=4,
        )
    return fits_biases


def _biases(given: Sequence[Tensor], cell: str) -> Sequence[Tensor]:
    """A GRU with `reset_after` stacks the input's bias and that of h."""
    if cell != "gru" or not given or given[0].value.shape[:-1] != (2,):
        return given
    name, both = given[0]
    return [Tensor(f"{name}[{i}]", row) for i, row in enumerate(both)]


def _is_bidirectional(directions: Sequence[Direction]) -> bool:
    _, width, units, _ = sizes(directions[0], transposed=False)
    widths = [len(direction.kernel.value) for direction in directions]
    if widths == [units, units]:
        raise ValueError(
            "`weights` fits both one bidirectional layer and a stack of two, since the input is as "
            "wide as h. Pass `bidirectional=True` or `bidirectional=False`."
        )
    return widths[1:2] == [width] and (width != units or widths[2] == 2 * units)
