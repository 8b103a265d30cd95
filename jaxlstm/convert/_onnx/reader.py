"""Reads ONNX's LSTM and GRU operators, and ONNX Runtime's quantised LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlstm._runtime import arguments
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import Direction, Tensor, describe, tensor
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._onnx import graph, operators, wiring
from jaxlstm.convert._onnx.probe import Probe
from jaxlstm.convert._onnx.wiring import Recurrent

# Two runs, so that nothing passes by depending on a size. With one even and one odd, they also
# differ in their integers and flags.
_PROBE_SIZES = 4, 7


def from_onnx(model: Any, node: str | int | Sequence[str | int] | None = None) -> Converted:
    """Reads an `LSTM` or `GRU` node, or a stack of them, with every attribute.

    A learned initial state is kept. Lengths and states that come from the model's inputs become
    arguments of the layer's call.

    Args:
        model: An `onnx.ModelProto`, or the path of one.
        node: A node's name or position. A list of them is a stack, in which each node must read
            the one before. If the model has several, the error for the default lists them.

    Example:
        >>> model = convert.to_onnx(jaxlstm.nnx.LSTM(3, 8, num_layers=2, rngs=nnx.Rngs(0)))
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(model, node=[0, 1]))
    """
    model = graph.load(model)
    opsets = {own.domain.removeprefix("ai.onnx"): own.version for own in model.opset_import}
    probes = [Probe(opsets, size) for size in _PROBE_SIZES]
    stack = _choose(probes[0], graph.Scope(model.graph), node)
    if len({own.node.cell for own in stack}) > 1:
        kinds = {own.label: own.node.proto.op_type for own in stack}
        raise ValueError(f"The nodes of a stack must have one kind of cell, but are {kinds}.")
    wiring.check_states(stack)
    layers, lengths = [], []
    for own in stack:
        layers.append(_parts(probes, own))
        lengths.append(wiring.lengths(probes, own))
    merges = wiring.merges(probes, stack)
    wiring.check_lengths(probes, stack, lengths)
    joined = list(map(_join.Layer, layers, merges))
    return _join.join(joined, time_major=not stack[0].is_batch_major)


def _group(node: graph.Node) -> tuple[bool, bool]:
    """Positions count the main graph's LSTM nodes, its GRU nodes, and then the others likewise."""
    is_other = node.scope.owner is not None or node.proto.op_type == graph.QUANTISED_LSTM
    return is_other, node.cell == "gru"


def _choose(probe: Probe, main: graph.Scope, choice: Any) -> list[Recurrent]:
    nodes = sorted((node for node in main.walk() if node.cell), key=_group)
    if not nodes:
        kinds = sorted({node.proto.op_type for node in main.walk()})
        raise ValueError(f"`model` has no LSTM or GRU node, only {kinds}.")
    names = [node.proto.name or i for i, node in enumerate(nodes)]
    found = [Recurrent(f"node {name!r}", node) for name, node in zip(names, nodes, strict=True)]

    def refusal(fault: str) -> ValueError:
        lines = "".join(f"\n  node={i}: {_describe(probe, own)}" for i, own in enumerate(found))
        return ValueError(
            f"{fault} Pass a name or a position as `node`, or a list of those that form a "
            f"stack, such as node=[0, 1].{lines}"
        )

    if choice is None and sum(_group(node) == _group(nodes[0]) for node in nodes) > 1:
        raise refusal(f"`model` has several {str(nodes[0].cell).upper()} nodes: {names}.")
    is_list = isinstance(choice, Sequence) and not isinstance(choice, str)
    wanted = list(choice) if is_list else [0 if choice is None else choice]
    places = {name: i for i, name in enumerate(names)} | {i: i for i in range(len(nodes))}
    if not wanted or any(not isinstance(w, str | int) or w not in places for w in wanted):
        raise refusal(
            f"`node` must give names or positions among the recurrent nodes {names}, "
            f"but is {choice!r}."
        )
    if shared := [name for name in wanted if names.count(name) > 1]:
        raise refusal(f"Several nodes are called {shared[0]!r}.")
    return [found[places[name]] for name in wanted]


def _describe(probe: Probe, own: Recurrent) -> str:
    node, attributes = own.node, own.node.attributes
    try:
        _, _, inputs = _weights(probe, own)["W"].shape
    except (TypeError, ValueError):  # that is reported if the node is asked for
        inputs = "some"
    count = 1 + (attributes.get("direction") == "bidirectional")
    text = describe(str(node.cell), inputs, attributes.get("hidden_size", "some"), count)
    scope = node.scope
    while owner := scope.owner:
        body = next(name for name, other in owner.bodies.items() if other is scope)
        text, scope = f"{text}, in the {body} of {owner.proto.op_type}", owner.scope
    return f"{node.proto.name!r}, {text}" if node.proto.name else text


def _parts(probes: Sequence[Probe], own: Recurrent) -> list[_join.Part]:
    cell, attributes = str(own.node.cell), own.node.attributes
    if "X" not in own.inputs:
        raise ValueError(f"`model` is not valid: {own.label} has no input.")
    settings, arrays = operators.read(own.label, cell, attributes), _weights(probes[0], own)
    units = attributes.get("hidden_size") or (0, *arrays["R"].shape)[-1]
    gates = len(operators.GATES[cell]) * units
    shapes = {
        "W": (gates, *arrays["W"].shape[-1:]),
        "R": (gates, units),
        "B": (2 * gates,),
        "P": (3 * units,),
    }
    why = f"to match its `direction` and a `hidden_size` of {units}"
    for role, array in arrays.items():
        arguments.check_shape(f"{role} of {own.label}", array, (len(settings), *shapes[role]), why)
    states = {}
    for role in ("initial_c", "initial_h"):
        states[role] = wiring.initial_state(probes, own, role, (len(settings), units))

    def direction(i: int) -> _join.Part:
        named = {role: Tensor(f"{role}[{i}] of {own.label}", a[i]) for role, a in arrays.items()}
        both = named.get("B")
        biases = [Tensor(both.name, half) for half in np.split(both.value, 2)] if both else []
        return _join.part(
            Direction(named["W"], named["R"], biases, named.get("P")),
            transposed=True,
            orders=operators.GATES,
            state={role: state[i] for role, state in states.items() if state is not None},
            **settings[i],
        )

    return [direction(i) for i in range(len(settings))]


def _weights(probe: Probe, own: Recurrent) -> dict[str, Any]:
    """Those of W, R, B and P that the node has, as floats in the standard operator's layout."""

    def constant(role: str) -> np.ndarray:
        value = own.inputs.get(role)
        fault = "is not in the model" if value is None or graph.variables(value) else None
        if value is None or (fault := fault or probe.failure(value)):
            raise ValueError(f"`{role}` of {own.label} must be a constant, but {fault}.")
        return probe[value]

    arrays = {role: constant(role) for role in ["W", "R", *sorted(own.inputs.keys() & {"B", "P"})]}
    for role in ("W", "R") if own.node.proto.op_type == graph.QUANTISED_LSTM else ():
        # The integers are [directions, inputs, 4H]. Each direction has one scale, or one a column.
        integers = arrays[role].astype(np.float32)
        scale, zero = (
            constant(f"{role}_{name}").astype(np.float32).reshape(len(integers), 1, -1)
            for name in ("scale", "zero_point")
        )
        arrays[role] = ((integers - zero) * scale).swapaxes(1, 2)
    return {role: tensor(f"{role} of {own.label}", a).value for role, a in arrays.items()}
