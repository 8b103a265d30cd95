"""Establishes what feeds a recurrent node: its state, its lengths, and the node before it."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlstm.convert._onnx import graph, tracing
from jaxlstm.convert._onnx.evaluator import UnknownError
from jaxlstm.convert._onnx.graph import Recurrent, Value
from jaxlstm.convert._onnx.probe import SHORT, Probe

# Each takes a node's Y as [directions, T, B, H]. With one direction they all agree.
_MERGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "concat": lambda y: np.concatenate(y, axis=-1),
    "sum": lambda y: y.sum(0),
    "mul": lambda y: y.prod(0),
    "ave": lambda y: y.mean(0),
}


class State(NamedTuple):
    learned: np.ndarray | None = None  # [directions, H], if it is a constant other than zero
    is_computed: bool = False  # whether the model forms it from its inputs, which a layer cannot
    place: tuple[Value, int] | None = None  # the input that it is a part of, and where it starts


def initial_state(probes: Sequence[Probe], recurrent: Recurrent, role: str, units: int) -> State:
    """`role` is "initial_h" or "initial_c". It is learned if all probes agree in every row."""
    if (value := recurrent.inputs.get(role)) is None:
        return State()
    shape, doubt = (recurrent.directions, units), ""
    try:
        traces = [tracing.trace(probe, value, _from_the_start(probe, value)) for probe in probes]
    except UnknownError as error:
        doubt = f", as far as we can tell, since {error}"
    else:
        if all(places := [*map(_place_in_an_input, traces)]):
            return State(place=places[0])
        batches = [trace.result for trace in traces]
        if all(batch.ndim == 3 and batch.size for batch in batches):
            batches = [a if recurrent.is_batch_major else a.swapaxes(0, 1) for a in batches]
            row = batches[0][0]
            if all(batch.shape[1:] == shape and (batch == row).all() for batch in batches):
                return State(row.astype(probes[0][value].dtype) if row.any() else None)
    if any(probe[value].varies for probe in probes):
        return State(is_computed=True)
    raise ValueError(
        f"`{role}` of {recurrent.label} is a constant, {value.name!r}, which a layer cannot keep: "
        f"it is not one {shape} array for every row of the batch{doubt}. Clear that input of the "
        "node, and pass the value as `initial_carry` in each call."
    )


def is_carry_computed(states: Sequence[Mapping[str, State]]) -> bool:
    """From each node's states. To give the nodes the parts of one input out of turn counts too."""
    for role in states[0]:
        places = filter(None, (state[role].place for state in states))
        for (first, start), (second, next_start) in itertools.combinations(places, 2):
            if first == second and start >= next_start:
                return True
    return any(state.is_computed for by_role in states for state in by_role.values())


def _from_the_start(probe: Probe, state: Value) -> tracing.Follow:
    """A loop around a node carries its state, and the layer starts where that loop does."""
    follow = tracing.follower(probe, state, arithmetic=True)
    return lambda value: [outer] if (outer := value.first_iteration) else follow(value)


def _place_in_an_input(trace: tracing.Trace) -> tuple[Value, int] | None:
    """If the result is an input or a slice of one in its order, that input and where it starts."""
    for source, labels in trace.sources.items():
        if source.is_input and (places := _places(trace.result, labels)) is not None:
            # In such a slice, each axis runs forwards along one of the input's, or repeats it.
            strides = {0, *(stride // labels.itemsize for stride in labels.strides)}
            steps = [{*np.unique(np.diff(places, axis=axis))} for axis in range(places.ndim)]
            if all(len(step) <= 1 and step <= strides for step in steps):
                return source, int(places.flat[0])
    return None


def _places(part: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """The flat position of each element of `part` among the labels, if they all have one."""
    flat = labels.ravel()
    if not part.size or part.flat[0] not in flat:
        return None
    order = flat.argsort()
    places = order[flat.searchsorted(part, sorter=order).clip(max=flat.size - 1)]
    return places if (flat[places] == part).all() else None


def are_lengths_computed(probes: Sequence[Probe], stack: Sequence[Recurrent]) -> bool:
    """Whether the model forms the lengths from its inputs. Raises unless one set serves all."""
    first, *others = (_lengths(probes, recurrent) for recurrent in stack)
    for recurrent, other in zip(stack[1:], others, strict=True):
        if other != first and not (first and other and _are_equal(probes, first, other)):
            raise _no_stack(f"{stack[0].label} and {recurrent.label} differ in `sequence_lens`")
    if first is None:
        return False
    try:
        return not all(_place_in_an_input(_trace(probe, first)) for probe in probes)
    except UnknownError:
        return True


def _lengths(probes: Sequence[Probe], recurrent: Recurrent) -> Value | None:
    """The node's `sequence_lens`, or None if it runs every row to the end."""
    value = recurrent.inputs.get("sequence_lens")
    if value is None or any(probe[value].varies for probe in probes):
        return value

    def is_whole(probe: Probe) -> bool:
        steps = recurrent.steps(probe[recurrent.inputs["X"]].shape)
        return bool(steps) and bool((tracing.constant(probe, value) == steps).all())

    with contextlib.suppress(UnknownError):
        if all(map(is_whole, probes)):
            return None
    raise ValueError(
        f"`sequence_lens` of {recurrent.label} is a constant, {value.name!r}, and a layer stores "
        "none. Clear that input of the node, and pass the value as `seq_lengths` in each call."
    )


def _are_equal(probes: Sequence[Probe], first: Value, second: Value) -> bool:
    with contextlib.suppress(UnknownError):
        if all(np.array_equal(_trace(p, first).result, _trace(p, second).result) for p in probes):
            return True
    return graph.are_duplicates(first, second)


def check_states(probes: Sequence[Probe], stack: Sequence[Recurrent]) -> None:
    """No layer of a stack starts from what another has made, as a decoder does."""
    nodes = {recurrent.node for recurrent in stack}

    def is_from_the_stack(value: Value) -> bool:
        return any(variable.maker in nodes for variable in graph.variables(value))

    def reaches(probe: Probe, state: Value) -> bool:
        # A cache that is updated in place holds the final states of the nodes before, beside the
        # part that this node reads. So the test is whether any of their elements arrive.
        follow = tracing.follower(probe, state, arithmetic=True)
        blank = list(filter(is_from_the_stack, tracing.sources(probe, state, follow)))
        return bool(np.isnan(tracing.trace(probe, state, follow, blank=blank).result).any())

    for recurrent, role in itertools.product(stack, ("initial_h", "initial_c")):
        state = recurrent.inputs.get(role)
        if state is None or not is_from_the_stack(state):
            continue
        fault = f"`{role}` of {recurrent.label} comes from another of them"
        try:
            if any(reaches(probe, state) for probe in probes):
                raise _no_stack(fault)
        except UnknownError as error:
            raise _no_stack(f"{fault}, as far as we can tell, since {error}") from None


def merge(probes: Sequence[Probe], first: Recurrent, second: Recurrent) -> str:
    """How the directions of `first` are joined for `second`. Raises unless that reads just them."""
    x, y = second.inputs["X"], first.y
    fault = f"{second.label} does not read the Y of {first.label}"
    if y not in (variables := graph.variables(x)):
        raise _no_stack(fault)
    if others := [variable.name for variable in variables if variable != y]:
        raise _no_stack(f"{fault} alone, but also {others}")
    time_axis = int(second.is_batch_major)
    if all(probe[y].shape[first.is_batch_major] < SHORT for probe in probes):
        # Either strides have shrunk our input to that, or the model is made for so few steps,
        # and then it cannot pass more on.
        longer = probes[-1].resized(probes[-1].size, steps=probes[-1].size)
        with contextlib.suppress(UnknownError):
            if second.steps(_trace(longer, x).result.shape) > second.steps(probes[-1][x].shape):
                probes = [*probes, longer]
    try:
        found = [_merges(_trace(probe, x), first, time_axis) for probe in probes]
    except UnknownError as error:
        raise _no_stack(f"{fault} in a way that we can follow, since {error}") from None
    for name in _MERGES:
        if all(name in names for names in found):
            return name
    raise _no_stack(f"{fault} as it is: the operators between them change or reorder it")


def ending(probe: Probe, last: Recurrent) -> tuple[str, bool]:
    """The last merge of a model that `to_onnx` wrote, and whether its y is flipped in time."""
    outputs = {value.name: value for value in last.node.scope.results()}
    if "y" not in outputs:
        return "concat", False
    try:
        trace = _trace(probe, outputs["y"])
        if "y_reverse" in outputs:
            halves = [trace.result, _trace(probe, outputs["y_reverse"]).result]
            trace = trace._replace(result=np.concatenate(halves, axis=-1))
    except UnknownError:
        return "concat", False
    for time_axis, is_flipped in itertools.product((0, 1), (False, True)):
        y = np.flip(trace.result, time_axis) if is_flipped else trace.result
        for name in _merges(trace._replace(result=y), last, time_axis):
            return "separate" if "y_reverse" in outputs else name, is_flipped
    return "concat", False


def _merges(trace: tracing.Trace, recurrent: Recurrent, time_axis: int) -> list[str]:
    """Those that make the trace's result of the node's Y."""
    if (y := trace.sources.get(recurrent.y)) is None:
        return []
    directions = y.transpose((2, 1, 0, 3) if recurrent.is_batch_major else (1, 0, 2, 3))
    return [
        name
        for name, join in _MERGES.items()
        if np.array_equal(trace.result, join(directions).swapaxes(0, time_axis))
    ]


def _trace(probe: Probe, value: Value) -> tracing.Trace:
    return tracing.trace(probe, value, tracing.follower(probe, value, arithmetic=True))


def _no_stack(why: str) -> ValueError:
    return ValueError(f"The nodes are no stack: {why}. Convert each by itself.")
