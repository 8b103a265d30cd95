"""Reads Flax's cells, `RNN` and `Bidirectional`, from NNX or Linen. Importing it imports Flax."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from flax.nnx.nn.recurrent import Bidirectional as NNXBidirectional

from jaxlstm._layers import drop_in, flax_cells
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import Direction, Tensor, tensor
from jaxlstm.convert._converted import Converted

# The layers of each kind of cell: those on the input and those on h, in the order of our gates.
_LAYOUTS = [
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ir", "iz", "in"), ("hr", "hz", "hn")),
    *dict.fromkeys(flax_cells.NNX_LINEARS.values()),
]
_MERGES = {
    nn.Bidirectional.merge_fn: "concat",
    nnx.nn.recurrent._concatenate: "concat",
    **dict.fromkeys([jnp.add, operator.add], "sum"),
    **dict.fromkeys([jnp.multiply, operator.mul], "mul"),
}


def read(source: Any, variables: Any) -> Converted:
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("`source` is an empty list.")
    if variables is not None:
        if not isinstance(source, nn.Module):
            raise TypeError(
                "`variables` is for one Linen module. In a list, `bind` each to its own."
            )
        sources = [source.bind(variables)]
    layouts = {own.time_major for own in sources if hasattr(own, "time_major")}
    if len(layouts) > 1:
        raise ValueError("The layers of a stack must agree in `time_major`.")
    dtypes = {cell.dtype for own in sources for cell in _cells(own)}
    if len(dtypes) > 1:
        raise ValueError(f"The cells must agree in `dtype`, but have {dtypes}.")
    layers = [_layer(own) for own in sources]
    return _join.join(layers, time_major=True in layouts, dtype=next(iter(dtypes), None))


def _cells(source: Any) -> list[Any]:
    """A module's cell for each direction. A tree of parameters has none."""
    if isinstance(source, Mapping):
        return []
    if isinstance(source, nn.Bidirectional | NNXBidirectional):
        return _cells(source.forward_rnn) + _cells(source.backward_rnn)
    if isinstance(source, nn.RNN | nnx.RNN):
        source = source.cell
    if isinstance(source, nn.RNNCellBase):
        drop_in.check_cell(source, flax_cells.LINEN_CELLS)
    elif isinstance(source, nnx.RNNCellBase):
        flax_cells.nnx_linears(source)
    else:
        raise TypeError(
            "`source` must be a Flax cell, `RNN` or `Bidirectional`, the parameters of one, or a "
            f"list of those, but is or holds a {type(source).__name__}."
        )
    return [source]


def _layer(source: Any) -> _join.Layer:
    if isinstance(source, Mapping):
        return _layer_in_tree(nnx.to_pure_dict(source) if isinstance(source, nnx.State) else source)
    if isinstance(source, nn.Bidirectional | NNXBidirectional):
        if source.merge_fn not in _MERGES:
            raise ValueError(
                f"`merge_fn` must be the default, jnp.add or jnp.multiply, not {source.merge_fn}."
            )
        return _join.Layer(
            [*map(_cell_part, _cells(source), (False, True))], _MERGES[source.merge_fn]
        )
    reverse = getattr(source, "reverse", False)
    if reverse and not source.keep_order:
        raise ValueError(
            "With `reverse=True`, our layers leave y in input order, so the RNN must have "
            "`keep_order=True`. The drop-ins for `RNN` take either."
        )
    return _join.Layer([_cell_part(_cells(source)[0], reverse)])


def _cell_part(cell: Any, reverse: bool) -> _join.Part:
    kinds = [*flax_cells.LINEN_CELLS, *flax_cells.NNX_LINEARS]
    base = next(kind for kind in kinds if isinstance(cell, kind))
    is_zero = cell.carry_init in (None, jax.nn.initializers.zeros)
    if not is_zero or drop_in.overrides(cell, base, "initialize_carry"):
        raise ValueError(
            "The cell has an initial carry of its own, and our layers start from zero. Pass its "
            "parameters instead, and its carry as `initial_carry` in each call."
        )
    if isinstance(cell, nnx.Module):
        params = nnx.to_pure_dict(nnx.state(cell, nnx.Param))
    elif cell.scope is None or not (params := cell.variables.get("params")):
        raise ValueError(
            "The Linen cell has no parameters. Pass `variables`, or the part of the parameter tree "
            "that is the cell's."
        )
    gate, squash = drop_in.activations(cell)
    is_gru = isinstance(cell, nn.GRUCell | nnx.GRUCell)
    activations = (gate, squash) if is_gru else (gate, squash, squash)
    return _part(type(cell).__name__, params, reverse=reverse, activations=activations)


def _layer_in_tree(tree: Mapping[Any, Any]) -> _join.Layer:
    """The only cell or `Bidirectional` in a tree of parameters, with Flax's default settings."""
    found = dict(_cells_in_tree(tree, "source"))
    paths = sorted(found, reverse=True)
    is_pair = len(paths) == 2 and paths[0].replace("'forward_rnn'", "'backward_rnn'") == paths[1]
    if len(paths) == 1 or is_pair:
        return _join.Layer([_part(p, found[p], reverse=bool(i)) for i, p in enumerate(paths)])
    if not paths:
        raise ValueError(f"`source` has no parameters of an LSTM or GRU cell under {list(tree)}.")
    parts = {path: _part(path, own) for path, own in found.items()}
    lines = (f"\n  {path}: {p.describe()}" for path, p in parts.items())
    raise ValueError(
        f"`source` has several cells. Pass one, or a list of them to stack:{''.join(lines)}"
    )


def _layout(params: Mapping[Any, Any]) -> Any:
    return next((own for own in _LAYOUTS if {*own[0], *own[1]} <= params.keys()), None)


def _cells_in_tree(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping) and _layout(tree):
        yield path, tree
    elif isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _cells_in_tree(value, f"{path}[{key!r}]")


def _part(path: str, params: Mapping[str, Any], **settings: Any) -> _join.Part:
    params = nn.unbox(params)
    if (layout := _layout(params)) is None:
        raise ValueError(f"`{path}` lacks some of a cell's layers, and has only {list(params)}.")
    names = [*layout[0], *layout[1]]
    if others := [key for key in params if key not in (*names, "rngs")] + [
        f"{name}/{key}" for name in names for key in params[name] if key not in ("kernel", "bias")
    ]:
        raise ValueError(f"`{path}` has parameters that are no part of an LSTM or GRU: {others}.")

    def joined(layers: tuple[str, ...], field: str) -> Tensor:
        def block(name: str) -> np.ndarray:
            if "kernel" not in (own := params[name]):
                raise ValueError(f"`{path}` has no `{name}/kernel`.")
            if own.get(field) is None:  # each cell has a bias on only some of its layers
                return np.zeros_like(own["kernel"][0])
            return tensor(f"{path}/{name}/{field}", own[field]).value

        label = f"{path}/{'+'.join(layers)}/{field}"
        return Tensor(label, np.concatenate([block(name) for name in layers], -1))

    kernel, recurrent = (joined(layers, "kernel") for layers in layout)
    biases = [joined(layers, "bias") for layers in layout]
    return _join.part(Direction(kernel, recurrent, biases), transposed=False, **settings)
