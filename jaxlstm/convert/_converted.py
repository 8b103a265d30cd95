"""What every reader returns, and how it passes to and from a layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._layers.stack import Stack, Weights

# The settings that say what a layer computes, and not how.
_MODEL = (
    "num_layers",
    "bidirectional",
    "merge",
    "reverse",
    "use_bias",
    "use_peepholes",
    "projection_features",
    "activations",
    "cell_clip",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Converted:
    """An LSTM in the terms of `jaxlstm.nnx.LSTM` and `jaxlstm.linen.LSTM`.

    Attributes:
        in_features: D.
        hidden_features: H.
        settings: Those keyword arguments of the layers that the source determines.
        params: The layers' parameter tree, as NumPy arrays. `LSTMWeights(**params["layer_0"])`
            suits `jaxlstm.lstm`. The sum of two 16-bit biases is float32, so that it is not rounded
            before `param_dtype` is known.
    """

    in_features: int
    hidden_features: int
    settings: dict[str, Any]
    params: dict[str, dict[str, Any]] = dataclasses.field(repr=False)


def layer_settings(converted: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(converted, Converted):
        raise TypeError(
            "`converted` must come from a reader such as `jaxlstm.convert.from_keras`, "
            f"but is a {type(converted).__name__}."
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


def of_layer(stack: Stack, weights: Weights) -> Converted:
    params = {
        name: {field: np.asarray(a) for field, a in own._asdict().items() if a is not None}
        for name, own in weights.items()
    }
    settings = {name: getattr(stack, name) for name in _MODEL}
    return Converted(len(params["layer_0"]["kernel"]), stack.hidden_features, settings, params)
