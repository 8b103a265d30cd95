"""Makes one model of directions that were read one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cells import gru, lstm
from jaxlstm._layers import chain
from jaxlstm.convert import _assemble
from jaxlstm.convert._converted import NAMES, Converted


class Part(NamedTuple):
    """One direction of one layer, in our layout."""

    name: str  # what the source calls its kernel, for errors
    cell: str
    direction: chain.Direction
    params: dict[str, np.ndarray]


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
    """`settings` are fields of `chain.Direction`, and `state` has any learned initial state."""
    reset_after = settings.get("reset_after", True)
    alone = _assemble.assemble(
        [[arrays]], transposed=transposed, orders=orders, reset_after=reset_after
    )
    params = alone.params["layer_0"] | dict(state or {})
    settings.setdefault("activations", lstm.STANDARD if alone.cell == "lstm" else gru.STANDARD)
    direction = chain.Direction(alone.in_features, alone.hidden_features, (*params,), **settings)
    return Part(arrays.kernel.name, alone.cell, direction, params)


def join(layers: Sequence[Layer], *, flip_output: bool = False, **settings: Any) -> Converted:
    """A model with the settings of `LSTM` or `GRU` if they can describe it, and otherwise a chain.

    `settings` are those that the two have in common, such as `time_major`.
    """
    _check(layers)
    parts = {
        name: own
        for index, layer in enumerate(layers)
        for name, own in zip(chain.names(index), layer.parts, strict=False)
    }
    params, first = {name: own.params for name, own in parts.items()}, parts["layer_0"]
    dtypes = {own[name].dtype for own in params.values() for name in ("kernel", "recurrent_kernel")}
    with jax.numpy_dtype_promotion("standard"):
        settings["param_dtype"] = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
    if flip_output or not _is_uniform(layers):
        own = (chain.Layer(tuple(p.direction for p in both), merge) for both, merge in layers)
        settings |= {"layers": tuple(own), "flip_output": flip_output}
    else:
        # A bias or peepholes that only some of the layers have are zero in the others.
        zeros = {field: np.zeros_like(a) for own in params.values() for field, a in own.items()}
        params = {name: jax.tree.map(np.copy, zeros | own) for name, own in params.items()}
        settings |= {
            "num_layers": len(layers),
            "bidirectional": len(layers[0].parts) == 2,
            "merge": layers[-1].merge,
            "reverse": first.direction.reverse,
            "activations": first.direction.activations,
            "use_bias": "bias" in zeros,
        }
        if first.cell == "lstm":
            settings |= {"use_peepholes": "peephole" in zeros, "projection_features": None}
        else:
            settings["reset_after"] = first.direction.reset_after
    sizes = first.direction.in_features, first.direction.hidden_features
    return Converted(*sizes, settings, params, first.cell)


def _check(layers: Sequence[Layer]) -> None:
    first = layers[0].parts[0]
    width = first.direction.in_features
    for parts, merge in layers:
        for own in parts:
            if own.cell != first.cell:
                raise ValueError(
                    f"The layers must have one kind of cell, but `{first.name}` is that of "
                    f"{NAMES[first.cell]} and `{own.name}` that of {NAMES[own.cell]}. Convert "
                    "each by itself."
                )
            if own.direction.in_features != width:
                raise ValueError(
                    f"`{own.name}` reads {own.direction.in_features} features, but the input of "
                    f"its layer has {width}."
                )
        units = [own.direction.hidden_features for own in parts]
        is_side_by_side = merge in ("concat", "separate")
        if not is_side_by_side and len(set(units)) > 1:
            raise ValueError(f"Directions with {units} units cannot be merged by {merge!r}.")
        width = sum(units) if is_side_by_side else units[0]


def _is_uniform(layers: Sequence[Layer]) -> bool:
    directions = [own.direction for layer in layers for own in layer.parts]
    orders = {tuple(own.direction.reverse for own in layer.parts) for layer in layers}
    merges = {"concat" if layer.merge == "separate" else layer.merge for layer in layers}
    return (
        len({(own.hidden_features, own.activations, own.reset_after) for own in directions}) == 1
        and not any(own.clip is not None or own.input_forget for own in directions)
        and not any({*own.fields} & {*chain.STATE_FIELDS} for own in directions)
        and orders in ({(False,)}, {(True,)}, {(False, True)})
        and merges in ({"concat"}, {"sum"})
    )
