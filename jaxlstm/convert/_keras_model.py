"""Finds the recurrent layers of a Keras model, and establishes that they are a stack."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
from keras import layers
from keras.layers import Layer

from jaxlstm.convert import _keras_calls
from jaxlstm.convert._assemble import describe
from jaxlstm.convert._keras_calls import Call, Calls, Owners, has_mask

_SEQUENCE_LAYERS = layers.RNN, layers.Bidirectional
_CELLS = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell, layers.StackedRNNCells
# The layers that pass their input on, outside training.
_PASSIVE = {
    *(layers.Dropout, layers.SpatialDropout1D, layers.GaussianDropout, layers.AlphaDropout),
    *(layers.GaussianNoise, layers.ActivityRegularization, layers.Identity),
}


class KerasStack(NamedTuple):
    layers: list[Layer]  # each of which reads the one before
    calls: Calls | None  # None if they could not be followed


def stack_of(source: Layer, owners: Owners) -> KerasStack:
    """A model's recurrent layers. A layer is a stack of one."""
    # What feeds a layer shows in its own record too, so it need not be given with its model.
    calls = _keras_calls.recorded(source)
    if isinstance(source, keras.Model):
        stack = _stack_within(source, calls)
        is_in_doubt = _keras_calls.takes_sequences(source) and _may_get_unseen_mask(source, owners)
    else:
        stack = KerasStack([source], {source: calls})
        # A layer's path names the layers that it was built within. Its record covers only the
        # nearest of those, and only if that has a graph.
        is_built_deeper = (source.path or "").count("/") > (1 if calls else 0)
        is_orphaned = bool(calls) and source not in owners  # its model is gone, and cannot tell
        is_in_doubt = is_built_deeper or is_orphaned or _may_get_unseen_mask(source, owners)
    is_settled = all(
        isinstance(layer, _CELLS) or has_mask((stack.calls or {}).get(layer, []))
        for layer in stack.layers
    )
    return stack._replace(calls=None) if is_in_doubt and not is_settled else stack


def _may_get_unseen_mask(layer: Layer, owners: Owners) -> bool:
    """Whether a mask may reach the layer from further out than its own record shows.

    A model with a graph records its layers' calls once, on its own `Input`. When it then becomes a
    layer of another model, a mask from that one leaves no trace in them.
    """

    def may_pass_one_on(owner: Layer) -> bool:
        if not _keras_calls.has_graph(owner):
            return True
        is_masked = has_mask(_keras_calls.recorded(owner)) or _may_get_unseen_mask(owner, owners)
        return is_masked and _keras_calls.takes_sequences(owner)

    return any(map(may_pass_one_on, owners.get(layer, [])))


def requirements(stacks: Sequence[KerasStack]) -> set[str]:
    """The arguments of our layer's call that Keras supplies to these, one after another."""
    requires, masked, unmasked = set(), [], []
    for stack in stacks:
        for layer in stack.layers:
            calls = (stack.calls or {}).get(layer, [])
            if getattr(layer, "stateful", False) or any(call.states for call in calls):
                requires.add("initial_carry")
            if has_mask(calls):
                masked.append(layer)
            elif calls:
                unmasked.append(layer)
    if masked and unmasked:
        raise ValueError(
            f"Keras gives a mask to {masked[0].name!r} and none to {unmasked[0].name!r}, whereas "
            "our stack gives its mask to every layer. Convert each by itself. If you want them all "
            "masked, pass their `get_weights()`, one list after another."
        )
    return requires | {"mask"} if masked else requires


def _stack_within(model: keras.Model, outer_calls: Sequence[Call]) -> KerasStack:
    """`outer_calls` are those of the model itself, as a layer of other models."""
    found = dict(_recurrent_layers(model, "model"))
    if not found:
        kinds = sorted({type(layer).__name__ for layer in model.layers})
        raise ValueError(f"{model.name!r} has no recurrent layer, only {kinds}.")
    holders = [layer for layer in model.layers if any(_recurrent_layers(layer, "layer"))]
    nested = next((holder for holder in holders if isinstance(holder, keras.Model)), None)
    graph = _keras_calls.in_graph(model)

    def refuse(fault: str | None) -> None:
        if fault:
            lines = (f"\n  {path}: {_describe(layer)}" for path, layer in found.items())
            raise ValueError(
                f"The recurrent layers of {model.name!r} are no stack: {fault}. Pass one of them, "
                f"or a list of those that form a stack:{''.join(lines)}"
            )

    # Only the path of a model's layer ends in a bracket, that of `get_layer`.
    if wrapped := [path for path in found if not path.endswith(")")]:
        refuse(f"{wrapped[0]} is inside a layer that may compute anything")
    if len(holders) > 1 and (graph is None or nested is not None):
        refuse("a subclassed or nested model does not show how they are connected")
    if graph is not None:
        refuse(_called_twice(graph, holders) or _why_no_stack(model, holders, graph))
    stack = KerasStack(holders, graph)
    if nested is not None:
        stack = _stack_within(nested, (graph or {}).get(nested, []))

    # A graph shows only the masks that arise within it, so one from outside has to be traced.
    masked_input = next((call.x for call in outer_calls if call.mask is not None), None)
    watched = [layer for layer in stack.layers if isinstance(layer, _SEQUENCE_LAYERS)]
    if not watched:  # a cell gets no mask, and every call gives it a state
        return KerasStack(stack.layers, {})
    if graph is not None and masked_input is None:
        return stack
    calls = _keras_calls.traced(model, watched, masked_input)
    refuse(_called_twice(calls or {}, watched))
    return KerasStack(stack.layers, calls)


def _recurrent_layers(layer: Layer, path: str) -> Iterator[tuple[str, Layer]]:
    """Each with the expression that gives it."""
    if isinstance(layer, _SEQUENCE_LAYERS + _CELLS):
        yield path, layer
        return
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        if isinstance(layer, keras.Model):
            yield from _recurrent_layers(inner, f"{path}.get_layer({inner.name!r})")
        else:
            names = (name for name, value in vars(layer).items() if value is inner)
            yield from _recurrent_layers(inner, f"{path}.{next(names, f'<{inner.name}>')}")


def _describe(layer: Layer) -> str:
    one = getattr(layer, "forward_layer", layer)
    cell = getattr(one, "cell", one)
    if not isinstance(cell, layers.LSTMCell | layers.GRUCell) or not cell.built:
        return f"a {type(layer).__name__}"
    kind = "lstm" if isinstance(cell, layers.LSTMCell) else "gru"
    return describe(kind, cell.kernel.shape[0], cell.units, 1 + (one is not layer))


def _called_twice(calls: Calls, holders: Sequence[Layer]) -> str | None:
    """A cell is exempt, since its model calls it for each step."""
    shared = [h for h in holders if len(calls.get(h, [])) > 1 and not isinstance(h, _CELLS)]
    return f"{shared[0].name!r} is called more than once" if shared else None


def _why_no_stack(model: keras.Model, holders: Sequence[Layer], calls: Calls) -> str | None:
    for before, layer in itertools.pairwise(holders):
        if unused := [holder.name for holder in (before, layer) if not calls.get(holder)]:
            return f"the model's outputs do not depend on {unused[0]!r}"
        previous, call = calls[before][0], calls[layer][0]
        x, source = call.x, _keras_calls.maker(call.x)
        while type(source.layer) in _PASSIVE:
            x, source = source.x, _keras_calls.maker(source.x)
        if x is not previous.y:
            return f"{layer.name!r} does not read {before.name!r}, but {source.layer.name}"
        is_whole = getattr(before, "merge_mode", "") is not None and len(previous.y.shape) == 3
        if not is_whole:
            return f"{before.name!r} does not return one whole sequence"
        if not all(any(state is given for given in model.inputs) for state in call.states):
            return f"the model computes the initial state of {layer.name!r}"
        if len({id(mask) for mask in (previous.mask, call.mask) if mask is not None}) > 1:
            return f"{before.name!r} and {layer.name!r} get different masks"
    return None
