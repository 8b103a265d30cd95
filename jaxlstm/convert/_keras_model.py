"""Finds the recurrent layers of a Keras model, and establishes that they are a stack."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxlstm.convert._assemble import describe

_RECURRENT = "Bidirectional", "RNN", "LSTMCell", "GRUCell", "StackedRNNCells"
# The layers that pass their input on, outside training.
_PASSIVE = {
    *("Dropout", "SpatialDropout1D", "GaussianDropout", "AlphaDropout", "GaussianNoise"),
    *("ActivityRegularization", "Identity"),
}


class _Call(NamedTuple):
    """The names of the layers that feed one call of a layer."""

    source: str | None  # None unless its input is the first output of one layer
    states: list[str]


def base(value: Any, name: str) -> Any:
    """Keras's own class of this name if the value is one, and otherwise None."""
    kinds = (kind for kind in type(value).__mro__ if kind.__name__ == name)
    return next((kind for kind in kinds if _is_keras_s(kind)), None)


def _is_keras_s(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tf_keras."))


def stack_of(model: Any) -> list[Any]:
    """A model's recurrent layers in order, each of which reads the last. A layer is its own."""
    if not base(model, "Model"):
        return [model]
    holders = [layer for layer in model.layers if any(_recurrent_layers(layer))]
    if not holders:
        kinds = sorted({type(layer).__name__ for layer in model.layers})
        raise ValueError(f"{model.name!r} has no recurrent layer, only {kinds}.")
    calls = _calls(model)
    if fault := _why_no_stack(model, holders, calls):
        lines = (f"\n  model{path}: {_describe(own)}" for path, own in _recurrent_layers(model))
        raise ValueError(
            f"The recurrent layers of {model.name!r} are no stack: {fault}. Pass one of them, or a "
            f"list of those that form a stack:{''.join(lines)}"
        )
    for layer in model.layers:
        if base(layer, "Masking") or getattr(layer, "mask_zero", False):
            warnings.warn(
                f"{layer.name!r} masks steps, and is not converted. Pass `mask` in each call.",
                stacklevel=4,
            )
    inputs = {layer.name for layer in model.layers if base(layer, "InputLayer")}
    for layer in holders:
        if sources := {name for call in calls.get(layer.name, []) for name in call.states} - inputs:
            warnings.warn(
                f"The initial state of {layer.name!r} comes from {sorted(sources)}, which are not "
                "converted. Compute it yourself, and pass it as `initial_carry` in each call.",
                stacklevel=4,
            )
    return [layer for holder in holders for layer in stack_of(holder)]


def _recurrent_layers(layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if any(base(layer, name) for name in _RECURRENT):
        yield path, layer
    elif base(layer, "Model"):
        for own in layer.layers:
            yield from _recurrent_layers(own, f"{path}.get_layer({own.name!r})")


def _describe(layer: Any) -> str:
    one = getattr(layer, "forward_layer", layer)
    cell = getattr(one, "cell", one)
    kind = "lstm" if base(cell, "LSTMCell") else "gru" if base(cell, "GRUCell") else None
    if kind is None or not cell.built:
        return f"a {type(layer).__name__}"
    return describe(kind, cell.kernel.shape[0], cell.units, 1 + (one is not layer))


def _calls(model: Any) -> dict[str, list[_Call]]:
    """By the name of the layer that is called. A subclassed model does not record its calls."""
    if base(model, "Sequential"):
        names = [None, *(layer.name for layer in model.layers)]
        return {name: [_Call(before, [])] for before, name in itertools.pairwise(names) if name}
    if not (functional := base(model, "Functional")):
        return {}

    def histories(config: Any) -> list[Any]:
        """The (layer, call, output) of each tensor in an argument."""
        if isinstance(config, Mapping):
            own = config.get("keras_history")
            return [own] if own else histories(list(config.values()))
        is_list = isinstance(config, list | tuple)
        return [own for item in config for own in histories(item)] if is_list else []

    def call(node: Mapping[str, Any]) -> _Call:
        given = dict(zip(["sequences", "initial_state"], node["args"], strict=False))
        given |= node["kwargs"]
        sources = [name if i == 0 else None for name, _, i in histories(given.get("sequences"))]
        states = [name for name, _, _ in histories(given.get("initial_state"))]
        return _Call(sources[0] if len(sources) == 1 else None, states)

    layers = functional.get_config(model)["layers"]
    return {layer["name"]: list(map(call, layer["inbound_nodes"])) for layer in layers}


def _why_no_stack(model: Any, holders: list[Any], calls: Mapping[str, list[_Call]]) -> str | None:
    if len(holders) == 1:
        return None
    if not calls or any(base(holder, "Model") for holder in holders):
        return "a subclassed or nested model does not show how they are connected"
    layers = {layer.name: layer for layer in model.layers}

    def is_passive(name: str | None) -> bool:
        kind = type(layers.get(name))
        return _is_keras_s(kind) and kind.__name__ in _PASSIVE and len(calls[str(name)]) == 1

    if shared := [holder.name for holder in holders if len(calls[holder.name]) != 1]:
        return f"{shared[0]!r} is called more than once"
    for before, layer in itertools.pairwise(holders):
        source, states = calls[layer.name][0]
        while is_passive(source):
            source = calls[str(source)][0].source
        if source != before.name:
            return f"{layer.name!r} does not read {before.name!r}, but {source or 'something else'}"
        if not before.return_sequences or getattr(before, "merge_mode", "") is None:
            return f"{before.name!r} does not return one whole sequence"
        if not all(base(layers.get(name), "InputLayer") for name in states):
            return f"the model computes the initial state of {layer.name!r}"
    return None
