"""Keras's weight lists, whose layers have to be told from their shapes."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from jaxlstm._runtime import arguments
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import Direction, Sizes, Tensor, sizes, tensor
from jaxlstm.convert._converted import Converted

ORDERS = {"lstm": "ifgo", "gru": "zrn"}

# A way to read a list: for each layer its merge, or None if it has one direction.
_Reading = tuple[str | None, ...]


def read(weights: Sequence[Any], bidirectional: bool | None, merge: str) -> Converted:
    if merge not in ("concat", "sum", "separate"):
        raise ValueError(
            f"`merge` must be 'concat', 'sum' or 'separate', but is {merge!r}. For Keras's other "
            "merges, pass the layer or the model itself."
        )
    directions = _directions(weights)
    if bidirectional is None and merge == "concat":
        reading = _infer([sizes(own, transposed=False) for own in directions])
    elif bidirectional is None or arguments.flag("bidirectional", bidirectional):
        if len(directions) % 2:
            raise ValueError(
                "`weights` must hold two directions for each bidirectional layer, "
                f"but holds {len(directions)}."
            )
        reading = (merge,) * (len(directions) // 2)
    elif merge == "concat":
        reading = (None,) * len(directions)
    else:
        raise ValueError(f"`merge={merge!r}` needs `bidirectional=True`.")
    remaining, layers = iter(directions), []
    for own in reading:
        parts = [_part(next(remaining), reverse) for reverse in (False, True)[: 1 + bool(own)]]
        layers.append(_join.Layer(parts, own or "concat"))
    return _join.join(layers)


def direction(own: Sequence[Tensor]) -> Direction:
    """From a cell's kernel, its recurrent kernel and any bias."""
    kernel, recurrent, *biases = own
    cell, _, units, _ = sizes(Direction(kernel, recurrent), transposed=False)
    columns = len(ORDERS[cell]) * units
    if biases and biases[0].value.shape == (2 * columns,):
        kind = cell.upper()
        raise ValueError(
            f"`{biases[0].name}` has {2 * columns // units}H entries, so these are the weights of "
            f"a CuDNN{kind}, whose matrices are in cuDNN's layout. Load its .h5 file into a model "
            f"with a plain {kind} by Keras 2's `load_weights`, which converts them, and pass that "
            "layer's `get_weights()`."
        )
    if cell == "gru" and biases and biases[0].value.shape[:-1] == (2,):
        name, both = biases[0]  # with `reset_after`, the input's bias and that of h
        biases = [Tensor(f"{name}[{i}]", row) for i, row in enumerate(both)]
    return Direction(kernel, recurrent, biases)


def _part(own: Direction, reverse: bool) -> _join.Part:
    reset_after = sizes(own, transposed=False).cell == "lstm" or len(own.biases) != 1
    return _join.part(
        own, transposed=False, orders=ORDERS, reverse=reverse, reset_after=reset_after
    )


def _directions(weights: Sequence[Any]) -> list[Direction]:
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
            directions.append(direction(own))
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
            stacklevel=5,
        )
    return fits_biases


def _infer(shapes: Sequence[Sizes]) -> _Reading:
    """The reading that fits the shapes. If several do, it has the fewest bidirectional layers."""
    fitting = _readings(shapes, ["concat"])
    if fitting == [(None, None), ("concat",)]:
        raise ValueError(
            "`weights` fits both one bidirectional layer and a stack of two, since the input is as "
            "wide as h. Pass `bidirectional=True` or `bidirectional=False`."
        )
    every = _readings(shapes, ["concat", "sum"])
    if every and not fitting:
        raise ValueError(
            f"`weights` fits only if directions are merged unit by unit, as in {_spell(every[0])}. "
            "Pass the Keras model itself, or `merge='sum'`."
        )
    if not fitting:
        return (None,) * len(shapes)  # joining these names the array that does not fit
    if others := [reading for reading in every if reading != fitting[0]]:
        warnings.warn(
            f"`weights` is read as {_spell(fitting[0])}, but it also fits "
            f"{' and '.join(map(_spell, others))}. Pass the Keras model itself, or say which with "
            "`bidirectional` and `merge`.",
            stacklevel=4,
        )
    return fitting[0]


def _readings(shapes: Sequence[Sizes], merges: Sequence[str], most: int = 6) -> list[_Reading]:
    """The first few readings that fit. The last layer's merge leaves no trace in the shapes."""

    @functools.cache
    def continuations(start: int, width: int) -> list[_Reading]:
        if start == len(shapes):
            return [()]
        if (own := shapes[start]).inputs != width:
            return []
        found: list[_Reading] = [(None, *rest) for rest in continuations(start + 1, own.units)]
        if own in shapes[start + 1 : start + 2]:
            for merge in merges if shapes[start + 2 :] else merges[:1]:
                joined = own.units * (2 if merge == "concat" else 1)
                found += [(merge, *rest) for rest in continuations(start + 2, joined)]
        return found[:most]

    return continuations(0, shapes[0].inputs)


def _spell(reading: _Reading) -> str:
    kinds = {None: "plain", "concat": "bidirectional", "sum": "summed bidirectional"}
    runs = [f"{len(list(run))} {kinds[merge]}" for merge, run in itertools.groupby(reading)]
    return f"[{', then '.join(runs)}]"
