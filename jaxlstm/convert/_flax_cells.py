"""Reads a cell of Flax, once it is known that our layers compute what it does."""

import inspect

import jax
from flax import linen as nn
from flax import nnx

from jaxlstm._layers import flax_names
from jaxlstm._recurrence.activations import JAX_NAMES, Named, name_of
from jaxlstm.convert import _flax_tree, _join

NNXCell = nnx.LSTMCell | nnx.OptimizedLSTMCell | nnx.GRUCell
Cell = nn.LSTMCell | nn.OptimizedLSTMCell | nn.GRUCell | NNXCell

_LINEN_CELLS = nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell
_NNX_LINEARS: dict[type, flax_names.Linears] = {
    nnx.LSTMCell: flax_names.NNX_LSTM,
    nnx.OptimizedLSTMCell: flax_names.NNX_JOINED,
    nnx.GRUCell: flax_names.NNX_JOINED,
}


def is_gru(cell: Cell) -> bool:
    return isinstance(cell, nn.GRUCell | nnx.GRUCell)


def check(cell: nn.RNNCellBase | nnx.RNNCellBase) -> None:
    """The cell must compute what one of Flax's does, with activations that we have."""
    base = _base(cell)
    for name in ("__call__", "num_feature_axes"):
        if _overrides(cell, base, name):
            raise TypeError(_refusal(cell, f"it overrides `{base.__name__}.{name}`"))
    for field in ("gate_fn", "activation_fn"):
        _activation(cell, field)
    if isinstance(cell, NNXCell):
        _check_linears(cell, _NNX_LINEARS[base])


def part(cell: Cell, reverse: bool) -> _join.Part:
    """From a cell that has passed `check`."""
    is_zero = cell.carry_init in (None, jax.nn.initializers.zeros)
    is_patched = "initialize_carry" in vars(cell)
    if not is_zero or is_patched or _overrides(cell, _base(cell), "initialize_carry"):
        raise ValueError(
            "The cell has an initial carry of its own, and our layers start from zero. Pass its "
            "parameters instead, and its carry as `initial_carry` in each call."
        )
    if isinstance(cell, NNXCell):
        params = nnx.to_pure_dict(nnx.state(cell, nnx.Param))
        # A frozen weight is no `Param`, so each is read as its layer reads it.
        on_input, on_h = _NNX_LINEARS[_base(cell)]
        for name in (*on_input, *on_h):
            linear = getattr(cell, name)
            for field in ("kernel", "bias") if linear.use_bias else ("kernel",):
                params.setdefault(name, {})[field] = getattr(linear, field)[...]
    elif cell.scope is None or not (params := dict(cell.variables.get("params", {}))):
        raise ValueError(
            "The Linen cell has no parameters. Pass `variables`, or the part of the parameter tree "
            "that is the cell's."
        )
    gate, squash = _activation(cell, "gate_fn"), _activation(cell, "activation_fn")
    activations = (gate, squash) if is_gru(cell) else (gate, squash, squash)
    return _flax_tree.part(type(cell).__name__, params, reverse, activations)


def _base(cell: object) -> type:
    """The class of Flax's that the cell derives from."""
    known: list[type] = [*(_NNX_LINEARS if isinstance(cell, nnx.Module) else _LINEN_CELLS)]
    for kind in known:
        if isinstance(cell, kind):
            return kind
    names = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in known)
    raise TypeError(_refusal(cell, f"it is not a {names}"))


def _check_linears(cell: NNXCell, names: flax_names.Linears) -> None:
    """Anyone can edit or replace the layers of an NNX cell."""
    first = getattr(cell, names.on_input[0])
    defaults = inspect.signature(nnx.Linear.__init__).parameters
    for name in (*names.on_input, *names.on_h):
        linear = getattr(cell, name)
        if not isinstance(linear, nnx.Linear) or _overrides(linear, nnx.Linear, "__call__"):
            reason = f"its `{name}` is a {type(linear).__name__}, and not a plain nnx.Linear"
            raise TypeError(_refusal(cell, reason))
        required = {
            "use_bias": name in names.with_bias(is_gru(cell)),
            "promote_dtype": defaults["promote_dtype"].default,
            "dot_general": jax.lax.dot_general,
            "preferred_element_type": None,
            "dtype": first.dtype,
            "precision": first.precision,
        }
        for field, value in required.items():
            if (actual := getattr(linear, field)) != value:
                reason = f"its `{name}.{field}` is {actual!r}, and not {value!r}"
                raise ValueError(_refusal(cell, reason))


def _overrides(module: object, base: type, name: str) -> bool:
    return getattr(type(module), name) is not getattr(base, name)


def _activation(cell: object, field: str) -> Named:
    function = getattr(cell, field)
    if name := name_of(function):
        return name
    given = getattr(function, "__name__", function)
    raise ValueError(_refusal(cell, f"its `{field}` is {given}, and not one of JAX's {JAX_NAMES}"))


def _refusal(cell: object, reason: str) -> str:
    return (
        f"`cell` is a {type(cell).__name__}, which cannot be converted: {reason}. The drop-ins for "
        "Flax's RNN run any cell as it is."
    )
