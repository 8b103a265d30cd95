"""Follows values through the operators between them, by running those on random labels.

Exporters put any number of operators around a recurrent node. We follow only those for which one
run shows all that they do: those that move elements without looking at them, and plain arithmetic.
The output of any other is a *source*, as the model's inputs are, and gets labels of its own. So a
clamp or a mask can never pass for a copy, however rarely it acts.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlstm.convert._onnx import graph
from jaxlstm.convert._onnx.evaluator import Evaluator, UnknownError
from jaxlstm.convert._onnx.graph import Node, Value
from jaxlstm.convert._onnx.probe import Probe

# For each operator, which of its inputs hold the data. Any others say what to do with it.
_FIRST, _ALL = slice(1), slice(None)
_COPIES = dict.fromkeys(["Identity", "Dropout", "Cast", "CastLike"], _FIRST)
_RESHAPES = dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"], _FIRST)
PICKS = {
    **dict.fromkeys(["Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"], _FIRST),
    **dict.fromkeys(["Expand", "Tile", "ReverseSequence", "SplitToSequence", "SequenceAt"], _FIRST),
    **dict.fromkeys(["Concat", "SequenceConstruct", "ConcatFromSequence"], _ALL),
    **dict.fromkeys(["ScatterND", "ScatterElements"], slice(0, 3, 2)),
    "Where": slice(1, 3),
}
_MOVES = _COPIES | _RESHAPES | PICKS
_ARITHMETIC = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean"], _ALL),
    **dict.fromkeys(["ReduceSum", "ReduceMean"], _FIRST),
}
_COMPARISONS = {"Min", "Max", "Clip", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_NO_BOUND = 10**9  # exporters write at least this for a slice that runs to the end

# Gives the values whose data a varying value is made of, or none if it is a source.
Follow = Callable[[Value], list[Value]]


class Trace(NamedTuple):
    result: np.ndarray
    sources: dict[Value, np.ndarray]  # each with its labels


def follower(probe: Probe, last: Value, *, arithmetic: bool) -> Follow:
    """Follows what moves the data of `last`, and perhaps sums and products of floats too."""
    precision = probe[last].dtype

    def follow(value: Value) -> list[Value]:
        node = value.maker
        if chosen := probe.chosen_by_if(value):
            return [chosen]
        if node is None or "reduction" in node.attributes:
            return []
        is_float = jnp.issubdtype(probe[value].dtype, jnp.floating)
        operators = _MOVES | _ARITHMETIC if arithmetic and is_float else _MOVES
        if node.operator not in operators:
            return []
        data = node.inputs(operators[node.operator])
        controls = [other for other in node.reads(contents_only=True) if other not in data]
        if not data or any(probe[control].varies for control in controls):
            return []
        if node.operator == "Dropout" and any(map(is_true, node.inputs(slice(2, 3)))):
            return []
        is_cast = node.operator in ("Cast", "CastLike")
        return (
            [] if is_cast and _rounds(probe[data[0]].dtype, probe[value].dtype, precision) else data
        )

    def is_true(flag: Value) -> bool:
        return (contents := probe[flag].contents) is None or bool(contents.any())

    return follow


def _rounds(old: np.dtype, new: np.dtype, precision: np.dtype) -> bool:
    """Whether a cast loses something that a value of type `precision` could hold."""
    is_same_kind = jnp.issubdtype(old, jnp.floating) == jnp.issubdtype(new, jnp.floating)
    return not (is_same_kind and (np.can_cast(precision, new) or np.can_cast(old, new)))


def sources(probe: Probe, last: Value, follow: Follow) -> list[Value]:
    values = graph.upstream(last, lambda value: follow(value) if probe[value].varies else [])
    return [value for value in values if probe[value].varies and not follow(value)]


def trace(
    probe: Probe,
    last: Value,
    follow: Follow,
    *,
    blank: Collection[Value] = (),
    copies: Collection[str] = _COPIES,
) -> Trace:
    """Runs all that leads from the sources to `last`.

    The labels of the sources in `blank` are NaN. The operators in `copies` pass labels on as they
    are.

    Raises:
        UnknownError: If an operator cannot be run, or may do something else at other sizes.
    """
    runner = Evaluator(probe.opset)
    arrays: dict[Value, np.ndarray] = {}
    labels: dict[Value, np.ndarray] = {}

    def needs(value: Value) -> list[Value]:
        if chosen := probe.chosen_by_if(value):
            return [*graph.contents_read(value)[:1], chosen]
        if not probe[value].varies:
            return graph.contents_read(value)
        data = follow(value)
        return graph.contents_read(value) if data and not is_copy(value) else data

    def is_copy(value: Value) -> bool:
        return value.maker is None or value.maker.operator in copies

    for value in graph.upstream(last, needs):
        node, sketch = value.maker, probe[value]
        data = follow(value) if sketch.varies else []
        if value in arrays:  # as another output of the same node
            continue
        if value.stored is not None:
            arrays[value] = runner.read(value)
        elif chosen := probe.chosen_by_if(value):
            arrays[value] = arrays[chosen]
        elif sketch.varies and not data:
            runner.reserve(value, sketch.shape)
            label = probe.labels(value)
            arrays[value] = labels[value] = label * np.nan if value in blank else label
        elif node is None or (data and is_copy(value)):
            arrays[value] = arrays[data[0]]
        else:
            inputs = {
                v.name: arrays[v] if v in arrays else probe[v].stand_in() for v in node.inputs()
            }
            _check_other_sizes(probe, node, inputs)
            # Labels are float64, so that no two are equal, and constants have to match them.
            inputs |= {v.name: np.asarray(arrays[v], float) for v in data if not probe[v].varies}
            arrays.update(zip(node.outputs(), runner.run(node, inputs), strict=False))
    return Trace(np.asarray(arrays[last]), labels)


def constant(probe: Probe, value: Value) -> np.ndarray:
    """The contents of a value that does not vary."""
    return trace(probe, value, lambda value: []).result


def _check_other_sizes(probe: Probe, node: Node, inputs: Mapping[str, np.ndarray]) -> None:
    """A slice such as [-100:], or min(T, 100), does nothing to sequences as short as a probe's."""
    if node.operator == "Slice" and any(probe[value].varies for value in node.inputs(_FIRST)):
        data, *more = node.proto.input
        roles = zip(("starts", "ends", "axes"), more, strict=False)
        given = {role: inputs[name] for role, name in roles if name} | node.attributes
        bounds = [np.ravel(given.get(role, [])).tolist() for role in ("starts", "ends")]
        axes = np.ravel(given.get("axes", range(len(bounds[0]))))
        sizes = dict(enumerate(np.shape(inputs[data]) * 2, -np.ndim(inputs[data])))
        for axis, *pair in zip(axes, *bounds, strict=False):
            if any(sizes.get(axis, 0) < abs(bound) < _NO_BOUND for bound in pair):
                raise UnknownError("its Slice would cut a longer input")
    if node.operator in _COMPARISONS and probe.has_dynamic_axes:
        sizes_read = [inputs[v.name] for v in node.inputs() if probe[v].is_from_sizes]
        limits = [inputs[v.name] for v in node.inputs() if not probe[v].is_from_sizes]
        for size in sizes_read:
            least = max(np.min(size, initial=_NO_BOUND), probe.size)
            if any(((least < limit) & (limit < _NO_BOUND)).any() for limit in limits):
                raise UnknownError(
                    f"its {node.operator} may give another result for a longer input"
                )
