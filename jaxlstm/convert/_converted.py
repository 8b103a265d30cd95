"""What every reader returns, and how it passes to and from a layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._layers.chain import Chain, Params
from jaxlstm._layers.stack import Stack, Weights
from jaxlstm._runtime.int8 import QuantizedMatrix

NAMES = {"lstm": "an LSTM", "gru": "a GRU"}

# The settings that say what a layer computes, and not how. Each cell has some more.
_MODEL = (
    *("num_layers", "bidirectional", "merge", "reverse"),
    *("use_bias", "activations", "time_major"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """An LSTM or a GRU, in the terms of the layers in `jaxlstm.nnx` and `jaxlstm.linen`.

    Attributes:
        in_features: D.
        hidden_features: H, of the first layer if they differ.
        settings: Those keyword arguments of the layers that the source determines. If the layers
            cannot describe the model, "layers" has an entry for each of its own.
        params: The layers' parameter tree, as NumPy arrays. `LSTMWeights(**params["layer_0"])`
            suits `jaxlstm.lstm`, and `GRUWeights` likewise. The sum of two 16-bit biases is
            float32, so that it is not rounded before `param_dtype` is known.
        cell: "lstm" or "gru".
    """

    in_features: int
    hidden_features: int
    settings: dict[str, Any]
    params: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    cell: str = "lstm"


def layer_settings(
    converted: Any, layer: type[Stack], overrides: Mapping[str, Any]
) -> dict[str, Any]:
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
    return {**converted.settings, **overrides}


def layer_params(converted: Converted, stack: Stack) -> dict[str, dict[str, jax.Array]]:
    """The parameters for a layer with these settings, which must leave their shapes alone."""
    initializers, key = stack.parameters(converted.in_features), jax.random.key(0)
    expected = jax.tree.map(lambda init: jax.eval_shape(init, key).shape, initializers)
    actual = jax.tree.map(jnp.shape, converted.params)
    for name in {**expected, **actual}:
        if expected.get(name) != actual.get(name):
            raise ValueError(
                f"The settings do not fit the weights, whose own are {converted.settings}: "
                f"`{name}` would be {expected.get(name)}, but is {actual.get(name)}."
            )
    return jax.tree.map(lambda array: jnp.array(array, stack.param_dtype), converted.params)


def is_chain(converted: Converted) -> bool:
    return "layers" in converted.settings


def chain_parts(converted: Converted, settings: Mapping[str, Any]) -> tuple[Chain, Params]:
    """A chain's settings and parameters. `settings` are from `layer_settings`."""
    fixed = {"cell", "layers"}
    allowed = [field.name for field in dataclasses.fields(Chain) if field.name not in fixed]
    if unknown := settings.keys() - {"layers", *allowed}:
        raise TypeError(
            f"{sorted(unknown)} cannot be set, because each layer of this model has its own "
            f"settings. These can: {allowed}."
        )
    chain = Chain(converted.cell, **settings)
    return chain, jax.tree.map(lambda a: jnp.array(a, chain.param_dtype), converted.params)


def of_any(layer: Any) -> Converted:
    """From what a writer is given."""
    converted = layer._as_converted() if hasattr(layer, "_as_converted") else layer
    if not isinstance(converted, Converted):
        raise TypeError(
            "`layer` must be a jaxlstm.nnx.LSTM or GRU, a bound one of jaxlstm.linen or a "
            f"Converted, but is a {type(layer).__name__}."
        )
    return converted


def of_chain(chain: Chain, params: Params) -> Converted:
    first = chain.layers[0].directions[0]
    settings = {name: getattr(chain, name) for name in ("layers", "flip_output", "time_major")}
    arrays = {name: jax.tree.map(np.asarray, dict(own)) for name, own in params.items()}
    return Converted(first.in_features, first.hidden_features, settings, arrays, chain.cell)


def of_layer(stack: Stack, weights: Weights) -> Converted:
    if isinstance(weights["layer_0"].kernel, QuantizedMatrix):
        raise ValueError("This layer is quantised. Convert the float layer that it was made from.")
    params = {
        name: {field: np.asarray(a) for field, a in own._asdict().items() if a is not None}
        for name, own in weights.items()
    }
    settings = {name: getattr(stack, name) for name in _MODEL + stack.model_settings}
    in_features = len(params["layer_0"]["kernel"])
    return Converted(in_features, stack.hidden_features, settings, params, stack.cell)
