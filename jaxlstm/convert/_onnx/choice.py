"""Finds the nodes that `from_onnx` was asked for, or says what there is to ask for."""

import collections
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from jaxlstm.convert._assemble import describe
from jaxlstm.convert._onnx import graph
from jaxlstm.convert._onnx.graph import Node, Recurrent, Scope
from jaxlstm.convert._onnx.probe import Probe

_OTHER_CELLS = ("RNN", "AttnLSTM")


def choose(probe: Probe, main: Scope, choice: object) -> list[Recurrent]:
    nodes = [node for node in main.walk() if node.cell]
    if not nodes:
        raise _nothing_to_read(main)
    unreadable = list(filter(_is_another_recurrence, main.walk()))
    names = _names(nodes)
    # Version 0.2 counted the main graph's LSTM nodes first, and no position may change its meaning.
    takes_positions = nodes == sorted(nodes, key=_lstms_first)

    def refusal(fault: str) -> ValueError:
        keys: Sequence[int | str] = range(len(nodes)) if takes_positions else names
        lines = [f"node={k!r}: {_describe(probe, n)}" for k, n in zip(keys, nodes, strict=True)]
        lines += [f"cannot be read: {_named(node, node.operator)}" for node in unreadable]
        or_position = " or a position" if takes_positions else ""
        return ValueError(
            f"{fault} Pass a name{or_position} as `node`, or a list of those that form a stack."
            + "".join(f"\n  {line}" for line in lines)
        )

    if choice is None:
        if len(nodes) + len(unreadable) > 1:
            kinds = {str(node.cell).upper() for node in nodes}
            kind = kinds.pop() if len(kinds) == 1 and not unreadable else "recurrent"
            others = [node.proto.name or node.operator for node in unreadable]
            raise refusal(f"`model` has several {kind} nodes: {names + others}.")
        choice = names[0]
    wanted = choice if isinstance(choice, Sequence) and not isinstance(choice, str) else [choice]
    given_names = [node.proto.name for node in nodes]

    def position(key: object) -> int | None:
        if isinstance(key, str) and given_names.count(key) > 1:
            raise refusal(f"Several nodes are called {key!r}.")
        if isinstance(key, str):
            return names.index(key) if key in names else None
        if isinstance(key, bool) or not isinstance(key, int | np.integer):
            return None
        if not takes_positions:
            raise refusal(
                f"`node` cannot be a position such as {key} in this model, where it matters "
                "whether the main graph's LSTM nodes are counted first."
            )
        return operator.index(key) if 0 <= key < len(nodes) else None

    positions = [position(key) for key in wanted]
    if not positions or None in positions:
        raise refusal(
            f"`node` must give names or positions among the recurrent nodes {names}, "
            f"but is {choice!r}."
        )
    return [Recurrent(nodes[i], f"node {names[i]!r}") for i in positions if i is not None]


def _names(nodes: Sequence[Node]) -> list[str]:
    """A node that has no name of its own gets one such as "GRU:2"."""
    counts = collections.Counter(node.proto.name for node in nodes)
    return [
        name if (name := node.proto.name) and counts[name] == 1 else f"{name or node.operator}:{i}"
        for i, node in enumerate(nodes)
    ]


def _lstms_first(node: Node) -> tuple[bool, bool]:
    is_nested_or_quantised = node.scope.owner is not None or node.operator == graph.QUANTISED_LSTM
    return is_nested_or_quantised, node.cell == "gru"


def _is_another_recurrence(node: Node) -> bool:
    if node.operator not in ("Loop", "Scan"):
        return node.operator in _OTHER_CELLS
    inside = [inner for body in node.bodies.values() for inner in body.walk()]
    return _could_be_a_cell(inside) and not any(inner.cell for inner in inside)


def _could_be_a_cell(nodes: Iterable[Node]) -> bool:
    kinds = {node.operator for node in nodes}
    has_products = any("MatMul" in kind or "Gemm" in kind or "Conv" in kind for kind in kinds)
    return has_products and not kinds.isdisjoint(["Sigmoid", "HardSigmoid", "Tanh", "Relu"])


def _nothing_to_read(main: Scope) -> ValueError:
    kinds = sorted({node.operator for node in main.walk()})
    advice = ""
    if _could_be_a_cell(main.walk()) and not {"Sigmoid", "HardSigmoid"}.isdisjoint(kinds):
        advice = (
            " If it has such a cell, then its exporter has unrolled it into products and "
            "activations, as PyTorch does with `LSTMCell` and `GRUCell`, and tf2onnx with masked "
            "layers. Read the original model with `from_torch` or `from_keras`, or export it with "
            "an `nn.LSTM` or `nn.GRU`."
        )
    return ValueError(f"`model` has no LSTM or GRU node, only {kinds}.{advice}")


def _describe(probe: Probe, node: Node) -> str:
    recurrent = Recurrent(node)
    weights = recurrent.inputs.get("W")
    shape = probe[weights].shape if weights and not probe[weights].varies else ()
    inputs = shape[1 if node.operator == graph.QUANTISED_LSTM else 2] if len(shape) == 3 else "some"
    units = node.attributes.get("hidden_size", "some")
    return _named(node, describe(str(node.cell), inputs, units, recurrent.directions))


def _named(node: Node, text: str) -> str:
    """Adds the node's name, and where it is."""
    scope = node.scope
    while owner := scope.owner:
        body = next(name for name, other in owner.bodies.items() if other is scope)
        text, scope = f"{text}, in the {body} of {owner.operator}", owner.scope
    return f"{node.proto.name!r}, {text}" if node.proto.name else text
