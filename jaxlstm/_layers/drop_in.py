"""What the NNX and Linen stand-ins for Flax's `RNN` have in common."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences

from jaxlstm._cells.gru import GRUWeights, gru
from jaxlstm._cells.lstm import LSTMWeights, lstm
from jaxlstm._recurrence import validation
from jaxlstm._recurrence.activations import JAX_NAMES, Named, name_of
from jaxlstm._runtime import arguments


def refusal(cell: Any, reason: str) -> str:
    return f"`cell` is a {type(cell).__name__}, which cannot be fused: {reason}. Use Flax's RNN."


def check_cell(cell: Any, known: Sequence[type]) -> None:
    """The cell must compute what one of the `known` classes does, with activations that we have."""
    base = next((kind for kind in known if isinstance(cell, kind)), None)
    if base is None:
        names = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in known)
        raise TypeError(refusal(cell, f"it is not a {names}"))
    for name in ("__call__", "num_feature_axes"):
        if overrides(cell, base, name):
            raise TypeError(refusal(cell, f"it overrides `{base.__name__}.{name}`"))
    activations(cell)


def overrides(module: Any, base: type, name: str) -> bool:
    return getattr(type(module), name) is not getattr(base, name)


def activations(cell: Any) -> tuple[Named, Named]:
    return _activation(cell, "gate_fn"), _activation(cell, "activation_fn")


def _activation(cell: Any, field: str) -> Named:
    function = getattr(cell, field)
    if name := name_of(function):
        return name
    given = getattr(function, "__name__", function)
    raise ValueError(refusal(cell, f"its `{field}` is {given}, and not one of JAX's {JAX_NAMES}"))


def options(rnn: Any, **given: Any) -> dict[str, bool]:
    """A call's flags. Where one is None, the module's attribute stands in."""
    return {name: bool(getattr(rnn, name) if v is None else v) for name, v in given.items()}


def step_shape(inputs: Any, time_major: bool) -> tuple[int, ...]:
    """The shape of one step's input, which is what a cell's `initialize_carry` takes."""
    shape = arguments.array("inputs", inputs).shape
    if len(shape) < 2:
        layout = "[T, *batch, D]" if time_major else "[*batch, T, D]"
        raise ValueError(f"`inputs` must have shape {layout}, but has {shape}.")
    return shape[1:] if time_major else (*shape[:-2], shape[-1])


def check_carry(carry: Any, is_gru: bool) -> tuple[jax.Array, ...]:
    """Its arrays: (h,) for a GRU, and (c, h) for an LSTM."""
    is_sequence = isinstance(carry, tuple | list)
    if is_gru and not is_sequence:
        return (arguments.array("initial_carry", carry),)
    if is_gru or not is_sequence or len(carry) != 2:
        rule = "one array, h, for a GRU cell" if is_gru else "a pair (c, h)"
        shapes = jax.tree.map(jnp.shape, carry)
        raise TypeError(f"`initial_carry` must be {rule}, but has the shapes {shapes}.")
    validation.check_carry_fields("initial_carry", carry)
    return tuple(arguments.array(f"initial_carry[{i}]", array) for i, array in enumerate(carry))


def run(
    cell: Any,
    parts: LSTMWeights | GRUWeights,
    inputs: Any,
    carry: tuple[jax.Array, ...],
    seq_lengths: Any,
    *,
    dtype: Any,
    return_carry: bool,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
    **settings: Any,
) -> Any:
    """What Flax's `RNN` returns.

    Each field of `parts` is None or a list of arrays, in the order of the gates. `carry` is from
    `check_carry`, and `settings` go to `jaxlstm.lstm` or `jaxlstm.gru`.
    """
    inputs, memory, h = arguments.array("inputs", inputs), carry[0], carry[-1]
    with jax.numpy_dtype_promotion("standard"):
        weights = type(parts)(*(part and jnp.concatenate(part, axis=-1) for part in parts))
        if dtype is None:
            dtype = jnp.result_type(inputs, h, *jax.tree.leaves(weights))
        # Flax's cells never narrow their memory, and they compute the output from it.
        result_type = jnp.result_type(dtype, memory)
    x, memory, (gate, squash) = inputs.astype(dtype), memory.astype(result_type), activations(cell)
    settings |= {"seq_lengths": seq_lengths, "reverse": reverse, "time_major": time_major}
    final: Any
    if isinstance(weights, GRUWeights):
        final, y = gru(x, weights, memory, activations=(gate, squash), **settings)
    else:
        start = memory, h.astype(dtype)
        final, y = lstm(x, weights, start, activations=(gate, squash, squash), **settings)
    if reverse and not keep_order and y.size:
        if seq_lengths is not None:
            steps = y.shape[0 if time_major else -2]
            seq_lengths = arguments.lengths("seq_lengths", seq_lengths, steps)
        y = flip_sequences(y, seq_lengths, y.ndim - 2, time_major)
    final, y = jax.tree.map(lambda array: array.astype(result_type), (final, y))
    return (final, y) if return_carry else y
