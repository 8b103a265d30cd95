"""The cells of Flax that we can run, and the linear layers that those of NNX consist of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxlstm._layers import drop_in


class _Linears(NamedTuple):
    """A cell's layers, or their names, in the order of the gates."""

    on_input: Sequence[Any]
    on_h: Sequence[Any]


NNX_LINEARS = {
    nnx.LSTMCell: _Linears(("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    nnx.OptimizedLSTMCell: _Linears(("dense_i",), ("dense_h",)),
    nnx.GRUCell: _Linears(("dense_i",), ("dense_h",)),
}
LINEN_CELLS = nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell


def nnx_base(cell: Any) -> Any:
    return next(kind for kind in NNX_LINEARS if isinstance(cell, kind))


def nnx_linears(cell: Any) -> _Linears:
    """The cell's layers on the input and on h, once it is known that we compute what they do."""
    drop_in.check_cell(cell, list(NNX_LINEARS))
    on_input, on_h = NNX_LINEARS[nnx_base(cell)]
    first = getattr(cell, on_input[0])
    with_bias = on_input if isinstance(cell, nnx.GRUCell) else on_h
    for name in (*on_input, *on_h):
        linear = getattr(cell, name)
        if not isinstance(linear, nnx.Linear) or drop_in.overrides(linear, nnx.Linear, "__call__"):
            reason = f"its `{name}` is a {type(linear).__name__}, and not a plain nnx.Linear"
            raise TypeError(drop_in.refusal(cell, reason))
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
                raise ValueError(drop_in.refusal(cell, reason))
    return _Linears(
        [getattr(cell, name) for name in on_input], [getattr(cell, name) for name in on_h]
    )
