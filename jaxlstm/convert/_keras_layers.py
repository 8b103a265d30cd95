"""Reads Keras's recurrent layers, and runs them to check that. Importing this imports Keras."""

import dataclasses
from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras.layers import GRU, LSTM, RNN, Bidirectional, GRUCell, Layer, LSTMCell, StackedRNNCells

from jaxlstm._recurrence.activations import Named
from jaxlstm.convert import _join, _keras_calls, _keras_list, _keras_model, _proof
from jaxlstm.convert._assemble import tensor
from jaxlstm.convert._converted import Converted

_ACTIVATIONS: dict[str, Named] = {
    **{name: name for name in ("sigmoid", "tanh", "relu", "elu", "softsign", "softplus")},
    "leaky_relu": ("leaky_relu", 0.2),
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
    "linear": ("affine", 1.0, 0.0),
}
# The layers that may stand for an activation, and where each keeps its parameter.
_ACTIVATION_LAYERS = {
    keras.layers.LeakyReLU: ("leaky_relu", "negative_slope"),
    keras.layers.ELU: ("elu", "alpha"),
}
# The methods that a call of a layer or a cell goes through.
_METHODS = (
    *("__call__", "call", "inner_loop", "get_initial_state"),
    *("_compute_carry_and_output", "_compute_carry_and_output_fused"),
)
_REMEDY = "To read the weights alone, pass `get_weights()`."
_UNKNOWN_CALLS = (
    "Keras does not show all that a layer gets within a subclass or a nested model, or once its "
    'model is deleted. List it: "mask", as after `Masking` or `mask_zero`, and "initial_carry", if '
    "the layer is given a state or is stateful. For neither, give `requires=()`."
)


def read(given: Sequence[Layer]) -> Converted:
    owners = _keras_calls.live_owners()
    stacks = [_keras_model.stack_of(source, owners) for source in given]
    stack = [layer for found in stacks for layer in found.layers]
    requires = _keras_model.requirements(stacks)
    layers, is_flipped = _layers(stack, is_masked="mask" in requires)
    settings: dict[str, object] = {}
    if stack[0].compute_dtype != stack[0].variable_dtype:
        settings["dtype"] = stack[0].compute_dtype
    if requires:
        settings["requires"] = tuple(sorted(requires))
    # A layer that returns only its last output has nothing to flip.
    return_sequences = getattr(stack[-1], "return_sequences", True)
    converted = _join.join(layers, flip_output=is_flipped and return_sequences, **settings)
    _prove(stack, converted, return_sequences)
    if all(found.calls is not None for found in stacks):
        return converted
    return dataclasses.replace(converted, unset={"requires": _UNKNOWN_CALLS})


def _layers(stack: Sequence[Layer], is_masked: bool) -> tuple[list[_join.Layer], bool]:
    """Ours, and whether Keras's last output is flipped in time.

    A layer with `go_backwards` leaves its output flipped, and the next reads that. Ours keep every
    output in input order, so each such layer turns the direction of all that follow.
    """
    layers, is_flipped = [], False
    for layer in stack:
        if is_flipped and is_masked:
            raise ValueError(
                f"{layer.name!r} reads a sequence that `go_backwards` flipped, with a mask that "
                "Keras does not flip. Convert each layer by itself."
            )
        if isinstance(layer, Bidirectional):
            _check_class(layer, Bidirectional)
            reverses = [is_flipped != direction.go_backwards for direction in _directions(layer)]
            cells = [cell for direction in _directions(layer) for cell in _cells(direction)]
            if len(cells) != 2:
                raise ValueError(f"{layer.name!r} has stacked cells within each direction.")
            parts = [_part(layer, *pair) for pair in zip(cells, reverses, strict=True)]
            layers.append(_join.Layer(parts, layer.merge_mode or "separate"))
            is_flipped = reverses[0]
        else:
            is_flipped ^= getattr(layer, "go_backwards", False)
            layers += [_join.Layer([_part(layer, cell, is_flipped)]) for cell in _cells(layer)]
    return layers, is_flipped


def _prove(stack: Sequence[Layer], converted: Converted, return_sequences: bool) -> None:
    def run(inputs: _proof.Inputs) -> _proof.Results:
        states = zip(*filter(None, [inputs.h, inputs.c]), strict=True)
        x, mask = (
            inputs.x,
            None if inputs.mask is None else keras.ops.convert_to_tensor(inputs.mask),
        )
        # The scope takes the assignments to variables, such as a stateful layer's states.
        with keras.StatelessScope():
            for layer in stack:
                x = _call(layer, keras.ops.convert_to_tensor(x), states, mask)
        return _proof.Results(x)

    directions = [direction for layer in stack for direction in _directions(layer)]
    stateful = [direction for direction in directions if getattr(direction, "stateful", False)]
    dtypes = [layer.compute_dtype for layer in (*stack, *directions)]
    if keras.backend.backend() != "jax":  # they may round a float32 product to 10 bits on a GPU
        dtypes.append("float16")
    _proof.check(
        converted,
        run,
        name="Keras's " + " followed by ".join(repr(layer.name) for layer in stack),
        remedy=_REMEDY,
        dtypes=dtypes,
        rows=keras.tree.flatten(stateful[0].states)[0].shape[0] if stateful else 3,
        return_sequences=return_sequences,
    )


def _call(
    layer: Layer, x: keras.KerasTensor, states: Iterator[Sequence[np.ndarray]], mask: object
) -> np.ndarray:
    """One layer's output. Each of its cells takes the next of `states`."""

    def state_of(cell: Layer) -> list[object]:
        if isinstance(cell, StackedRNNCells):
            return [state_of(inner) for inner in cell.cells]
        return [keras.ops.convert_to_tensor(part, cell.compute_dtype) for part in next(states)]

    if isinstance(layer, RNN | Bidirectional):
        state = [part for direction in _directions(layer) for part in state_of(direction.cell)]
        results = keras.tree.flatten(layer(x, initial_state=state, mask=mask, training=False))
        outputs = results[: 2 if getattr(layer, "merge_mode", "") is None else 1]
        return np.concatenate([_floats(y) for y in outputs], axis=-1)
    state, outputs = state_of(layer), []
    for x_t in keras.ops.unstack(x, axis=1):
        y_t, after = layer(x_t, state, training=False)
        state = keras.tree.pack_sequence_as(state, keras.tree.flatten(after))
        outputs.append(_floats(y_t))
    return np.stack(outputs, axis=1)


def _floats(value: keras.KerasTensor) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value), np.float32)


def _directions(layer: Layer) -> list[Layer]:
    is_pair = isinstance(layer, Bidirectional)
    return [layer.forward_layer, layer.backward_layer] if is_pair else [layer]


def _check_class(layer: Layer, *kinds: type[Layer]) -> None:
    """The layer must be of one of Keras's classes, and have no method in place of that one's."""
    kind = next((kind for kind in kinds if isinstance(layer, kind)), None)
    start = f"{layer.name!r} is a {type(layer).__name__}, which"
    if kind is None:
        raise TypeError(f"{start} is not one of Keras's {', '.join(k.__name__ for k in kinds)}.")
    for name in filter(lambda name: hasattr(kind, name), _METHODS):
        if getattr(type(layer), name) is not getattr(kind, name) or name in vars(layer):
            raise TypeError(
                f"{start} overrides `{kind.__name__}.{name}`, so it may compute anything. {_REMEDY}"
            )


def _cells(layer: Layer) -> list[Layer]:
    """The cells that run one after another within a layer of one direction."""
    if isinstance(layer, RNN):
        cells = _cells(layer.cell)  # first, since a SimpleRNN's cell is the plainer reason
        _check_class(layer, LSTM, GRU, RNN)
        return cells
    _check_class(layer, LSTMCell, GRUCell, StackedRNNCells)
    if isinstance(layer, StackedRNNCells):
        return [cell for inner in layer.cells for cell in _cells(inner)]
    return [layer]


def _part(layer: Layer, cell: Layer, reverse: bool) -> _join.Part:
    if not cell.built:
        raise ValueError(f"{layer.name!r} has no weights. Keras makes them when it is built.")
    fields = _keras_list.field_names(cell.use_bias)
    arrays = [tensor(f"{layer.name}.{field}", getattr(cell, field).value) for field in fields]
    gate, squash = (_activation(layer, cell, key) for key in ("recurrent_activation", "activation"))
    return _join.part(
        _keras_list.of_cell(arrays),
        orders=_keras_list.ORDERS,
        reverse=reverse,
        reset_after=getattr(cell, "reset_after", True),
        activations=(gate, squash) if isinstance(cell, GRUCell) else (gate, squash, squash),
    )


def _activation(layer: Layer, cell: Layer, key: str) -> Named:
    function = getattr(cell, key)
    if type(function) in _ACTIVATION_LAYERS:
        name, parameter = _ACTIVATION_LAYERS[type(function)]
        return name, getattr(function, parameter)
    name, start = getattr(function, "__name__", type(function).__name__), f"The `{key}` of"
    if name not in _ACTIVATIONS:
        known = [*_ACTIVATIONS, *(kind.__name__ for kind in _ACTIVATION_LAYERS)]
        raise ValueError(f"{start} {layer.name!r} is {name!r}, and not one of Keras's {known}.")
    # A user's function may have the name of Keras's, such as Keras 2's steeper `hard_sigmoid`.
    if function is not (standard := keras.activations.get(name)):
        sizes = np.geomspace(1e-3, 1e4, 200, dtype=np.float32)
        with _proof.running_source(f"{start} {layer.name!r}", _REMEDY):
            x = keras.ops.convert_to_tensor(np.stack([-sizes, sizes]))
            is_alike = np.allclose(_floats(function(x)), _floats(standard(x)), 1e-5, 1e-6)
        if not is_alike:
            raise ValueError(
                f"{start} {layer.name!r} is called {name!r}, but computes something other than "
                f"Keras's. {_REMEDY} Then give `activations` to `from_converted`."
            )
    return _ACTIVATIONS[name]
