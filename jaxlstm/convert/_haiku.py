"""Reads the parameters of Haiku's LSTM and GRU."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxlstm.convert import _join
from jaxlstm.convert._assemble import SourceWeights, Tensor, tensor
from jaxlstm.convert._converted import Converted

Arrays = Mapping[str, ArrayLike]  # the parameters of one module

_ORDERS = {"lstm": "igfo", "gru": "zrn"}
_GRU_FIELDS = {"w_i", "w_h", "b"}
_LAYOUT = (
    "It is what the model gave `hk.dynamic_unroll` or `hk.static_unroll`, whose default is True. "
    "If you only call `step`, either value will do."
)


def from_haiku(params: Mapping[str, Arrays], name: str | Sequence[str] | None = None) -> Converted:
    """Reads an `hk.LSTM` or `hk.GRU`, or a stack of them.

    The parameters do not record the layout, so `from_converted` needs `time_major`.

    Args:
        params: What the transformed function's `init` returned.
        name: The module's name, such as "encoder/~/lstm", or a list of them to stack. It can be
            left out if only one module may be recurrent, and it is a GRU or has "lstm" in its name.

    Examples:
        >>> import haiku as hk
        >>> step = hk.transform(lambda x: hk.GRU(8)(x, jnp.zeros((2, 8))))
        >>> params = step.init(jax.random.key(0), jnp.ones((2, 3)))
        >>> layer = jaxlstm.nnx.GRU.from_converted(convert.from_haiku(params), time_major=True)
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"`params` must be Haiku's mapping, but is a {type(params).__name__}.")
    modules = {key: arrays for key, arrays in params.items() if isinstance(arrays, Mapping)}
    cells = _cells(modules)
    if not cells:
        raise ValueError(f"`params` has no hk.LSTM or hk.GRU among its modules: {list(params)}.")
    others = _other_cores(modules)
    if name is None:
        names = _only_cell(modules, cells, others)
    else:
        names = [name] if isinstance(name, str) or not isinstance(name, Sequence) else list(name)
    if not names or not all(key in cells for key in names):
        lines = [f"name={key!r}: {_part(key, arrays).describe()}" for key, arrays in cells.items()]
        lines += [f"{key!r} may be {kind}, which cannot be read" for key, kind in others.items()]
        raise ValueError(
            f"`name` must be one of these, or a list of them to stack, but is {name!r}:\n  "
            + "\n  ".join(lines)
        )
    for key in names:
        if extras := _extras(modules, key):
            raise ValueError(
                f"`params` has parameters under {key!r} that are no part of an hk.LSTM or hk.GRU: "
                f"{extras}. Remove them if the cell does not use them."
            )
    converted = _join.join([_join.Layer([_part(key, cells[key])]) for key in names])
    return dataclasses.replace(converted, unset={"time_major": _LAYOUT})


def _cells(modules: Mapping[str, Arrays]) -> dict[str, Arrays]:
    """Every module that may be a cell. An LSTM has only a Linear, so others can look like one."""
    return {
        key if _is_gru(arrays) else key.removesuffix("/linear"): arrays
        for key, arrays in modules.items()
        # Haiku marks with "~" what a constructor makes, and an LSTM makes its Linear when called.
        if _is_gru(arrays)
        or (key.endswith("/linear") and not key.endswith("~/linear") and _fits_lstm(arrays))
    }


def _only_cell(
    modules: Mapping[str, Arrays], cells: Mapping[str, Arrays], others: Mapping[str, str]
) -> list[str]:
    """The one cell, if there is no doubt that it is one and that no other module is recurrent."""
    certain = [key for key in cells if _is_gru(cells[key]) or "lstm" in key.split("/")[-1]]
    possible = [key for key in cells if key in certain or not _extras(modules, key)]
    return certain if len(possible) == 1 and not others else []


def _extras(modules: Mapping[str, Arrays], name: str) -> list[str]:
    """What lies under a cell's name besides its own weights, such as a subclass's layer norm."""
    is_gru = _is_gru(modules.get(name, {}))
    holder = name if is_gru else f"{name}/linear"
    extras = [key for key in modules if f"{key}/".startswith(f"{name}/") and key != holder]
    fields = modules[name] if is_gru else ()
    return extras + [f"{name}/{field}" for field in fields if field not in _GRU_FIELDS]


def _other_cores(modules: Mapping[str, Arrays]) -> dict[str, str]:
    """The modules that have the parameters of Haiku's other recurrent cores."""
    found = {}
    for key, arrays in modules.items():
        name, _, part = key.rpartition("/")
        if part == "hidden_to_hidden":
            found[name] = "a convolutional LSTM"
        elif part == "linear_1" and name and _extras(modules, name) == [key]:
            shape = np.shape(arrays.get("w", ()))
            if len(shape) == 2 and shape[0] == shape[1] and not name.endswith("~"):
                found[name] = "an hk.VanillaRNN"
    return found


def _is_gru(arrays: Arrays) -> bool:
    return arrays.keys() >= _GRU_FIELDS


def _fits_lstm(arrays: Arrays) -> bool:
    if arrays.keys() != {"w", "b"} or np.ndim(arrays["w"]) != 2:
        return False
    rows, columns = np.shape(arrays["w"])
    return columns % 4 == 0 and rows > columns // 4 and np.shape(arrays["b"]) == (columns,)


def _part(name: str, arrays: Arrays) -> _join.Part:
    tensors = {field: tensor(f"{name}/{field}", value) for field, value in arrays.items()}
    if _is_gru(arrays):
        source = SourceWeights(tensors["w_i"], tensors["w_h"], [tensors["b"]])
        part = _join.part(source, orders=_ORDERS, reset_after=False)
        units = part.direction.hidden_features
        for array in part.params.values():  # Haiku's z weighs the new state, and ours the old
            array[..., units : 2 * units] *= -1
        return part
    label, both = tensors["w"]  # the rows for x, and then those for h
    units = both.shape[1] // 4
    # Haiku adds 1 to its forget gate, which is the third, in every call.
    one_for_f = Tensor("the forget bias", np.repeat(np.array([0, 0, 1, 0], both.dtype), units))
    kernels = Tensor(label, both[:-units]), Tensor(label, both[-units:])
    return _join.part(SourceWeights(*kernels, [tensors["b"], one_for_f]), orders=_ORDERS)
