"""Finds LSTM and GRU nodes and their constant inputs in an ONNX graph."""

import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

# Operators that move values about and compute nothing, which exporters put between layers.
_MOVES = {
    *("Cast", "Concat", "Dropout", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def _import_onnx() -> ModuleType:
    try:
        import onnx
        import onnx.reference
    except ModuleNotFoundError as error:
        error.add_note("`from_onnx` needs the onnx package: pip install onnx")
        raise
    return onnx


class Graph:
    def __init__(self, model: Any) -> None:
        self._onnx = onnx = _import_onnx()
        if isinstance(model, str | os.PathLike):
            model = onnx.load(model)
        if not isinstance(model, onnx.ModelProto):
            raise TypeError(
                f"`model` must be an onnx.ModelProto or a path, but is a {type(model).__name__}."
            )
        self._model = model
        self._nodes = list(model.graph.node)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {output: node for node in self._nodes for output in node.output}

    def recurrent_nodes(self, choice: Any) -> list[tuple[str, Any]]:
        """The chosen nodes, each with a label for errors."""
        standard = [node for node in self._nodes if node.domain in ("", "ai.onnx")]
        nodes = [node for kind in ("LSTM", "GRU") for node in standard if node.op_type == kind]
        if not nodes:
            kinds = sorted({node.op_type for node in self._nodes})
            raise ValueError(f"`model` has no LSTM or GRU node in its main graph, only {kinds}.")
        names = [node.name or i for i, node in enumerate(nodes)]
        kind = nodes[0].op_type
        if choice is None and sum(node.op_type == kind for node in nodes) > 1:
            raise ValueError(
                f"`model` has several {kind} nodes: {names}. Pass one as `node`, or a list of "
                "those that form a stack."
            )
        is_list = isinstance(choice, Sequence) and not isinstance(choice, str)
        wanted = list(choice) if is_list else [0 if choice is None else choice]
        places = {name: i for i, name in enumerate(names)} | {i: i for i in range(len(nodes))}
        if not wanted or any(not isinstance(w, str | int) or w not in places for w in wanted):
            raise ValueError(
                f"`node` must give names or positions among the recurrent nodes {names}, "
                f"but is {choice!r}."
            )
        return [(f"node {names[places[w]]!r}", nodes[places[w]]) for w in wanted]

    def attributes(self, node: Any) -> dict[str, Any]:
        values = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
        return jax.tree.map(lambda v: v.decode() if isinstance(v, bytes) else v, values)

    def feeds(self, first: Any, second: Any) -> bool:
        """Whether one node's first output reaches the other's first input, merely rearranged."""
        reached = set(first.output[:1])
        for node in self._nodes:  # ONNX keeps them sorted
            if node.op_type in _MOVES and reached.intersection(node.input):
                reached.update(node.output)
        return second.input[0] in reached

    def unrepeated(self, name: str) -> str:
        """The value before it was repeated over the batch, if it was."""
        while name in self._makers and self._makers[name].op_type in ("Expand", "Tile"):
            name = self._makers[name].input[0]
        return name

    def constant(self, name: str) -> np.ndarray | None:
        """A value, or None if it depends on the model's inputs."""
        onnx = self._onnx
        if name in self._stored:
            return onnx.numpy_helper.to_array(self._stored[name])
        # Exporters may leave in the graph the nodes that bring their weights to ONNX's layout.
        needed, nodes = {name}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed = needed.difference(node.output).union(filter(None, node.input))
        if not needed <= self._stored.keys():
            return None
        output = onnx.helper.make_empty_tensor_value_info(name)
        stored = [self._stored[key] for key in needed]
        graph = onnx.helper.make_graph(nodes[::-1], name, [], [output], stored)
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import)
        return onnx.reference.ReferenceEvaluator(model).run(None, {})[0]
