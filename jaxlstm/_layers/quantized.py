"""What the NNX and Linen layers need in order to hold int8 matrices."""

from collections.abc import Mapping

import jax
from flax import serialization

from jaxlstm._cells.any_cell import quantize_fields
from jaxlstm._layers import structure
from jaxlstm._layers.stack import Params, Stack
from jaxlstm._runtime import int8
from jaxlstm._runtime.int8 import QuantizedMatrix


def _restore(target: QuantizedMatrix, stored: object) -> QuantizedMatrix:
    names, where = list(int8.leaves(target)), serialization.current_path()
    if not isinstance(stored, Mapping):
        raise ValueError(f"The target is quantised at {where}, and the checkpoint is not.")
    if set(stored) != set(names):
        raise ValueError(
            f"The target has the leaves {names} at {where}, but the checkpoint has {list(stored)}. "
            f"Quantise the target with `int8_input={'scales' in stored}`, as the checkpoint was."
        )
    return jax.tree.unflatten(jax.tree.structure(target), [stored[name] for name in names])


# So that `flax.serialization` takes a quantised model's parameters.
serialization.register_serialization_state(QuantizedMatrix, int8.leaves, _restore)


def of_stack(
    prefix: str, stack: Stack, params: Params, int8_input: bool
) -> dict[str, dict[str, QuantizedMatrix]]:
    """The matrices of each layer and direction, quantised. `prefix` starts their names in errors.

    Nothing says what a stack is given, so its first layer is taken to read the model's own input.
    """
    return {
        name: quantize_fields(
            f"{prefix}{name}",
            stack.weights(params[name]),
            int8_input or name not in structure.names(0),
        )
        for name, _ in stack.structure.directions()
    }


def matrix_in(params: Mapping[str, object], name: str) -> QuantizedMatrix | None:
    """The named parameter of a Linen layer, if it is quantised."""
    value = params.get(name)
    int8.check_restored(name, value)
    return value if isinstance(value, QuantizedMatrix) else None


def no_layer(model: object) -> ValueError:
    return ValueError(
        f"This {type(model).__name__} has no jaxlstm LSTM, GRU or SoftmaxOutput to quantise. The "
        "drop-in RNN stays in floats."
    )
