"""Reads Flax's cells, `RNN` and `Bidirectional`, from NNX or Linen. Importing it imports Flax."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

from jaxlstm.convert import _flax_cells, _flax_tree, _join, _proof
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._flax_cells import Cell

Bidirectional = nn.Bidirectional | nnx.Bidirectional
RNN = nn.RNN | nnx.RNN
Module = Bidirectional | RNN | Cell

_MERGES = {  # Flax has no public name for its two defaults
    nn.Bidirectional.merge_fn: "concat",
    inspect.signature(nnx.Bidirectional.__init__).parameters["merge_fn"].default: "concat",
    **dict.fromkeys([jnp.add, operator.add], "sum"),
    **dict.fromkeys([jnp.multiply, operator.mul], "mul"),
}
_REMEDY = "To read the weights alone, pass its parameters."


def read(source: object, variables: Mapping[str, Mapping[str, object]] | None) -> Converted:
    # `_cells` checks that each is what the type says.
    sources: Sequence[Module | _flax_tree.Tree]
    sources = source if isinstance(source, list | tuple) else [cast(Module, source)]
    if not sources:
        raise ValueError("`source` is an empty list.")
    if variables is not None:
        if not isinstance(source, nn.Module):
            raise TypeError(
                "`variables` is for one Linen module. In a list, `bind` each to its own."
            )
        sources = [cast(Module, source.bind(variables))]
    modules = [given for given in sources if not isinstance(given, Mapping)]
    dtypes = {cell.dtype for module in modules for cell in _cells(module)}
    if len(dtypes) > 1:
        raise ValueError(f"The cells must agree in `dtype`, but have {dtypes}.")
    layouts = {module.time_major for module in modules if not isinstance(module, Cell)}
    if len(layouts) > 1:
        raise ValueError("The layers of a stack must agree in `time_major`.")
    layers = [_flax_tree.layer(s) if isinstance(s, Mapping) else _layer(s) for s in sources]
    converted = _join.join(layers, time_major=True in layouts, dtype=next(iter(dtypes), None))
    for given, layer in zip(sources, layers, strict=True):
        if not isinstance(given, Mapping):
            _prove(given, layer)
    return converted


def _cells(module: object) -> list[Cell]:
    """A module's cell for each direction, once it is known to have no code of the user's."""
    if isinstance(module, Bidirectional | RNN):
        # Flax's own subclasses, as from `nn.remat`, and our drop-ins are left to the check.
        for kind in type(module).__mro__:
            if "__call__" in vars(kind) and not kind.__module__.startswith(("flax.", "jaxlstm.")):
                raise TypeError(
                    f"`source` is or holds a {kind.__name__} with a `__call__` of its own, which "
                    f"may compute anything. {_REMEDY}"
                )
    if isinstance(module, Bidirectional):
        return _cells(module.forward_rnn) + _cells(module.backward_rnn)
    cell = module.cell if isinstance(module, RNN) else module
    if not isinstance(cell, nn.RNNCellBase | nnx.RNNCellBase):
        raise TypeError(
            "`source` must be a Flax cell, `RNN` or `Bidirectional`, the parameters of one, or a "
            f"list of those, but is or holds a {type(cell).__name__}."
        )
    _flax_cells.check(cell)
    return [cast(Cell, cell)]


def _layer(module: Module) -> _join.Layer:
    if isinstance(module, Bidirectional):
        if module.merge_fn not in _MERGES:
            raise ValueError(
                f"`merge_fn` must be the default, jnp.add or jnp.multiply, not {module.merge_fn}."
            )
        forward, backward = _cells(module)
        parts = [_flax_cells.part(forward, reverse=False), _flax_cells.part(backward, reverse=True)]
        return _join.Layer(parts, _MERGES[module.merge_fn])
    reverse = isinstance(module, RNN) and module.reverse
    if isinstance(module, RNN) and reverse and not module.keep_order:
        raise ValueError(
            "With `reverse=True`, our layers leave y in input order, so the RNN must have "
            "`keep_order=True`. The drop-ins for `RNN` take either."
        )
    return _join.Layer([_flax_cells.part(_cells(module)[0], reverse)])


def _prove(module: Module, layer: _join.Layer) -> None:
    cell = _cells(module)[0]
    converted = _join.join([layer], time_major=getattr(module, "time_major", False))
    stored = converted.settings["param_dtype"]

    def run(inputs: _proof.Inputs) -> _proof.Results:
        # An NNX module counts the keys that it draws, so a copy is called.
        call: Callable[..., Any] = nnx.clone(module) if isinstance(module, nnx.Module) else module
        wide = jnp.result_type(stored, cell.dtype or stored, jnp.float32)  # as the carry will be
        x, h, c = jax.tree.map(lambda a: jnp.asarray(a, wide), (inputs.x, inputs.h, inputs.c))
        carries = h if _flax_cells.is_gru(cell) else list(zip(c, h, strict=True))
        carry = tuple(carries) if isinstance(module, Bidirectional) else carries[0]
        if isinstance(module, Bidirectional | RNN):
            results = call(x, initial_carry=carry)
            return _proof.Results(np.asarray(results[1] if module.return_carry else results, float))
        outputs = []
        for x_t in jnp.unstack(x, axis=1):
            carry, y_t = call(carry, x_t)
            outputs.append(np.asarray(y_t, float))
        return _proof.Results(np.stack(outputs, axis=1))

    name = f"The {type(module).__name__}"
    _proof.check(converted, run, name=name, remedy=_REMEDY, dtypes=[stored, cell.dtype or stored])
