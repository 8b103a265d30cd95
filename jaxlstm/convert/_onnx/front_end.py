"""Establishes how the first node gets its input.

What a model computes before that node, such as an embedding or a convolution, is its *front end*,
and is the caller's to port. But exporters also add operators of their own after it: a transpose
for a batch-major layer, or a flip for one that runs backwards. Those belong to the source's
recurrent layer, and a caller who never saw them would get other results without them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxlstm.convert._onnx import graph, tracing
from jaxlstm.convert._onnx.evaluator import UnknownError
from jaxlstm.convert._onnx.graph import Node, Recurrent, Value
from jaxlstm.convert._onnx.probe import SHORT, Probe

_MOST_AXES = 5  # of a value whose every order of axes is tried
_LONGER_SIZES = 32, 128, 512, 2048  # of probes, for a front end whose strides shorten its input
_REORDERS = ("ReverseSequence", "Gather", "GatherElements", "GatherND")
# These keep each element in its place, so they must not hide a flip before them. Tools that
# quantise a model put some of them everywhere.
_ELEMENTWISE = frozenset(
    """Cast CastLike QuantizeLinear DequantizeLinear Dropout Identity Add Sub Mul Div Neg Clip Relu
    Sigmoid Tanh""".split()  # noqa: SIM905
)


def is_layout_recorded(probes: Sequence[Probe], first: Recurrent, input_name: str | None) -> bool:
    """Whether the caller's x has the node's own layout. Raises if x is reordered in other ways."""
    x = first.inputs["X"]
    if input_name == x.name:
        return True
    if input_name is not None:
        raise ValueError(
            f"`input_name` must be {x.name!r}, the input of {first.label}, but is {input_name!r}."
        )
    probes = _with_enough_steps(probes, first)
    probe = probes[-1]
    path = _path(probe, x)
    if (maker := path[0].maker) and _reorders_by_contents(probes, maker):
        raise _refusal(first, f"a {maker.operator} reorders it")
    start = _start(probes, path)
    nodes = [value.maker for value in path[path.index(start) + 1 :] if value.maker]
    moves = [node.operator for node in nodes if node.operator not in _ELEMENTWISE]
    picks, could_be_x = _picks(probe, nodes), _could_be(probes, start, x)
    if moves in ([], ["Transpose"]) or not (picks or could_be_x):
        return not _is_transposed(probe, x)
    try:
        pairs = [_run(each, start, x) for each in probes]
    except UnknownError as error:
        if picks:
            raise _refusal(first, f"we cannot follow it, since {error}") from None
        return not _is_transposed(probe, x)
    if not all(_has_the_same_axes(*pair, may_join=not could_be_x) for pair in pairs):
        raise _refusal(first, f"{picks or ['Reshape']} reorder it, or drop a part of it")
    # Two transposes may undo each other. With one step of one row, a single one would seem to.
    is_unchanged = all(np.array_equal(*pair) and pair[0].shape[:2] != (1, 1) for pair in pairs)
    return not _is_transposed(probe, start if is_unchanged else x)


def _with_enough_steps(probes: Sequence[Probe], first: Recurrent) -> Sequence[Probe]:
    """Probes in which the node gets enough steps to show a flip, unless the model fixes fewer."""

    def steps(probe: Probe) -> tuple[int, ...]:
        return first.steps(probe[first.inputs["X"]].shape)

    if steps(probes[-1]) >= (SHORT,) or not probes[-1].has_dynamic_axes:
        return probes
    longer = map(probes[-1].resized, _LONGER_SIZES)
    return next(([probe] for probe in longer if steps(probe) >= (SHORT,)), probes)


def _follower(probe: Probe, x: Value) -> tracing.Follow:
    moved = tracing.follower(probe, x, arithmetic=False)

    def follow(value: Value) -> list[Value]:
        if not probe[value].varies:
            return []
        if value.maker is None or value.maker.operator not in _ELEMENTWISE:
            return moved(value)
        data = [operand for operand in {*graph.contents_read(value)} if probe[operand].varies]
        return data if [probe[operand].shape for operand in data] == [probe[value].shape] else []

    return follow


def _path(probe: Probe, x: Value) -> list[Value]:
    """The front end's result, and then the values that are only moved from it, up to `x`."""
    follow = _follower(probe, x)
    roots: dict[Value, Value] = {}
    for value in graph.upstream(x, follow):
        # To join several values is the front end's work. To join parts of one is to reorder it.
        found = {roots[operand] for operand in follow(value)}
        roots[value] = found.pop() if len(found) == 1 else value
    return graph.upstream(x, lambda value: [] if value == roots[x] else follow(value))


def _start(probes: Sequence[Probe], path: Sequence[Value]) -> Value:
    """The value that a caller would give the layer, at most transposed or reshaped.

    That is the front end's result, unless the path makes something of it that nobody would take
    for it: some of its features, its last step, or many copies of it.
    """
    x, probe = path[-1], probes[-1]

    def size(value: Value) -> int:
        return math.prod(probe[value].shape)

    def changes_meaning(new: Value, old: Value) -> bool:
        before, after = (sum(n > 1 for n in probe[value].shape) for value in (old, new))
        is_pick = new.maker is not None and new.maker.operator in tracing.PICKS
        is_much_the_same = before == after and (size(old) == size(x) or _could_be(probes, old, x))
        return is_pick and size(new) != size(old) and not is_much_the_same

    steps_back = itertools.pairwise(_bottlenecks(path, _follower(probe, x)))
    return next((new for new, old in steps_back if changes_meaning(new, old)), path[0])


def _bottlenecks(path: Sequence[Value], follow: tracing.Follow) -> Iterator[Value]:
    """The values that all the data passes through, last first. The parts of a roll are none."""
    awaited = {path[-1]}
    for value in reversed(path):
        if awaited == {value}:
            yield value
        awaited = awaited - {value} | {*follow(value)}


def _picks(probe: Probe, nodes: Sequence[Node]) -> list[str]:
    """Those of their operators that can reorder data along an axis, in either branch of an `If`."""
    inner = [each for node in nodes for body in node.bodies.values() for each in body.walk()]
    on_data = (node for node in [*nodes, *inner] if any(probe[v].varies for v in node.outputs()))
    return sorted({node.operator for node in on_data} & tracing.PICKS.keys())


def _could_be(probes: Sequence[Probe], value: Value, x: Value) -> bool:
    """Whether the layer would take `value` in place of `x`, without an error."""
    shapes = [(probe[value].shape, probe[x].shape) for probe in probes]
    return all(len(given) == 3 and given[2:] == taken[2:] for given, taken in shapes)


def _run(probe: Probe, start: Value, x: Value) -> tuple[np.ndarray, np.ndarray]:
    follow = _follower(probe, x)
    trace = tracing.trace(
        probe, x, lambda value: [] if value == start else follow(value), copies=_ELEMENTWISE
    )
    if start not in trace.sources:
        raise UnknownError("it takes another way at other sizes")
    return trace.sources[start], trace.result


def _has_the_same_axes(before: np.ndarray, after: np.ndarray, may_join: bool) -> bool:
    """Whether a transpose makes one of the other, perhaps with axes joined or split after it."""
    before, after = before.squeeze(), after.squeeze()
    if before.size != after.size or before.ndim > _MOST_AXES:
        return False
    return any(
        np.array_equal(turned.reshape(after.shape) if may_join else turned, after)
        for turned in map(before.transpose, itertools.permutations(range(before.ndim)))
    )


def _reorders_by_contents(probes: Sequence[Probe], node: Node) -> bool:
    """Such as a flip of each row within its length, whose order a trace cannot follow."""
    if node.operator not in _REORDERS or len(node.inputs()) < 2:
        return False
    probe, (data, order) = probes[-1], node.inputs()[:2]
    # PyTorch sorts the rows of a packed batch by length, and restores their order afterwards.
    makers = {value.maker.operator for value in _path(probe, order)[:1] if value.maker}
    sorts_rows = node.operator == "Gather" and makers == {"TopK"}
    return probe[data].varies and _could_be(probes, data, node.outputs()[0]) and not sorts_rows


def _is_transposed(probe: Probe, last: Value) -> bool:
    """Whether the data's first axis is moved anywhere on its way from the model's inputs.

    The search goes through the front end and through other recurrent nodes, since exporters drop
    the transposes between two batch-major layers, and optimisers move them past other operators.
    """

    def data(value: Value) -> list[Value]:
        node = value.maker
        read = node.inputs(slice(1)) if node and node.cell else graph.contents_read(value)
        return [operand for operand in read if probe[operand].varies]

    values, outer = graph.upstream(last, data), probe[last].shape[:2]
    # An `Einsum` transposes too, and so does a `Reshape` where an axis has the size 1.
    if len({*outer}) == 2 and any(probe[value].shape[:2] == outer[::-1] for value in values):
        return True
    nodes = filter(None, (value.maker for value in values))
    transposes = (node for node in nodes if node.operator == "Transpose")
    return any([*np.ravel(node.attributes.get("perm", []))][:1] != [0] for node in transposes)


def _refusal(first: Recurrent, why: str) -> ValueError:
    return ValueError(
        f"The model changes the order of its data just before {first.label}: {why}. The layer "
        f"would not. If you compute the node's input yourself, say so by passing "
        f"`input_name={first.inputs['X'].name!r}`."
    )
