"""Finds out how a Keras model calls its layers.

Keras has no public record of that. A layer keeps a node for each call on symbolic tensors, and each
such tensor names the node that made it. A subclassed model has no nodes, and is traced.
"""

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import keras
from keras import KerasTensor
from keras.layers import Layer

from jaxlstm.convert import _proof

_ARGUMENTS = "sequences", "initial_state", "mask"  # of a recurrent layer's `call`, in order


class Call(NamedTuple):
    layer: Layer
    x: KerasTensor  # its first input
    y: KerasTensor  # its first output
    states: list[KerasTensor]  # the initial state, if the layer is recurrent and is given one
    mask: KerasTensor | None


Calls = Mapping[Layer, list[Call]]
Owners = Mapping[Layer, list[Layer]]  # for each layer, the models and layers that hold it


def recorded(layer: Layer) -> list[Call]:
    """Its calls in every functional or sequential model."""
    return [_recorded(layer, index) for index in range(len(layer._inbound_nodes))]


def maker(tensor: KerasTensor) -> Call:
    """The call that gave a symbolic tensor."""
    layer, index, _ = tensor._keras_history
    return _recorded(layer, index)


def live_owners() -> Owners:
    """Keras links no layer to its model, so this searches all of Python's objects."""
    owners = collections.defaultdict(list)
    for value in gc.get_objects():
        # `isinstance` would wake lazy proxies. A layer whose constructor failed has no `_layers`.
        if Layer in type(value).__mro__ and hasattr(value, "_layers"):
            for inner in value._flatten_layers(include_self=False, recursive=False):
                owners[inner].append(value)
    return owners


def has_mask(calls: Iterable[Call]) -> bool:
    return any(call.mask is not None for call in calls)


def has_graph(model: Layer) -> bool:
    """Whether it is a functional or sequential model, with no `call` that could stray from that."""
    methods = type(model).call, type(model).__call__
    is_overridden = any(not method.__module__.startswith("keras.") for method in methods)
    return not is_overridden and "call" not in vars(model) and hasattr(model, "outputs")


def takes_sequences(model: keras.Model) -> bool:
    """Whether it may take sequences of features. A mask on tokens ends at their embedding."""
    inputs = model.inputs if has_graph(model) else _symbolic(_built_shapes(model), "float32")
    return any(x is None or x.ndim > 2 for x in keras.tree.flatten(inputs))


def in_graph(model: keras.Model) -> Calls | None:
    """The calls of each layer, or None if the model has no graph."""
    if not has_graph(model):
        return None
    calls, seen, pending = collections.defaultdict(list), set(), list(model.outputs)
    while pending:
        layer, index, _ = (tensor := pending.pop())._keras_history
        if (layer, index) not in seen and not any(tensor is given for given in model.inputs):
            seen.add((layer, index))
            calls[layer].append(maker(tensor))
            pending += layer._inbound_nodes[index].input_tensors
    return calls


def traced(
    model: keras.Model, layers: Sequence[Layer], masked_input: KerasTensor | None
) -> Calls | None:
    """The calls of these layers, on `masked_input` or on the shape that the model was built for.

    Nothing is computed, and no variable changes. Keras records only the shape of the first
    argument, so the result is None for a model that needs more, or that was never called.
    """
    calls: dict[Layer, list[Call]] = collections.defaultdict(list)
    if masked_input is None:
        shapes = _built_shapes(model)
        dtypes = ("float32", "int32") if shapes else ()  # Keras does not record the type
        attempts = [_symbolic(shapes, dtype) for dtype in dtypes]
    else:
        attempts = [KerasTensor(masked_input.shape, masked_input.dtype)]

    def watched(
        layer: Layer, call: Callable[..., object], *args: object, **named: object
    ) -> object:
        outputs = call(*args, **named)
        calls[layer].append(_call(layer, args, named, outputs))
        return outputs

    class Trace(keras.Operation):
        def call(self, inputs: object) -> object:
            calls.clear()  # Keras may trace twice, with two sizes for an axis that has none
            if masked_input is not None:
                inputs = keras.layers.Masking(name="masking")(inputs)
            return model(inputs)

    with _proof.restoring_attributes(*model._flatten_layers()):
        for layer in layers:
            vars(layer)["call"] = functools.partial(watched, layer, layer.call)
        for inputs in attempts:
            with contextlib.suppress(ValueError), _proof.running_source(model.name, ""):
                Trace(name="trace").compute_output_spec(inputs)
                return calls
    return None


def _built_shapes(model: keras.Model) -> object:
    return (keras.Model.get_build_config(model) or {}).get("input_shape")


def _symbolic(shapes: object, dtype: str) -> object:
    """A tensor for each shape, in plain containers: JAX cannot trace those of Keras."""
    if isinstance(shapes, Mapping):
        return {key: _symbolic(shape, dtype) for key, shape in shapes.items()}
    if not isinstance(shapes, Sequence):
        return None
    if all(isinstance(size, int | None) for size in shapes):
        return KerasTensor(tuple(shapes), dtype)
    return [_symbolic(shape, dtype) for shape in shapes]


def _recorded(layer: Layer, index: int) -> Call:
    node = layer._inbound_nodes[index]
    return _call(layer, node.arguments.args, node.arguments.kwargs, node.outputs)


def _call(layer: Layer, args: Sequence[object], kwargs: dict[str, object], outputs: object) -> Call:
    def tensors(tree: object) -> list[KerasTensor]:
        return [leaf for leaf in keras.tree.flatten(tree) if hasattr(leaf, "shape")]

    inputs, states, masks = tensors([args, kwargs]), [], tensors(kwargs.get("mask"))
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        inputs, states, masks = (tensors(given.get(name)) for name in _ARGUMENTS)
    # A mask also travels with its tensor. Keras hands it to a layer that has no other input.
    if not states:
        masks += tensors([getattr(x, "_keras_mask", None) for x in inputs])
    x, y, mask = (next(iter(found), None) for found in (inputs, tensors(outputs), masks))
    return Call(layer, x, y, states, mask)
