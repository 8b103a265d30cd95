"""Runs one operator at a time with ONNX's own evaluator, within limits on memory and time.

A few bytes of a file can ask for any amount of either. So an operator runs only if we know what it
costs, and only after ONNX's shape inference has said how large its outputs will be.
"""

import math
import typing
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx.reference
from onnx import helper, numpy_helper

from jaxlstm.convert._onnx.graph import Node, Value

FEW_ELEMENTS = 256  # a value that sets a shape, an axis or a bound has no more than this
_MOST_ELEMENTS = 1 << 26  # in one array
_MOST_WORK = 1 << 28  # elements read and written, to find one value
_WORK_FOR_EACH_WEIGHT = 32  # both limits grow with the weights, so that large models load

# The cost of all these operators follows from the sizes of their inputs and outputs.
_NEVER_GROW = set(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Compress Dropout
    SplitToSequence SequenceAt SequenceConstruct SequenceEmpty SequenceInsert SequenceLength
    ConcatFromSequence ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
_PRODUCTS = {"MatMul", "MatMulInteger", "Gemm", "Einsum"}
_RUN_BY_PYTHON_LOOPS = set(
    """Erf Gelu GatherElements GatherND OneHot ReverseSequence ScatterElements ScatterND
    TopK""".split()  # noqa: SIM905
)
_OTHERS = set(
    """Constant ConstantOfShape EyeLike Range Shape Size Cast CastLike Concat Expand Gather Pad
    Tile Trilu Where Abs Add Ceil Clip Cos CumSum Div Exp Floor Log Max Mean Min Mod Mul Neg Pow
    Reciprocal Round Sign Sin Sqrt Sub Sum And Equal Greater GreaterOrEqual IsInf IsNaN Less
    LessOrEqual Not Or Xor Elu HardSigmoid LeakyRelu PRelu Relu Selu Sigmoid Softmax Softplus
    Softsign Tanh BatchNormalization LayerNormalization LpNormalization QuantizeLinear
    DequantizeLinear DynamicQuantizeLinear""".split()  # noqa: SIM905
)
_RUNNABLE = _NEVER_GROW | _PRODUCTS | _RUN_BY_PYTHON_LOOPS | _OTHERS
# The evaluator lacks older versions of these. This version computes the same from their inputs.
_OLDEST_VERSION = {"DequantizeLinear": 21, "QuantizeLinear": 21}


class UnknownError(Exception):
    """The contents of a value cannot be found. The text completes "since"."""


class Evaluator:
    """It counts its work, so each question about a model gets a new one."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._weights = self._work = 0

    def read(self, value: Value) -> np.ndarray:
        """The contents of a stored value."""
        tensor = value.scope.stored[value.name]
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(
                f"`model` was loaded without its external data, which holds {value.name!r}. Pass "
                "the model's path instead."
            )
        try:
            array = numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"`model` is not valid: {value.name!r} is damaged ({error})."
            ) from None
        self._weights += array.size
        return array

    def reserve(self, value: Value, shape: Sequence[int], work: int = 0) -> None:
        """Raises unless the limits allow a new array of this shape, and `work` besides."""
        size, most = math.prod(shape), _MOST_ELEMENTS + self._weights
        if size > most:
            raise ValueError(
                f"`model` has a value of shape {tuple(shape)}, {value.name!r}, and we evaluate at "
                f"most {most:,} elements. Export it with a smaller batch, or with dynamic axes."
            )
        self._work += size + work
        if self._work > (most := _MOST_WORK + _WORK_FOR_EACH_WEIGHT * self._weights):
            raise ValueError(
                f"`model` takes too much work to reach {value.name!r}: we evaluate at most "
                f"{most:,} elements in all. Export it with a smaller batch, or with dynamic axes."
            )

    def infer(
        self,
        node: Node,
        types: Mapping[str, onnx.TypeProto],
        contents: Mapping[str, np.ndarray],
    ) -> dict[str, onnx.TypeProto]:
        """The types of those outputs that follow from the inputs' types and known `contents`."""
        version = self._version(node)
        try:
            return onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.operator, version),
                _in_the_default_domain(node),
                dict(types),
                {name: numpy_helper.from_array(a) for name, a in contents.items() if _is_few(a)},
                opset_imports=[helper.make_opsetid("", version)],
            )
        except Exception:  # the operator is not ONNX's, or does not take such inputs
            return {}

    def run(self, node: Node, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Its outputs. An input whose contents it ignores may be a broadcast scalar."""
        operator = node.operator
        is_training = operator == "Dropout" and any(
            inputs[v.name] for v in node.inputs(slice(2, 3))
        )
        if is_training or operator.startswith("Random"):
            raise UnknownError(f"its {operator} draws random numbers")
        if operator not in _RUNNABLE:
            raise UnknownError(f"its {operator} cannot be evaluated")
        self._reserve_outputs(node, inputs)
        names = inputs, [value.name for value in node.outputs()]
        taken, given = ([*map(helper.make_empty_tensor_value_info, side)] for side in names)
        graph = helper.make_graph([_in_the_default_domain(node)], "one node", taken, given)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                runner = onnx.reference.ReferenceEvaluator(graph, opsets={"": self._version(node)})
                return typing.cast(list[np.ndarray], runner.run(None, dict(inputs)))
        except Exception as error:  # each of the evaluator's operators raises what it likes
            reason = str(error).partition("\n")[0][:120]
            raise UnknownError(f"its {operator} cannot be evaluated ({reason})") from error

    def _version(self, node: Node) -> int:
        return max(self._opset, _OLDEST_VERSION.get(node.operator, 1))

    def _reserve_outputs(self, node: Node, inputs: Mapping[str, np.ndarray]) -> None:
        read = {value.name: inputs[value.name] for value in node.reads(contents_only=True)}
        sizes = [_size(read[value.name]) for value in node.reads(contents_only=True)]
        types = self.infer(node, {name: type_of(array) for name, array in inputs.items()}, read)
        for value in node.outputs():
            kind = types.get(value.name, onnx.TypeProto())
            shape = known_shape(kind)
            if shape is None and node.operator in _NEVER_GROW:
                shape = (sum(sizes) // len(node.outputs()),)
            if shape is None or kind.tensor_type.elem_type == onnx.TensorProto.STRING:
                raise UnknownError(f"its {node.operator} cannot be evaluated on such inputs")
            self.reserve(value, shape, _work(node.operator, sizes, math.prod(shape)))
            sizes = []  # the inputs are read once for all the outputs


def type_of(array: np.ndarray) -> onnx.TypeProto:
    if isinstance(array, list):  # one of ONNX's sequences
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def known_shape(kind: onnx.TypeProto) -> tuple[int, ...] | None:
    axes = kind.tensor_type.shape.dim
    is_known = all(axis.HasField("dim_value") and axis.dim_value >= 0 for axis in axes)
    has_shape = kind.tensor_type.HasField("shape")
    return tuple(axis.dim_value for axis in axes) if has_shape and is_known else None


def _size(array: np.ndarray) -> int:
    # Each member of a sequence costs a Python object, however small it is.
    return sum(1024 + member.size for member in array) if isinstance(array, list) else array.size


def _is_few(array: np.ndarray) -> bool:
    return not isinstance(array, list) and array.size <= FEW_ELEMENTS


def _work(operator: str, inputs: Sequence[int], output: int) -> int:
    """Roughly the time that an operator takes, in elements that could be copied meanwhile."""
    if operator in _RUN_BY_PYTHON_LOOPS or operator == "SplitToSequence":
        return 64 * (sum(inputs) + output)
    if operator == "Einsum":
        return sum(inputs) + math.prod(inputs)
    if operator in _PRODUCTS:  # of [m, k] and [k, n], for which this root is m * k * n
        return sum(inputs) + math.isqrt(math.prod(inputs[:2]) * output) // 8
    return sum(inputs)


def _in_the_default_domain(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    return proto
