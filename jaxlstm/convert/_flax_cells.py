"""The cells of Flax that our layers can stand for, and the linear layers in those of NNX."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
from flax import linen as nn
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxlstm._recurrence.activations import JAX_NAMES, Named, name_of

Linear = TypeVar("Linear", str, nnx.Linear)


class _Linears(NamedTuple, Generic[Linear]):
    """A cell's layers, or their names, in the order of the gates."""

    on_input: Sequence[Linear]
    on_h: Sequence[Linear]


NNX_LINEARS: dict[type[nnx.Module], _Linears[str]] = {
    nnx.LSTMCell: _Linears(("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    nnx.OptimizedLSTMCell: _Linears(("dense_i",), ("dense_h",)),
    nnx.GRUCell: _Linears(("dense_i",), ("dense_h",)),
}
LINEN_CELLS = nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell


def nnx_base(cell: nnx.Module) -> type[nnx.Module]:
    return next(kind for kind in NNX_LINEARS if isinstance(cell, kind))


def nnx_linears(cell: nnx.Module) -> _Linears[nnx.Linear]:
    """The cell's layers on the input and on h, once it is known that we compute what they do."""
    check_cell(cell, list(NNX_LINEARS))
    on_input, on_h = NNX_LINEARS[nnx_base(cell)]
    first = getattr(cell, on_input[0])
    with_bias = on_input if isinstance(cell, nnx.GRUCell) else on_h
    for name in (*on_input, *on_h):
        linear = getattr(cell, name)
        if not isinstance(linear, nnx.Linear) or overrides(linear, nnx.Linear, "__call__"):
            reason = f"its `{name}` is a {type(linear).__name__}, and not a plain nnx.Linear"
            raise TypeError(_refusal(cell, reason))
        required = {
            "use_bias": name in with_bias,
            "promote_dtype": promote_dtype,
            "dot_general": jax.lax.dot_general,
            "preferred_element_type": None,
            "dtype": first.dtype,
            "precision": first.precision,
        }
        for field, value in required.items():
            if (actual := getattr(linear, field)) != value:
                reason = f"its `{name}.{field}` is {actual!r}, and not {value!r}"
                raise ValueError(_refusal(cell, reason))
    return _Linears(
        [getattr(cell, name) for name in on_input], [getattr(cell, name) for name in on_h]
    )


def check_cell(cell: object, known: Sequence[type]) -> None:
    """The cell must compute what one of the `known` classes does, with activations that we have."""
    base = next((kind for kind in known if isinstance(cell, kind)), None)
    if base is None:
        names = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in known)
        raise TypeError(_refusal(cell, f"it is not a {names}"))
    for name in ("__call__", "num_feature_axes"):
        if overrides(cell, base, name):
            raise TypeError(_refusal(cell, f"it overrides `{base.__name__}.{name}`"))
    activations(cell)


def overrides(module: object, base: type, name: str) -> bool:
    return getattr(type(module), name) is not getattr(base, name)


def activations(cell: object) -> tuple[Named, Named]:
    return _activation(cell, "gate_fn"), _activation(cell, "activation_fn")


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
