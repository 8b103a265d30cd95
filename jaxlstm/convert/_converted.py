"""What every reader returns, and how it passes to and from a layer."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cells import gru, lstm
from jaxlstm._layers import structure
from jaxlstm._layers.stack import Params, Stack
from jaxlstm._runtime import arguments
from jaxlstm._runtime.int8 import QuantizedMatrix

NAMES = {"lstm": "an LSTM", "gru": "a GRU"}
STANDARD_ACTIVATIONS: dict[str, tuple[str, ...]] = {"lstm": lstm.STANDARD, "gru": gru.STANDARD}

# The settings that an imported `_structure` takes the place of.
_STRUCTURAL = {*structure.DEFAULTS, "activations", "cell_clip"}


@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """An LSTM or a GRU, in the terms of the layers in `jaxlstm.nnx` and `jaxlstm.linen`.

    Attributes:
        in_features: D.
        hidden_features: H, or a tuple with each layer's if they differ.
        settings: Those keyword arguments of the layers that the source determines.
        params: The layers' parameter tree, as NumPy arrays. `LSTMWeights(**params["layer_0"])`
            suits `jaxlstm.lstm`, and `GRUWeights` likewise. The sum of two 16-bit biases is
            float32, so that it is not rounded before `param_dtype` is known.
        cell: "lstm" or "gru".
        unset: The settings that the source does not record, each with a sentence that says what to
            pass. `from_converted` raises until it is given them all.

    Examples:
        >>> converted = convert.from_torch(torch.nn.GRU(3, 8))
        >>> converted.cell, converted.in_features, converted.hidden_features
        ('gru', 3, 8)
    """

    in_features: int
    hidden_features: int | tuple[int, ...]
    settings: dict[str, Any]
    params: dict[str, dict[str, np.ndarray]] = dataclasses.field(repr=False)
    cell: str = "lstm"
    unset: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"unset": {}} | state)  # which a pickle from version 0.2 lacks


def _check_set(converted: Converted, given: Collection[str], remedy: str) -> None:
    if missing := {name: why for name, why in converted.unset.items() if name not in given}:
        names = " or ".join(f"`{name}`" for name in missing)
        raise ValueError(
            f"The source does not record {names}. {' '.join(missing.values())} {remedy}"
        )


def layer_settings(
    converted: object, layer: type[Stack], overrides: Mapping[str, object]
) -> dict[str, object]:
    """The keywords of the layer's constructor: the reader's, and then the caller's."""
    if not isinstance(converted, Converted):
        raise TypeError(
            "`converted` must come from a reader such as `jaxlstm.convert.from_keras`, "
            f"but is a {type(converted).__name__}."
        )
    if converted.cell != layer.cell:
        theirs, ours = converted.cell.upper(), layer.cell.upper()
        raise ValueError(
            f"These are the weights of {NAMES[converted.cell]}, and this layer is "
            f"{NAMES[layer.cell]}. Use `{theirs}` in place of `{ours}`."
        )
    _check_set(converted, overrides, "Pass it to `from_converted` or `from_torch`.")
    settings = {**converted.settings, **overrides}
    if "_structure" not in converted.settings:
        return settings
    if fixed := (overrides.keys() & _STRUCTURAL) - converted.unset.keys():
        raise TypeError(
            f"{sorted(fixed)} cannot be set, because this model's layers have settings that the "
            "constructor cannot express."
        )
    if "reset_after" in converted.unset:
        reset_after = arguments.flag("reset_after", settings.pop("reset_after"))
        settings["_structure"] = structure_of(converted).with_reset_after(reset_after)
    return settings


def layer_params(converted: Converted, stack: Stack) -> dict[str, dict[str, jax.Array]]:
    """The parameters for a layer with these settings, which must leave their shapes alone."""
    initializers, key = stack.parameters(converted.in_features), jax.random.key(0)
    expected = jax.tree.map(lambda init: jax.eval_shape(init, key).shape, initializers)
    params = {name: dict(fields) for name, fields in converted.params.items()}
    for name in params.keys() & expected.keys():  # a state that is still to be learned starts at 0
        for field in expected[name].keys() & {"initial_c", "initial_h"}:
            params[name].setdefault(field, np.zeros(expected[name][field], np.float32))
    actual = jax.tree.map(jnp.shape, params)
    for name in {**expected, **actual}:
        if expected.get(name) != actual.get(name):
            raise ValueError(
                f"The settings do not fit the weights, whose own are {converted.settings}: "
                f"`{name}` would be {expected.get(name)}, but is {actual.get(name)}."
            )
    return jax.tree.map(lambda array: jnp.array(array, stack.param_dtype), params)


def structure_of(converted: Converted) -> structure.Structure:
    defaults = {"activations": STANDARD_ACTIVATIONS[converted.cell]}
    settings = defaults | converted.settings | {"hidden_features": converted.hidden_features}
    return structure.from_settings(settings)


def of_structure(
    cell: str,
    model: structure.Structure,
    params: dict[str, dict[str, np.ndarray]],
    **settings: object,
) -> Converted:
    """`settings` are those that neither the structure nor the names in `params` show."""
    fields = params["layer_0"].keys()
    units, of_model = structure.to_settings(model)
    settings |= of_model | {"use_bias": "bias" in fields}
    if "initial_h" in fields:
        settings["learn_initial_state"] = True
    if cell == "lstm":
        settings.pop("reset_after", None)
    return Converted(len(params["layer_0"]["kernel"]), units, settings, params, cell)


def of_any(layer: object, *, unused: Collection[str] = ()) -> Converted:
    """From what a writer is given. Only the settings that it leaves `unused` may be unset."""
    converted = layer._as_converted() if hasattr(layer, "_as_converted") else layer
    if not isinstance(converted, Converted):
        raise TypeError(
            "`layer` must be a jaxlstm.nnx.LSTM or GRU, a bound one of jaxlstm.linen or a "
            f"Converted, but is a {type(layer).__name__}."
        )
    _check_set(converted, unused, "Pass it to `from_converted`, and write the layer that you get.")
    return converted


def of_layer(stack: Stack, params: Params) -> Converted:
    if isinstance(params["layer_0"]["kernel"], QuantizedMatrix):
        raise ValueError("This layer is quantised. Convert the float layer that it was made from.")
    arrays = {name: jax.tree.map(np.asarray, dict(fields)) for name, fields in params.items()}
    settings = {name: getattr(stack, name) for name in ("time_major", *stack.model_settings)}
    if stack.requires:
        settings["requires"] = stack.requires
    return of_structure(stack.cell, stack.structure, arrays, **settings)
