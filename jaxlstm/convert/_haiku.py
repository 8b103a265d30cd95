"""Reads the parameters of Haiku's LSTM and GRU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlstm.convert import _join
from jaxlstm.convert._assemble import Direction, Tensor, tensor
from jaxlstm.convert._converted import Converted

_ORDERS = {"lstm": "igfo", "gru": "zrn"}


def from_haiku(params: Mapping[str, Any], name: str | Sequence[str] | None = None) -> Converted:
    """Reads an `hk.LSTM` or `hk.GRU`, or a stack of them.

    The layer is batch-major. Pass `time_major=True` to `from_converted` for the default layout of
    `hk.dynamic_unroll`.

    Args:
        params: What the transformed function's `init` returned.
        name: The module's name, such as "encoder/~/lstm", or a list of them to stack. The default
            is the only GRU, or LSTM with "lstm" in its name.

    Example:
        >>> import haiku as hk
        >>> step = hk.transform(lambda x: hk.GRU(8)(x, jnp.zeros((2, 8))))
        >>> params = step.init(jax.random.key(0), jnp.ones((2, 3)))
        >>> layer = jaxlstm.nnx.GRU.from_converted(convert.from_haiku(params))
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"`params` must be Haiku's mapping, but is a {type(params).__name__}.")
    # An LSTM's only parameters are those of a Linear, so other modules can look like one.
    found = {
        key.removesuffix("/linear"): own
        for key, own in params.items()
        if isinstance(own, Mapping)
        and (_is_gru(own) or (key.endswith("/linear") and _is_lstm(own)))
    }
    if not found:
        raise ValueError(f"`params` has no hk.LSTM or hk.GRU among its modules: {list(params)}.")
    likely = [key for key, own in found.items() if _is_gru(own) or "lstm" in key.split("/")[-1]]
    names = likely if name is None else name if isinstance(name, list | tuple) else [name]
    if not names or not all(own in found for own in names) or (name is None and len(names) > 1):
        parts = {key: _part(key, own) for key, own in found.items()}
        lines = (f"\n  name={k!r}: {p.describe()}" for k, p in parts.items())
        raise ValueError(
            f"`name` must be one of these, or a list of them to stack, but is {name!r}:"
            + "".join(lines)
        )
    return _join.join([_join.Layer([_part(key, found[key])]) for key in map(str, names)])


def _is_gru(own: Mapping[str, Any]) -> bool:
    return own.keys() == {"w_i", "w_h", "b"}


def _is_lstm(own: Mapping[str, Any]) -> bool:
    if own.keys() != {"w", "b"} or np.ndim(own["w"]) != 2:
        return False
    rows, columns = own["w"].shape
    return columns % 4 == 0 and rows > columns // 4 and own["b"].shape == (columns,)


def _part(name: str, own: Mapping[str, Any]) -> _join.Part:
    arrays = {field: tensor(f"{name}/{field}", value) for field, value in own.items()}
    if _is_gru(own):
        direction = Direction(arrays["w_i"], arrays["w_h"], [arrays["b"]])
        part = _join.part(direction, transposed=False, orders=_ORDERS, reset_after=False)
        units = part.direction.hidden_features
        for array in part.params.values():  # Haiku's z weighs the new state, and ours the old
            array[..., units : 2 * units] *= -1
        return part
    label, both = arrays["w"]  # the rows for x, and then those for h
    units = both.shape[1] // 4
    one_for_f = Tensor("the forget bias", np.repeat(np.array([0, 0, 1, 0], both.dtype), units))
    kernels = Tensor(label, both[:-units]), Tensor(label, both[-units:])
    return _join.part(
        Direction(*kernels, [arrays["b"], one_for_f]), transposed=False, orders=_ORDERS
    )
