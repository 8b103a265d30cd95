"""Makes one model of directions that were read one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._layers import structure
from jaxlstm.convert import _assemble, _converted
from jaxlstm.convert._converted import NAMES, Converted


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


def part(
    arrays: _assemble.Direction,
    *,
    transposed: bool,
    orders: Mapping[str, str] = _assemble.GATES,
    state: Mapping[str, np.ndarray] | None = None,
    **settings: Any,
) -> Part:
    """`settings` are fields of `structure.Direction`, and `state` has any learned initial state."""
    reset_after = settings.get("reset_after", True)
    alone = _assemble.assemble(
        [[arrays]], transposed=transposed, orders=orders, reset_after=reset_after
    )
    params = alone.params["layer_0"] | dict(state or {})
    activations = settings.pop("activations", _converted.STANDARD_ACTIVATIONS[alone.cell])
    units = len(params["recurrent_kernel"])
    direction = structure.Direction(units, structure.frozen(activations), **settings)
    return Part(arrays.kernel.name, alone.cell, direction, params)


def join(layers: Sequence[Layer], *, flip_output: bool = False, **settings: object) -> Converted:
    """`settings` are those that all the layers share, such as `time_major`."""
    _check(layers)
    parts = {
        name: direction
        for index, layer in enumerate(layers)
        for name, direction in zip(structure.names(index), layer.parts, strict=False)
    }
    params, cell = _with_the_same_fields(parts), parts["layer_0"].cell
    dtypes = {p[name].dtype for p in params.values() for name in ("kernel", "recurrent_kernel")}
    with jax.numpy_dtype_promotion("standard"):
        settings["param_dtype"] = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
    if cell == "lstm":
        settings |= {"use_peepholes": "peephole" in params["layer_0"], "projection_features": None}
    model = [structure.Layer(tuple(p.direction for p in both), merge) for both, merge in layers]
    return _converted.of_structure(
        cell, structure.of_layers(model, flip_output), params, **settings
    )


def _with_the_same_fields(parts: Mapping[str, Part]) -> dict[str, dict[str, np.ndarray]]:
    """A bias, peepholes or a learned state that only some directions have is zero in the others."""
    present = {field for part in parts.values() for field in part.params}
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

    return {name: complete(part) for name, part in parts.items()}


def _check(layers: Sequence[Layer]) -> None:
    first = layers[0].parts[0]
    width = len(first.params["kernel"])
    for parts, merge in layers:
        for other in parts:
            if other.cell != first.cell:
                raise ValueError(
                    f"The layers must have one kind of cell, but `{first.name}` is that of "
                    f"{NAMES[first.cell]} and `{other.name}` that of {NAMES[other.cell]}. Convert "
                    "each by itself."
                )
            if (inputs := len(other.params["kernel"])) != width:
                raise ValueError(
                    f"`{other.name}` reads {inputs} features, but its layer's input has {width}."
                )
        units = [side.direction.hidden_features for side in parts]
        is_side_by_side = merge in ("concat", "separate")
        if not is_side_by_side and len(set(units)) > 1:
            raise ValueError(f"Directions with {units} units cannot be merged by {merge!r}.")
        width = sum(units) if is_side_by_side else units[0]
