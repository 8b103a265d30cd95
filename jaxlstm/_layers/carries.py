"""Takes apart the carry that a user gives to a stack, and puts the final one together."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp

from jaxlstm._layers.stack import CellCarry, Stack
from jaxlstm._recurrence import validation

# For each layer, the carry of each of its directions. None stands for zero.
ByLayer = Sequence[Sequence[CellCarry | None]]

_LSTM_FIELDS = {"c", "h"}, {"hidden", "cell"}  # ours and Haiku's


def split(stack: Stack, carry: object, name: str) -> ByLayer:
    """Checks the carry's nesting. A model of one layer may be given that layer's entry alone."""
    layers, fields = stack.structure.layers, stack.carry_fields
    array = cast(jax.Array, jax.ShapeDtypeStruct((), jnp.float32))  # only the nesting matters
    one = stack.make_carry(array, array)
    entries = [(one, one) if len(layer.directions) == 2 else one for layer in layers]
    is_bare = len(layers) == 1 and _outline(carry) == _outline(entries[0])
    if not is_bare and _outline(carry) != _outline(entries):
        entry = fields if len(fields) == 1 else f"({', '.join(fields)})"
        if any(len(layer.directions) == 2 for layer in layers):
            entry += ", or a (forward, backward) pair of them,"
        raise ValueError(
            f"`{name}` must have one {entry} for each layer, as `initialize_carry` gives: "
            f"{_outline(entries)}, but is {_outline(carry)}."
        )
    _check_named_tuples(stack, carry, name)
    form = [[one] * len(layer.directions) for layer in layers]
    return jax.tree.unflatten(jax.tree.structure(form), jax.tree.leaves(carry))


def join(finals: ByLayer, given: object) -> object:
    """The final carry. It has the containers of the one given, if any, as `lax.scan` requires."""
    if given is None:
        return tuple(tuple(pair) if len(pair) == 2 else pair[0] for pair in finals)
    return jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(finals))


def restart(carry: ByLayer, learned: ByLayer, is_reset: jax.Array) -> ByLayer:
    """The carry, with the learned state in the rows that are reset."""

    def choose(state: jax.Array, row: jax.Array) -> jax.Array:
        shape = *is_reset.shape, len(row)
        if state.shape not in (shape, row.shape):
            return state  # the cell says what is wrong with it
        row, state = (jnp.broadcast_to(a.astype(state.dtype), shape) for a in (row, state))
        return jnp.where(is_reset[..., None], row, state)

    return jax.tree.map(choose, carry, learned)


def _check_named_tuples(stack: Stack, node: object, name: str) -> None:
    """Arrays are read by position, so the fields of a named tuple must not say otherwise."""
    if not isinstance(node, tuple | list):
        return
    fields = getattr(node, "_fields", ())
    if stack.cell == "lstm" and hasattr(node[0], "shape"):
        validation.check_carry_fields(name, node)
    elif set(fields) in _LSTM_FIELDS or fields == ("backward", "forward"):
        raise TypeError(
            f"`{name}` has a {type(node).__name__} with the fields {fields} where it must have an "
            "entry for each layer, or a (forward, backward) pair, as `initialize_carry` gives."
        )
    for child in node:
        _check_named_tuples(stack, child, name)


def _outline(node: object) -> str:
    """A carry's nesting, whatever its containers are."""
    if isinstance(node, tuple | list):
        inside = ", ".join(map(_outline, node))
        return f"({inside},)" if len(node) == 1 else f"({inside})"
    return "array" if hasattr(node, "shape") else type(node).__name__
