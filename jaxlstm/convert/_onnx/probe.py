"""Runs parts of an ONNX graph on random input, to find out what they compute.

Exporters put any number of operators between two recurrent nodes, and before an initial state. To
know their effect we run them, with ONNX's own evaluator. The recurrent nodes themselves are not
run: their outputs are random, which shows more than real ones would.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlstm.convert._onnx.graph import QUANTISED_LSTM, Node, Value, import_onnx, origins

_MOST_ELEMENTS = 1 << 26  # in one random array
_NO_BOUND = 10**9  # exporters write at least this for a slice that runs to the end


class Probe:
    """One run of a model, in which each axis of no fixed size has `size`. It is evaluated lazily.

    An operator that cannot be run gets random outputs, so that what follows it still has shapes.
    `failure` tells whether a value's contents depend on such an operator. If `steps` is given,
    every recurrent node's Y has that many, whatever it reads.
    """

    def __init__(self, opsets: Mapping[str, int], size: int, steps: int | None = None) -> None:
        self._onnx, self._opsets, self._size = import_onnx(), dict(opsets), size
        self._steps = steps
        self._random = np.random.default_rng(size)
        self._arrays: dict[Value, Any] = {}
        self._failures: dict[Node, str] = {}

    def __getitem__(self, wanted: Value) -> Any:
        pending, waiting = [wanted], set()  # a loop, since graphs are deeper than Python's stack
        while pending:
            value = pending[-1]
            if value in self._arrays:
                pending.pop()
            elif not (missing := [own for own in _needs(value) if own not in self._arrays]):
                self._evaluate(value)
            elif value in waiting:
                raise ValueError(f"`model` is not valid: {value.name!r} depends on itself.")
            else:
                waiting.add(value)
                pending += missing
        return self._arrays[wanted]

    def stretched(self) -> "Probe":
        return Probe(self._opsets, self._size, steps=self._size)

    def failure(self, value: Value) -> str | None:
        self[value]
        makers = (own.maker for own in origins(value))
        return next((self._failures[node] for node in makers if node in self._failures), None)

    def _evaluate(self, value: Value) -> None:
        scope, node = value.scope, value.maker
        if node is not None:
            outputs = [Value(scope, name) for name in node.proto.output]
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    arrays = self._run(node)
            except Exception as error:  # each of the evaluator's operators raises what it likes
                reason = str(error).partition("\n")[0][:120]
                self._failures[node] = f"its {node.proto.op_type} cannot be evaluated ({reason})"
                arrays = []
            self._arrays.update(zip(outputs, arrays, strict=False))
            if value not in self._arrays:
                self._arrays[value] = self._made_up(value)
        elif value.name in scope.stored:
            self._arrays[value] = self._onnx.numpy_helper.to_array(scope.stored[value.name])
        elif outer := _first_iteration(value):
            self._arrays[value] = self._arrays[outer]
        else:
            self._arrays[value] = self._made_up(value)

    def _run(self, node: Node) -> list[Any]:
        proto, helper = node.proto, self._onnx.helper
        if node.cell:
            return self._recurrent_outputs(node)
        inputs = {name: self._arrays[node.scope.find(name)] for name in proto.input if name}
        if proto.op_type == "If":
            branch = node.bodies["then_branch" if inputs[proto.input[0]].item() else "else_branch"]
            return [self._arrays[value] for value in branch.results()]
        if node.bodies:
            raise NotImplementedError("loops are not run")
        if proto.op_type == "Slice":
            self._check_slice(node, [inputs.get(name) for name in proto.input])
        declared = [
            [helper.make_empty_tensor_value_info(name) for name in names if name]
            for names in (inputs, proto.output)
        ]
        graph = helper.make_graph([proto], "one node", *declared)
        return self._onnx.reference.ReferenceEvaluator(graph, opsets=self._opsets).run(None, inputs)

    def _check_slice(self, node: Node, inputs: list[Any]) -> None:
        """A slice such as [-100:] keeps all of our short sequences, and would seem harmless."""
        given = dict(zip(("starts", "ends", "axes"), inputs[1:], strict=False)) | node.attributes
        axes = range(len(given["starts"])) if given.get("axes") is None else given["axes"]
        for axis, *bounds in zip(axes, given["starts"], given["ends"], strict=True):
            is_cut = any(inputs[0].shape[axis] < abs(int(bound)) < _NO_BOUND for bound in bounds)
            if is_cut and inputs[0].ndim > 1:
                self._failures[node] = "its Slice would cut a longer input"

    def _recurrent_outputs(self, node: Node) -> list[np.ndarray]:
        attributes, inputs = node.attributes, node.reads()
        x, weights = self[inputs[0]], self[inputs[1]]
        steps, batch = (max(size, 1) for size in x.shape[:2]) if x.ndim == 3 else [self._size] * 2
        count = 1 + (attributes.get("direction") == "bidirectional")
        units = attributes.get("hidden_size") or self[inputs[2]].shape[2]
        y, state = (self._steps or steps, count, batch, units), (count, batch, units)
        if attributes.get("layout"):
            steps, batch = batch, steps
            y, state = (batch, self._steps or steps, count, units), (batch, count, units)
        dtype = np.dtype("float32") if node.proto.op_type == QUANTISED_LSTM else weights.dtype
        return [self._draw(shape, dtype) for shape in (y, state, state)]

    def _made_up(self, value: Value) -> np.ndarray:
        """A value of the declared type and shape. The default is float32 with three axes."""
        kind = value.scope.types.get(value.name, self._onnx.TypeProto()).tensor_type
        sizes = [axis.dim_value for axis in kind.shape.dim] if kind.HasField("shape") else [0] * 3
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type or 1)
        return self._draw(tuple(size if size > 0 else self._size for size in sizes), dtype)

    def _draw(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError(
                f"`model` has a value of shape {shape}, and we evaluate at most {_MOST_ELEMENTS} "
                "elements. Export it with a smaller batch, or with dynamic axes."
            )
        if dtype.kind in "biuO":  # 0 or 1, which suits an index, a length and a flag
            return np.full(shape, self._size % 2, dtype)
        scales = 10 ** self._random.uniform(-2, 2, shape)  # so that any clipping shows
        return np.asarray(self._random.normal(size=shape) * scales).astype(dtype)


def _needs(value: Value) -> list[Value]:
    if node := value.maker:
        return node.reads()[:1] if node.cell else node.reads()
    return [outer] if (outer := _first_iteration(value)) else []


def _first_iteration(value: Value) -> Value | None:
    """What a loop's carried variable starts as, if this is one."""
    owner, inputs = value.scope.owner, value.scope.inputs
    if owner is None or value.name not in inputs:
        return None
    position, outer = inputs.index(value.name), owner.proto.input
    carried = range(2, len(outer))  # a Loop's first two are its counter and its condition
    if owner.proto.op_type == "Scan":
        carried = range(len(outer) - owner.attributes.get("num_scan_inputs", 0))
    return owner.scope.find(outer[position]) if position in carried else None
