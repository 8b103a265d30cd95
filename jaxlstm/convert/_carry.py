"""Turns other libraries' states into our carry, and back."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._runtime import arguments
from jaxlstm.convert._assemble import tensor


def to_carry(layer: Any, h: Any, c: Any = None) -> tuple[Any, ...]:
    """The carry for a layer, from a state in the form that other libraries use.

    Args:
        layer: An `LSTM` or `GRU` of `jaxlstm.nnx` or `jaxlstm.linen`.
        h: [layers * directions, *batch, H], as in PyTorch, ONNX and Gluon. Or a list with a
            [*batch, H] for each layer and direction.
        c: Likewise, for an LSTM.

    Example:
        >>> layer = jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0))
        >>> h, c = torch.zeros(2, 5, 8), torch.ones(2, 5, 8)
        >>> y = layer(jnp.ones((5, 10, 3)), convert.to_carry(layer, h, c))
    """
    template, is_lstm = _template(layer)
    if is_lstm and c is None:
        raise TypeError("An LSTM's state has both `h` and `c`, but `c` is missing.")
    if not is_lstm and c is not None:
        raise TypeError("A GRU's state is `h` alone, but `c` was given.")
    given, leaves = {"c": c, "h": h} if is_lstm else {"h": h}, jax.tree.leaves(template)
    columns = []
    for i, (name, state) in enumerate(given.items()):
        widths = [leaf.shape[0] for leaf in leaves[i :: len(given)]]
        is_list = isinstance(state, list | tuple)
        arrays: Any = [_floats(name, own) for own in state] if is_list else _floats(name, state)
        shapes = [own.shape for own in arrays] if is_list or jnp.ndim(arrays) else []
        if [shape[-1:] for shape in shapes] != [(width,) for width in widths]:
            raise ValueError(
                f"`{name}` must have an entry for each layer and direction, with {widths} units, "
                f"but has the shape {shapes if is_list else jnp.shape(arrays)}. For a lone cell's "
                f"state, pass `[{name}]`."
            )
        columns.append(list(arrays))
    interleaved = [array for row in zip(*columns, strict=True) for array in row]
    if len(batches := {array.shape[:-1] for array in interleaved}) > 1:
        raise ValueError(f"Every entry of the state must have one batch shape, but has {batches}.")
    return jax.tree.unflatten(jax.tree.structure(template), interleaved)


def from_carry(layer: Any, carry: Any) -> Any:
    """Undoes `to_carry`. Returns (h, c) for an LSTM, and h for a GRU.

    Each is [layers * directions, *batch, H], or a list if the layers differ in width.

    Example:
        >>> layer = jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0))
        >>> h, c = convert.from_carry(layer, layer.initialize_carry(5))
        >>> h.shape
        (2, 5, 8)
    """
    template, is_lstm = _template(layer)
    leaves = jax.tree.leaves(carry)
    widths = [leaf.shape for leaf in jax.tree.leaves(template)]
    if [jnp.shape(leaf)[-1:] for leaf in leaves] != widths:
        raise ValueError(
            f"`carry` must be this layer's, with arrays that end in {widths}, but has the shapes "
            f"{jax.tree.map(jnp.shape, carry)}."
        )

    def stacked(arrays: list[jax.Array]) -> Any:
        return jnp.stack(arrays) if len({own.shape for own in arrays}) == 1 else arrays

    return (stacked(leaves[1::2]), stacked(leaves[::2])) if is_lstm else stacked(leaves)


def _template(layer: Any) -> tuple[Any, bool]:
    """The shapes of the layer's carry for one sequence, and whether it is an LSTM's."""
    if not hasattr(layer, "_as_converted"):
        raise TypeError(
            "`layer` must be an LSTM or GRU of jaxlstm.nnx or jaxlstm.linen, but is a "
            f"{type(layer).__name__}."
        )
    stack = layer._settings() if callable(layer._settings) else layer._settings  # Linen's, or NNX's
    return jax.eval_shape(lambda: stack.initialize_carry((), None)), stack.cell == "lstm"


def _floats(name: str, value: Any) -> jax.Array:
    return arguments.floats(name, tensor(name, value).value if hasattr(value, "detach") else value)
