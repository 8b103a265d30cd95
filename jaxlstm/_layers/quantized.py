"""What the NNX and Linen layers need in order to hold int8 matrices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import serialization

from jaxlstm._runtime.int8 import QuantizedMatrix

# So that `flax.serialization.to_bytes` takes a quantised model's parameters.
serialization.register_serialization_state(
    QuantizedMatrix,
    lambda matrix: {"values": matrix.values, "scales": matrix.scales},
    lambda matrix, leaves: dataclasses.replace(matrix, **leaves),
)


def matrix_in(params: Mapping[str, Any], name: str) -> QuantizedMatrix | None:
    """The named parameter of a Linen layer, if it is quantised."""
    value = params.get(name)
    if isinstance(value, Mapping) and set(value) == {"values", "scales"}:
        raise TypeError(
            f"`{name}` is a dict of a QuantizedMatrix's leaves, as when a checkpoint is restored "
            "with no target. Give the checkpointer quantised variables of the same shapes."
        )
    return value if isinstance(value, QuantizedMatrix) else None


def no_layer(model: Any) -> ValueError:
    return ValueError(
        f"This {type(model).__name__} has no jaxlstm LSTM, GRU or SoftmaxOutput to quantise. The "
        "drop-in RNN stays in floats."
    )
