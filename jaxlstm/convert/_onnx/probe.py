"""Gives every value of a model a shape, for one size of the model's inputs.

Only the arithmetic on shapes is run. A convolution or a transformer before the recurrent nodes
therefore costs next to nothing, and an operator that ONNX does not define is no obstacle.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from jaxlstm.convert._onnx import evaluator, graph
from jaxlstm.convert._onnx.evaluator import FEW_ELEMENTS, Evaluator, UnknownError
from jaxlstm.convert._onnx.graph import Node, Recurrent, Scope, Value

SHORT = 4  # with fewer steps than this, a flip, a roll or a crop may change nothing


class Sketch(NamedTuple):
    """What a probe knows of a value."""

    type: onnx.TypeProto
    varies: bool = False  # whether it depends on the contents of an input
    is_from_sizes: bool = False  # whether it depends on the shape of one
    contents: np.ndarray | None = None  # if it is small and does not vary

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.dim_value for axis in self.type.tensor_type.shape.dim)

    @property
    def dtype(self) -> np.dtype:
        element = self.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        if element not in onnx.TensorProto.DataType.values():
            raise ValueError(
                f"`model` has a value of type {element}, which onnx {onnx.__version__} does not "
                "know. The file is damaged, or needs a newer onnx."
            )
        return helper.tensor_dtype_to_np_dtype(element)

    def stand_in(self) -> np.ndarray:
        """An array of this shape and type that takes no memory."""
        try:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        except ValueError as error:
            raise UnknownError(f"no array can have the shape {self.shape}") from error


class Probe:
    """The axes of no fixed size have `size` or a little more, so that time and batch differ.

    If `steps` is given, every recurrent node's Y has that many, whatever it reads.
    """

    def __init__(self, main: Scope, opset: int, size: int, steps: int | None = None) -> None:
        self._main, self.opset, self.size, self._steps = main, opset, size, steps
        self._sketches: dict[Value, Sketch] = {}
        self._numbers: dict[Value, int] = {}
        self._named_sizes: dict[str, int] = {}
        self.has_dynamic_axes = False  # among the inputs, and the values sketched so far
        # An input that has both time and batch comes first, or two others could give them one size.
        shapes = [info.type.tensor_type.shape.dim for info in main.proto.input]
        for axes in sorted(shapes, key=lambda axes: -sum(bool(axis.dim_param) for axis in axes)):
            self._sizes_of(axes)

    def resized(self, size: int, steps: int | None = None) -> "Probe":
        return Probe(self._main, self.opset, size, steps)

    def __getitem__(self, wanted: Value) -> Sketch:
        for value in () if wanted in self._sketches else graph.upstream(wanted, self._needs):
            if value not in self._sketches:
                self._sketch(value)
        return self._sketches[wanted]

    def labels(self, value: Value) -> np.ndarray:
        """Random numbers that stand for a value's contents, the same in every trace of this probe.

        Probes of other sizes draw others, or a value of a fixed shape would pass for a constant.
        """
        number = self._numbers.setdefault(value, len(self._numbers))
        return np.random.default_rng([self.size, number]).uniform(-1, 1, self[value].shape)

    def chosen_by_if(self, value: Value) -> Value | None:
        """The result that an `If` passes on as this value, unless its condition varies."""
        node = value.maker
        if node is None or node.operator != "If" or not node.inputs():
            return None
        condition = self[node.inputs()[0]].contents
        if condition is None:
            return None
        branch = node.bodies.get("then_branch" if condition.all() else "else_branch")
        results = branch.results() if branch else []
        return dict(zip(node.outputs(), results, strict=False)).get(value)

    def _needs(self, value: Value) -> list[Value]:
        if value in self._sketches:
            return []
        if value.maker:
            return value.maker.reads()
        return [outer] if (outer := value.first_iteration) else []

    def _sketch(self, value: Value) -> None:
        if chosen := self.chosen_by_if(value):
            self._sketches[value] = self._sketches[chosen]
        elif node := value.maker:
            sketches = self._recurrent(node) if node.cell else self._operator(node)
            self._sketches.update(zip(node.outputs(), sketches, strict=False))
            self._sketches.setdefault(value, Sketch(self._completed(value), varies=True))
        elif (tensor := value.stored) is not None:
            is_small = math.prod(tensor.dims) <= FEW_ELEMENTS
            contents = Evaluator(self.opset).read(value) if is_small else None
            kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            self._sketches[value] = Sketch(kind, contents=contents)
        elif outer := value.first_iteration:
            self._sketches[value] = Sketch(self._sketches[outer].type, varies=True)
        else:
            self._sketches[value] = Sketch(self._completed(value), varies=True)

    def _operator(self, node: Node) -> list[Sketch]:
        read = [self._sketches[value] for value in node.reads(contents_only=True)]
        varies = any(sketch.varies for sketch in read)
        is_from_sizes = node.operator in ("Shape", "Size") or any(s.is_from_sizes for s in read)
        inputs = {value.name: self._sketches[value] for value in node.inputs()}
        known = {name: s.contents for name, s in inputs.items() if s.contents is not None}
        runner = Evaluator(self.opset)
        if node.operator == "If":  # whose condition varies, so either branch will do
            pairs = zip(node.outputs(), node.reads()[1:], strict=False)
            types = {output.name: self._sketches[result].type for output, result in pairs}
        else:
            types = runner.infer(node, {name: s.type for name, s in inputs.items()}, known)
        shapes = [evaluator.known_shape(kind) for kind in types.values()]
        are_small = all(shape is not None and math.prod(shape) <= FEW_ELEMENTS for shape in shapes)
        if shapes and are_small and all(sketch.contents is not None for sketch in read):
            # If it fails, that is reported to whoever asks for the contents.
            with contextlib.suppress(UnknownError):
                arrays = {name: sketch.stand_in() for name, sketch in inputs.items()} | known
                outputs = map(np.asarray, runner.run(node, arrays))
                return [Sketch(evaluator.type_of(a), False, is_from_sizes, a) for a in outputs]
        completed = (self._completed(value, types.get(value.name)) for value in node.outputs())
        return [Sketch(kind, varies, is_from_sizes) for kind in completed]

    def _recurrent(self, node: Node) -> list[Sketch]:
        recurrent = Recurrent(node)
        inputs = {role: self._sketches[value] for role, value in recurrent.inputs.items()}
        shapes = {role: sketch.shape for role, sketch in inputs.items() if len(sketch.shape) == 3}
        steps, batch, _ = shapes.get("X", (self.size, self.size + 1, 1))
        units = node.attributes.get("hidden_size") or shapes.get("R", [1])[-1]
        count = recurrent.directions
        y, state = (self._steps or steps, count, batch, units), (count, batch, units)
        if recurrent.is_batch_major:
            steps, batch = batch, steps
            y, state = (batch, self._steps or steps, count, units), (batch, count, units)
        state = shapes.get("initial_h", state)  # an exporter may give its batch another name
        is_float = node.operator == graph.QUANTISED_LSTM or "W" not in inputs
        element = onnx.TensorProto.FLOAT if is_float else inputs["W"].type.tensor_type.elem_type
        return [
            Sketch(helper.make_tensor_type_proto(element, shape), varies=True)
            for name, shape in zip(node.proto.output, (y, state, state), strict=False)
            if name
        ]

    def _completed(self, value: Value, inferred: onnx.TypeProto | None = None) -> onnx.TypeProto:
        """The inferred or declared type, with sizes. With neither, it is float32 with 3 axes."""
        kinds = [kind for kind in (inferred, value.scope.types.get(value.name)) if kind is not None]
        if kinds and kinds[0].HasField("sequence_type"):
            return kinds[0]
        tensors = [kind.tensor_type for kind in kinds]
        element = next(filter(None, (t.elem_type for t in tensors)), onnx.TensorProto.FLOAT)
        unknown = [onnx.TensorShapeProto.Dimension()] * 3
        axes = next((list(t.shape.dim) for t in tensors if t.HasField("shape")), unknown)
        return helper.make_tensor_type_proto(element, self._sizes_of(axes))

    def _sizes_of(self, axes: Sequence[onnx.TensorShapeProto.Dimension]) -> list[int]:
        sizes = [max(a.dim_value, 0) or self._named_sizes.get(a.dim_param, 0) for a in axes]
        for position, axis in enumerate(axes):
            if not sizes[position]:
                taken = {n for n, other in zip(sizes, axes, strict=True) if other.dim_value <= 0}
                size = next(n for n in itertools.count(self.size + position) if n not in taken)
                name, self.has_dynamic_axes = axis.dim_param, True
                sizes[position] = self._named_sizes.setdefault(name, size) if name else size
        return sizes
