"""ONNX's LSTM and GRU operators."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlstm._cells import gru, lstm
from jaxlstm._runtime import arguments
from jaxlstm.convert._assemble import Direction, Tensor, assemble, tensor
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._onnx_graph import Graph

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# Our names, which are ONNX's but for case and underscores, and the parameters that each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["sigmoid", "tanh", "relu", "softsign", "softplus"], ()),
    **dict.fromkeys(["leaky_relu", "thresholded_relu", "elu"], ("alpha",)),
    **dict.fromkeys(["affine", "scaled_tanh", "hard_sigmoid"], ("alpha", "beta")),
}
_HARD_SIGMOID_ALPHA = 0.2
_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "direction", "hidden_size"),
    *("layout", "output_sequence"),
}


class _Operator(NamedTuple):
    gates: str  # in ONNX's order
    activations: tuple[str, ...]  # the default, for one direction
    own_attribute: str


_OPERATORS = {
    "LSTM": _Operator("iofg", lstm.STANDARD, "input_forget"),
    "GRU": _Operator("zrn", gru.STANDARD, "linear_before_reset"),
}


def from_onnx(model: Any, node: str | int | Sequence[str | int] | None = None) -> Converted:
    """Reads an `LSTM` or `GRU` node: its weights, peepholes, direction, layout and activations.

    The node's `sequence_lens`, `initial_h` and `initial_c` become arguments of the layer's call.

    Args:
        model: An `onnx.ModelProto`, or the path of one.
        node: A node's name or position. Positions count the LSTM nodes and then the GRU nodes. A
            list of them is a stack, in which each node reads the one before with its directions
            side by side. The default is the only LSTM node or, if there is none, the only GRU node.
    """
    graph = Graph(model)
    nodes = graph.recurrent_nodes(node)
    if len({own.op_type for _, own in nodes}) > 1:
        kinds = {label: own.op_type for label, own in nodes}
        raise ValueError(f"The nodes of a stack must have one kind of cell, but are {kinds}.")
    settings = [
        _settings(label, _OPERATORS[own.op_type], graph.attributes(own)) for label, own in nodes
    ]
    for ((before, first), old), ((label, second), new) in itertools.pairwise(
        zip(nodes, settings, strict=True)
    ):
        if not graph.feeds(first, second):
            raise ValueError(f"The nodes are no stack: {label} does not read the Y of {before}.")
        for name in ("bidirectional", "reverse", "activations", "reset_after"):
            if old.get(name) != new.get(name):
                raise ValueError(
                    f"The nodes of a stack must agree in `{name}`, but {before} has "
                    f"{old[name]!r} and {label} has {new[name]!r}."
                )
    count = 1 + settings[0]["bidirectional"]
    arrays = [_arrays(graph, label, own, count) for label, own in nodes]
    used = {name for own in arrays for name in own}
    layers = [
        [_direction(label, own, used, i) for i in range(count)]
        for (label, _), own in zip(nodes, arrays, strict=True)
    ]
    orders = {name.lower(): operator.gates for name, operator in _OPERATORS.items()}
    return assemble(layers, transposed=True, orders=orders, **settings[0])


def _settings(label: str, operator: _Operator, attributes: dict[str, Any]) -> dict[str, Any]:
    def refuse(name: str, why: str) -> ValueError:
        return ValueError(f"Cannot honour `{name}={attributes[name]!r}` of {label}: {why}.")

    if "clip" in attributes:
        raise refuse("clip", "it bounds the gates' inputs, whereas `cell_clip` bounds c")
    if attributes.get("input_forget"):
        raise refuse("input_forget", "our input and forget gates are never coupled")
    for name in attributes.keys() - _ATTRIBUTES - {operator.own_attribute}:
        raise refuse(name, "it is no attribute that we know")
    direction = attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise refuse("direction", "it must be forward, reverse or bidirectional")
    if attributes.get("layout", 0) not in (0, 1):
        raise refuse("layout", "it must be 0 or 1")

    each = len(operator.activations)
    count = each * (1 + (direction == "bidirectional"))
    ours = {name.replace("_", ""): name for name in _ACTIVATIONS}
    names = [ours.get(name.lower()) for name in attributes.get("activations", [])]
    if None in names or len(names) not in (0, count):
        raise refuse("activations", f"it must hold {count} of ONNX's activations")
    # Each activation takes the next value of each list that it uses.
    values = {name: list(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    activations = []
    for name in filter(None, names):
        taken = {key: values[key].pop(0) for key in _ACTIVATIONS[name] if values[key]}
        if name in ("affine", "scaled_tanh") and len(taken) < 2:
            raise refuse("activations", f"{name} needs `activation_alpha` and `activation_beta`")
        if "beta" in taken:
            taken = {"alpha": _HARD_SIGMOID_ALPHA} | taken
        activations.append((name, *taken.values()) if taken else name)
    for name, left in values.items():
        if left:
            raise refuse(f"activation_{name}", "it has more values than the activations take")
    if activations[each:] not in ([], activations[:each]):
        raise refuse("activations", f"both directions must have the same, but have {activations}")
    settings = {
        "bidirectional": direction == "bidirectional",
        "reverse": direction == "reverse",
        "time_major": not attributes.get("layout"),
        "activations": tuple(activations[:each]) or operator.activations,
    }
    if operator.own_attribute == "linear_before_reset":
        settings["reset_after"] = bool(attributes.get("linear_before_reset"))
    return settings


def _arrays(graph: Graph, label: str, node: Any, directions: int) -> dict[str, np.ndarray]:
    """Those of W, R, B and P that the node has."""
    inputs = {name: value for name, value in zip(_INPUTS, node.input, strict=False) if value}
    for name in inputs.keys() & {"sequence_lens", "initial_h", "initial_c"}:
        value = graph.constant(graph.unrepeated(inputs[name]))
        if value is not None and (name == "sequence_lens" or value.any()):
            argument = "seq_lengths" if name == "sequence_lens" else "initial_carry"
            raise ValueError(
                f"`{name}` of {label} is a constant, {inputs[name]!r}, and a layer stores none. "
                f"Clear that input of the node, and pass the value as `{argument}` in each call."
            )
    arrays = {}
    for name in ["W", "R", *sorted(inputs.keys() & {"B", "P"})]:
        value = graph.constant(inputs[name]) if name in inputs else None
        if value is None:
            raise ValueError(f"`{name}` of {label} must be a constant, but is not in the model.")
        arrays[name] = tensor(f"{name} of {label}", value).value
    units = graph.attributes(node).get("hidden_size") or (0, *arrays["R"].shape)[-1]
    gates = len(_OPERATORS[node.op_type].gates) * units
    shapes = {
        "W": (gates, *arrays["W"].shape[-1:]),
        "R": (gates, units),
        "B": (2 * gates,),
        "P": (3 * units,),
    }
    why = f"to match its `direction` and a `hidden_size` of {units}"
    for name, array in arrays.items():
        arguments.check_shape(f"{name} of {label}", array, (directions, *shapes[name]), why)  # type: ignore[arg-type]
    return arrays


def _direction(label: str, arrays: dict[str, np.ndarray], used: set[str], i: int) -> Direction:
    """`used` names the inputs that any node of the stack has. Where B or P is absent, it is 0."""
    _, gates, units = arrays["R"].shape

    def part(name: str, size: int = 0) -> Tensor:
        value = arrays[name][i] if name in arrays else np.zeros(size, arrays["R"].dtype)
        return Tensor(f"{name}[{i}] of {label}", value)

    name, both = part("B", 2 * gates)
    biases = [Tensor(name, half) for half in np.split(both, 2)] if "B" in used else []
    return Direction(part("W"), part("R"), biases, part("P", 3 * units) if "P" in used else None)
