"""Reads the parameter trees of Flax's cells, from NNX or Linen. Importing it imports Flax."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import linen as nn
from flax import nnx

from jaxlstm._layers.flax_names import LINEN_GRU, LINEN_LSTM, NNX_JOINED, NNX_LSTM, Linears
from jaxlstm._recurrence.activations import Named
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import SourceWeights, Tensor, tensor

Tree = Mapping[Any, Any]

# The keys of the recurrent modules that cannot be read, but must not be overlooked either.
_OTHER_CELLS = {
    "a SimpleCell": {"i", "h"},
    "an MGUCell": {"if", "hf", "in", "hn"},
    "a ConvLSTMCell": {"ih", "hh"},
    "a layer of jaxlstm or Keras": {"kernel", "recurrent_kernel"},
}


def layer(tree: Tree) -> _join.Layer:
    """The only cell or `Bidirectional` in a tree, with Flax's default settings."""
    found = dict(_cells(nnx.to_pure_dict(tree) if isinstance(tree, nnx.State) else tree, "source"))
    paths = sorted(found, reverse=True)
    if not any(map(_layout, found.values())):
        raise ValueError(f"`source` has no parameters of an LSTM or GRU cell under {list(tree)}.")
    if len(paths) == 1 and ("'forward_rnn'" in paths[0] or "'backward_rnn'" in paths[0]):
        raise ValueError(
            f"`source` has only one direction of a `Bidirectional`, {paths[0]}, as it does if the "
            "two share their weights. Pass the module, or that part of the tree for one direction."
        )
    is_pair = len(paths) == 2 and paths[0].replace("'forward_rnn'", "'backward_rnn'") == paths[1]
    if len(paths) == 1 or is_pair:
        return _join.Layer([part(p, found[p], reverse=bool(i)) for i, p in enumerate(paths)])
    lines = (f"\n  {path}: {_describe(path, params)}" for path, params in found.items())
    raise ValueError(
        f"`source` has several cells. Pass one, or a list of them to stack:{''.join(lines)}"
    )


def part(
    path: str, params: Tree, reverse: bool = False, activations: tuple[Named, ...] = ()
) -> _join.Part:
    """From one cell's parameters."""
    params = nn.unbox(params)
    if (layout := _layout(params)) is None:
        raise ValueError(f"`{path}` lacks some of a cell's layers, and has only {list(params)}.")
    names = [*layout.on_input, *layout.on_h]
    others = [key for key in params if key not in (*names, "rngs")]
    others += [f"{n}/{key}" for n in names for key in params[n] if key not in ("kernel", "bias")]
    if others:
        raise ValueError(f"`{path}` has parameters that are no part of an LSTM or GRU: {others}.")

    def array(name: str, field: str) -> np.ndarray:
        if params[name].get(field) is None:
            raise ValueError(
                f"`{path}` has no `{name}/{field}`. If that is frozen, or no `Param` for another "
                "reason, pass the module or its whole state."
            )
        return tensor(f"{path}/{name}/{field}", params[name][field]).value

    def joined(layers: tuple[str, ...], field: str, blocks: list[np.ndarray]) -> Tensor:
        return Tensor(f"{path}/{'+'.join(layers)}/{field}", np.concatenate(blocks, -1))

    def bias(name: str) -> np.ndarray:
        is_there = name in with_bias or params[name].get("bias") is not None
        return array(name, "bias") if is_there else np.zeros_like(array(name, "kernel")[0])

    kernel, recurrent = (joined(s, "kernel", [array(n, "kernel") for n in s]) for s in layout)
    is_gru = recurrent.value.shape[-1] != 4 * len(recurrent.value)
    with_bias = *layout.with_bias(is_gru), "hn"  # which only Linen's GRU has
    biases = [joined(side, "bias", [*map(bias, side)]) for side in layout]
    return _join.part(
        SourceWeights(kernel, recurrent, biases), reverse=reverse, activations=activations
    )


def _layout(params: Tree) -> Linears | None:
    layouts = LINEN_LSTM, LINEN_GRU, NNX_LSTM, NNX_JOINED
    return next((kind for kind in layouts if {*kind.on_input, *kind.on_h} <= params.keys()), None)


def _other_cell(params: Tree) -> str | None:
    return next((kind for kind, keys in _OTHER_CELLS.items() if keys <= params.keys()), None)


def _cells(tree: object, path: str) -> Iterator[tuple[str, Tree]]:
    if isinstance(tree, Mapping) and (_layout(tree) or _other_cell(tree)):
        yield path, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _cells(value, f"{path}[{key!r}]")


def _describe(path: str, params: Tree) -> str:
    if not _layout(params):
        return f"{_other_cell(params)}, which cannot be read"
    try:
        return part(path, params).describe()
    except ValueError as error:
        return str(error)
