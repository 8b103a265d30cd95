"""Keras's weight lists, which do not record where one layer ends and the next begins."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax.typing import ArrayLike

from jaxlstm._runtime import arguments
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import Sizes, SourceWeights, Tensor, sizes, tensor
from jaxlstm.convert._converted import Converted

ORDERS = {"lstm": "ifgo", "gru": "zrn"}

_RESET_AFTER = (
    "Only a bias shows a GRU's `reset_after`. Keras 3's default is True, and that of Keras before "
    "TensorFlow 2 was False."
)

_Merges = tuple[str | None, ...]  # for each layer its merge, or None if it has one direction


class _Reading(NamedTuple):
    directions: list[SourceWeights]
    merges: _Merges

    def as_arguments(self) -> str:
        """What selects this reading."""
        if "sum" in self.merges and "concat" in self.merges[:-1]:
            return "layers that differ in their merge, which only the model itself can give"
        merge = ', merge="sum"' if "sum" in self.merges else ""
        text = f"bidirectional={tuple(map(bool, self.merges))}{merge}"
        return f"{text}, for layers {'with' if self.directions[0].biases else 'without'} biases"


def read(
    weights: Sequence[ArrayLike], bidirectional: bool | Sequence[bool] | None, merge: str
) -> Converted:
    if merge not in ("concat", "sum", "separate"):
        raise ValueError(
            f"`merge` must be 'concat', 'sum' or 'separate', but is {merge!r}. For Keras's other "
            "merges, pass the layer or the model itself."
        )
    if not weights:
        raise ValueError("`weights` is empty. Keras makes a layer's weights when it is built.")
    tensors = [tensor(f"weights[{i}]", value) for i, value in enumerate(weights)]
    groupings = [_directions(tensors, has_biases) for has_biases in _bias_options(tensors)]
    if bidirectional is None and merge == "concat":
        readings = _by_shapes(groupings)
    else:
        readings = _as_told(groupings, True if bidirectional is None else bidirectional, merge)
    if len(readings) > 1:
        lines = dict.fromkeys(f"\n  {reading.as_arguments()}" for reading in readings)
        raise ValueError(
            "The shapes in `weights` fit several models. Pass the Keras model itself, or say "
            f"which of its layers are bidirectional, as in one of these:{''.join(lines)}"
        )
    ((directions, merges),) = readings
    remaining, layers = iter(directions), []
    for joined_by in merges:
        reverses = (False, True) if joined_by else (False,)
        parts = [_part(next(remaining), reverse) for reverse in reverses]
        layers.append(_join.Layer(parts, joined_by or "concat"))
    converted = _join.join(layers)
    if converted.cell == "gru" and not directions[0].biases:
        converted.settings.pop("reset_after", None)
        return dataclasses.replace(converted, unset={"reset_after": _RESET_AFTER})
    return converted


def field_names(has_bias: bool) -> list[str]:
    return ["kernel", "recurrent_kernel", "bias"] if has_bias else ["kernel", "recurrent_kernel"]


def of_cell(arrays: Sequence[Tensor]) -> SourceWeights:
    """From a cell's kernel, its recurrent kernel and any bias."""
    kernel, recurrent, *biases = arrays
    cell, _, units, _ = sizes(SourceWeights(kernel, recurrent), transposed=False)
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
    return SourceWeights(kernel, recurrent, biases)


def _part(arrays: SourceWeights, reverse: bool) -> _join.Part:
    reset_after = sizes(arrays, transposed=False).cell == "lstm" or len(arrays.biases) != 1
    return _join.part(arrays, orders=ORDERS, reverse=reverse, reset_after=reset_after)


def _bias_options(tensors: Sequence[Tensor]) -> list[bool]:
    """The possible answers to whether every third array is a bias.

    Both may be, since a GRU's bias can have the shape [2, 3H], and so can a kernel.
    """
    shapes = [array.shape for _, array in tensors]
    if len(shapes) < 3 or len(shapes[2]) != 2:
        return [len(shapes) > 2 and len(shapes[2]) == 1]
    recurrent = shapes[1]
    if len(recurrent) != 2 or shapes[2] != (2, 3 * recurrent[0]):
        return [False]
    if len(shapes) % 2 or set(shapes[1::2]) != {recurrent}:  # they are no pairs of kernels
        return [True]
    fits_biases = (
        len(shapes) % 3 == 0
        and set(shapes[2::3]) == {shapes[2]}
        and set(shapes[1::3]) == {recurrent}
    )
    return [True, False] if fits_biases else [False]


def _directions(tensors: Sequence[Tensor], has_biases: bool) -> list[SourceWeights]:
    fields, directions = field_names(has_biases), []
    for start in range(0, len(tensors), len(fields)):
        arrays = tensors[start : start + len(fields)]
        if len(arrays) > 1:
            # Another kind of layer is a likelier fault than a short list.
            directions.append(of_cell(arrays))
        if len(arrays) < len(fields):
            raise ValueError(
                f"`weights` must hold {', '.join(fields)} for each layer, but has no "
                f"{fields[len(arrays)]} after `{arrays[-1].name}`."
            )
    return directions


def _as_told(
    groupings: Sequence[list[SourceWeights]], bidirectional: bool | Sequence[bool], merge: str
) -> list[_Reading]:
    """The readings that have as many directions as `bidirectional` implies."""
    is_each = isinstance(bidirectional, Sequence)
    given = bidirectional if isinstance(bidirectional, Sequence) else [bidirectional]
    flags = [arguments.flag("bidirectional", flag) for flag in given]
    if merge != "concat" and not any(flags):
        raise ValueError(f"`merge={merge!r}` needs `bidirectional=True`.")
    readings, count = [], len(flags) + sum(flags)
    for directions in groupings:
        repeats = 1 if is_each else len(directions) // count
        if repeats * count == len(directions):
            merges = tuple(merge if flag else None for flag in flags * repeats)
            readings.append(_Reading(directions, merges))
    if not readings:
        raise ValueError(
            "`weights` must hold two directions for each bidirectional layer and one for each "
            f"other, but holds {len(groupings[0])}, and `bidirectional` is {bidirectional!r}."
        )
    return readings


def _by_shapes(groupings: Sequence[list[SourceWeights]]) -> list[_Reading]:
    """The readings in which each layer is as wide as the output of the one before."""
    readings = [
        _Reading(directions, merges)
        for directions in groupings
        for merges in _fitting([sizes(arrays, transposed=False) for arrays in directions])
    ]
    if len(readings) == 1 and "sum" in readings[0].merges:  # or "mul", or "ave"
        raise ValueError(
            "`weights` fits only if directions are merged unit by unit. Pass the Keras model "
            f"itself, or say so. It fits {readings[0].as_arguments()}."
        )
    # If none fits, joining plain layers names the array that is at fault.
    return readings or [_Reading(groupings[0], (None,) * len(groupings[0]))]


def _fitting(shapes: Sequence[Sizes], most: int = 6) -> list[_Merges]:
    """The first few readings that fit. The last layer's merge leaves no trace in the shapes."""

    @functools.cache
    def continuations(start: int, width: int) -> list[_Merges]:
        if start == len(shapes):
            return [()]
        if (first := shapes[start]).inputs != width:
            return []
        found: list[_Merges] = [(None, *rest) for rest in continuations(start + 1, first.units)]
        if first in shapes[start + 1 : start + 2]:
            for merge in ("concat", "sum") if shapes[start + 2 :] else ("concat",):
                joined = first.units * (2 if merge == "concat" else 1)
                found += [(merge, *rest) for rest in continuations(start + 2, joined)]
        return found[:most]

    return continuations(0, shapes[0].inputs)
