"""Turns other libraries' states into our carry, and back."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._layers import carries
from jaxlstm._layers.stack import Stack, StackCarry
from jaxlstm._runtime import arguments
from jaxlstm.convert._assemble import tensor


def to_carry(layer: object, h: object, c: object = None) -> StackCarry:
    """The carry for a layer, from a state in the form that other libraries use.

    Args:
        layer: An `LSTM` or `GRU` of `jaxlstm.nnx` or `jaxlstm.linen`.
        h: [layers * directions, *batch, H], as in PyTorch, ONNX and Gluon. Or a list with a
            [*batch, H] for each layer and direction.
        c: Likewise, for an LSTM.

    Examples:
        >>> layer = jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0))
        >>> h, c = torch.zeros(2, 5, 8), torch.ones(2, 5, 8)
        >>> y = layer(jnp.ones((5, 10, 3)), convert.to_carry(layer, h, c))
    """
    stack, template = _template(layer)
    is_lstm = stack.cell == "lstm"
    for name, state in ("h", h), ("c", c):
        if fields := getattr(state, "_fields", None):
            raise TypeError(
                f"`{name}` must be one part of the state, but is a {type(state).__name__} with the "
                f"fields {fields}. Pass them apart, as in `to_carry(layer, [state.hidden], "
                "[state.cell])` for Haiku."
            )
    if is_lstm and c is None:
        raise TypeError("An LSTM's state has both `h` and `c`, but `c` is missing.")
    if not is_lstm and c is not None:
        raise TypeError("A GRU's state is `h` alone, but `c` was given.")
    given = {"c": c, "h": h} if is_lstm else {"h": h}
    widths = [array.shape[0] for array in jax.tree.leaves(template)]
    columns = [
        _entries(name, state, widths[i :: len(given)])
        for i, (name, state) in enumerate(given.items())
    ]
    interleaved = [array for row in zip(*columns, strict=True) for array in row]
    if len(batches := {array.shape[:-1] for array in interleaved}) > 1:
        raise ValueError(f"Every entry of the state must have one batch shape, but has {batches}.")
    return jax.tree.unflatten(jax.tree.structure(template), interleaved)


def from_carry(layer: object, carry: object) -> Any:
    """Undoes `to_carry`. Returns (h, c) for an LSTM, and h for a GRU.

    Each is [layers * directions, *batch, H], or a list if the layers differ in width.

    Examples:
        >>> layer = jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0))
        >>> h, c = convert.from_carry(layer, layer.initialize_carry(5))
        >>> h.shape
        (2, 5, 8)
    """
    stack, template = _template(layer)
    leaves = jax.tree.leaves(carry)
    widths = [leaf.shape for leaf in jax.tree.leaves(template)]
    if [jnp.shape(leaf)[-1:] for leaf in leaves] != widths:
        raise ValueError(
            f"`carry` must be this layer's, with arrays that end in {widths}, but has the shapes "
            f"{jax.tree.map(jnp.shape, carry)}."
        )

    carries.split(stack, carry, "carry")  # which refuses another library's order of the arrays

    def stacked(arrays: list[jax.Array]) -> jax.Array | list[jax.Array]:
        return jnp.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays

    if stack.cell == "lstm":
        return stacked(leaves[1::2]), stacked(leaves[::2])
    return stacked(leaves)


def _template(layer: object) -> tuple[Stack, StackCarry]:
    """The layer's settings, and the shapes of its carry for one sequence."""
    if not hasattr(layer, "_as_converted") or not hasattr(layer, "_settings"):
        raise TypeError(
            "`layer` must be an LSTM or GRU of jaxlstm.nnx or jaxlstm.linen, but is a "
            f"{type(layer).__name__}."
        )
    stack = layer._settings() if callable(layer._settings) else layer._settings  # Linen's, or NNX's
    return stack, jax.eval_shape(lambda: stack.initialize_carry((), None))


def _entries(name: str, state: object, widths: list[int]) -> list[jax.Array]:
    """One part of a state, as an array for each layer and direction."""
    shape: object
    if isinstance(state, list | tuple):
        entries = [_floats(name, entry) for entry in state]
        shape = [entry.shape for entry in entries]
    else:
        stacked = _floats(name, state)
        entries, shape = list(stacked) if stacked.ndim else [], stacked.shape
    if [entry.shape[-1:] for entry in entries] != [(width,) for width in widths]:
        raise ValueError(
            f"`{name}` must have an entry for each layer and direction, with {widths} units, "
            f"but has the shape {shape}. For a lone cell's state, pass `[{name}]`."
        )
    return entries


def _floats(name: str, value: object) -> jax.Array:
    return arguments.floats(name, tensor(name, value).value if hasattr(value, "detach") else value)
