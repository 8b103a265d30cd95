"""Makes one model of directions that were read one at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlstm._layers import structure
from jaxlstm._recurrence.activations import Named
from jaxlstm.convert import _assemble, _converted
from jaxlstm.convert._converted import Converted


class Part(NamedTuple):
    """One direction of one layer, in our layout."""

    name: str  # what the source calls its kernel, for errors
    cell: str
    direction: structure.Direction
    params: dict[str, np.ndarray]

    def describe(self) -> str:
        inputs = len(self.params["kernel"])
        return _assemble.describe(self.cell, inputs, self.direction.hidden_features)


class Layer(NamedTuple):
    parts: Sequence[Part]
    merge: str = "concat"

    def without_weights(self) -> structure.Layer:
        return structure.Layer(tuple(part.direction for part in self.parts), self.merge)


def part(
    source: _assemble.SourceWeights,
    *,
    transposed: bool = False,
    orders: Mapping[str, str] = _assemble.GATES,
    learned_state: Mapping[str, np.ndarray] | None = None,
    activations: tuple[Named, ...] = (),
    reverse: bool = False,
    reset_after: bool = True,
    clip: float | None = None,
    input_forget: bool = False,
) -> Part:
    """The keywords are those of `in_our_layout`, and the fields of `structure.Direction`."""
    cell, _, units, _ = _assemble.sizes(source, transposed)
    params = _assemble.in_our_layout(
        source, transposed=transposed, orders=orders, reset_after=reset_after
    )
    activations = activations or _converted.STANDARD_ACTIVATIONS[cell]
    direction = structure.Direction(units, activations, reverse, reset_after, clip, input_forget)
    return Part(source.kernel.name, cell, direction, {**params, **(learned_state or {})})


def join(layers: Sequence[Layer], *, flip_output: bool = False, **settings: object) -> Converted:
    """`settings` are those that all the layers share, such as `time_major`."""
    _check(layers)
    model = structure.of_layers([layer.without_weights() for layer in layers], flip_output)
    parts = [part for layer in layers for part in layer.parts]
    names = [name for name, _ in model.directions()]
    params, cell = dict(zip(names, _with_the_same_fields(parts), strict=True)), parts[0].cell
    settings["param_dtype"] = _assemble.param_dtype(params)
    if cell == "lstm":
        settings |= {"use_peepholes": "peephole" in params["layer_0"], "projection_features": None}
    return _converted.of_structure(cell, model, params, **settings)


def _with_the_same_fields(parts: Sequence[Part]) -> list[dict[str, np.ndarray]]:
    """A bias, peepholes or a learned state that only some directions have is zero in the others."""
    present = {field for part in parts for field in part.params}
    has_state = not present.isdisjoint(["initial_c", "initial_h"])

    def complete(part: Part) -> dict[str, np.ndarray]:
        kernel, units = part.params["kernel"], part.direction.hidden_features
        shapes: dict[str, tuple[int, ...]] = {}
        if "bias" in present:
            shapes["bias"] = kernel.shape[1:]
        if "bias" in present and part.cell == "gru" and part.direction.reset_after:
            shapes["recurrent_bias"] = kernel.shape[1:]
        if "peephole" in present:
            shapes["peephole"] = 3, units
        if has_state:
            shapes |= {f"initial_{s}": (units,) for s in ("ch" if part.cell == "lstm" else "h")}
        zeros = {field: np.zeros(shape, kernel.dtype) for field, shape in shapes.items()}
        return jax.tree.map(np.copy, zeros | part.params)

    return list(map(complete, parts))


def _check(layers: Sequence[Layer]) -> None:
    first = layers[0].parts[0]
    width = len(first.params["kernel"])
    for layer in layers:
        for other in layer.parts:
            _assemble.check_same_cell(first.name, first.cell, other.name, other.cell)
            if (inputs := len(other.params["kernel"])) != width:
                raise ValueError(
                    f"`{other.name}` reads {inputs} features, but its layer's input has {width}."
                )
        shape = layer.without_weights()
        units = [direction.hidden_features for direction in shape.directions]
        if not shape.is_side_by_side and len(set(units)) > 1:
            raise ValueError(f"Directions with {units} units cannot be merged by {layer.merge!r}.")
        width = shape.width(units)
