"""Establishes what feeds a recurrent node: its state, its lengths, and the node before it."""

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlstm.convert._onnx import operators
from jaxlstm.convert._onnx.graph import Node, Value, variables
from jaxlstm.convert._onnx.probe import Probe


class Recurrent(NamedTuple):
    label: str  # for errors
    node: Node

    @property
    def inputs(self) -> dict[str, Value]:
        pairs = zip(operators.INPUTS, self.node.proto.input, strict=False)
        return {role: self.node.scope.find(name) for role, name in pairs if name}

    @property
    def is_batch_major(self) -> bool:
        return bool(self.node.attributes.get("layout"))


def initial_state(
    probes: Sequence[Probe], own: Recurrent, role: str, shape: tuple[int, int]
) -> np.ndarray | None:
    """A learned state of `shape`, [directions, H]. None if it is zero, or the caller's to give."""
    if (value := own.inputs.get(role)) is None:
        return None
    arrays = [probe[value] for probe in probes]
    failure = next(filter(None, (probe.failure(value) for probe in probes)), None)
    if not failure and all(a.ndim == 3 and a.size for a in arrays):
        batches = [a if own.is_batch_major else a.swapaxes(0, 1) for a in arrays]
        row = batches[0][0]
        if all(a.shape[1:] == shape and (a == row).all() for a in batches):
            return row.copy() if row.any() else None
    if not variables(value):
        raise ValueError(
            f"`{role}` of {own.label} is a constant, {value.name!r}, which a layer cannot keep: "
            f"{failure or f'it is not one {shape} array for every row of the batch'}. Clear that "
            "input of the node, and pass the value as `initial_carry` in each call."
        )
    _warn_if_computed(probes, own, role, "initial_carry")
    return None


def lengths(probes: Sequence[Probe], own: Recurrent) -> Value | None:
    """The node's `sequence_lens`, or None if it runs every row to the end."""
    if (value := own.inputs.get("sequence_lens")) is None:
        return None
    if variables(value):
        _warn_if_computed(probes, own, "sequence_lens", "seq_lengths")
        return value
    for probe in probes:
        steps = probe[own.inputs["X"]].shape[own.is_batch_major :][:1]
        if probe.failure(value) or (probe[value] != steps).any():
            raise ValueError(
                f"`sequence_lens` of {own.label} is a constant, {value.name!r}, and a layer stores "
                "none. Clear that input of the node, and pass the value as `seq_lengths` in each "
                "call."
            )
    return None


def _warn_if_computed(probes: Sequence[Probe], own: Recurrent, role: str, argument: str) -> None:
    """A caller expects to pass what is an input of the model, and may not know of anything else."""
    value, sources = own.inputs[role], variables(own.inputs[role])

    def is_passed_on(probe: Probe) -> bool:
        given = np.concatenate([np.ravel(probe[source]).astype(float) for source in sources])
        return not probe.failure(value) and bool(np.isin(probe[value], given).all())

    if not (all(source.is_input for source in sources) and all(map(is_passed_on, probes))):
        warnings.warn(
            f"The model computes `{role}` of {own.label} from {[s.name for s in sources]}, and "
            f"the layer does not. Compute it yourself, and pass it as `{argument}` in each call.",
            stacklevel=5,
        )


def check_states(stack: Sequence[Recurrent]) -> None:
    """No layer of a stack starts from what another has made, as a decoder does."""
    nodes = {own.node for own in stack}
    for own in stack:
        for role in own.inputs.keys() & {"initial_h", "initial_c"}:
            if any(source.maker in nodes for source in variables(own.inputs[role])):
                raise _no_stack(f"`{role}` of {own.label} comes from another of them")


def merges(probes: Sequence[Probe], stack: Sequence[Recurrent]) -> list[str]:
    """How each node's directions are joined for the next. Raises unless each reads the last."""
    return [_merge(probes, *pair) for pair in itertools.pairwise(stack)] + ["concat"]


def check_lengths(
    probes: Sequence[Probe], stack: Sequence[Recurrent], given: Sequence[Value | None]
) -> None:
    """One `seq_lengths` has to serve all the nodes. `given` has what `lengths` found for each."""
    seen = [value and ({*variables(value)}, [p[value].tolist() for p in probes]) for value in given]
    for own, other in zip(stack, seen, strict=True):
        if other != seen[0]:
            raise _no_stack(f"{stack[0].label} and {own.label} differ in `sequence_lens`")


def _merge(probes: Sequence[Probe], first: Recurrent, second: Recurrent) -> str:
    x, y = second.inputs["X"], Value(first.node.scope, [*first.node.proto.output, ""][0])
    fault = f"{second.label} does not read the Y of {first.label}"
    if y not in (sources := variables(x)):
        raise _no_stack(fault)
    if others := [source.name for source in sources if source != y]:
        raise _no_stack(f"{fault} alone, but also {others}")
    time_axis, next_time_axis = int(first.is_batch_major), int(second.is_batch_major)
    if all(probe[y].shape[time_axis] == 1 for probe in probes):
        # One step would hide a flip. Either strides have shrunk our short input to that, or the
        # model is made for a single step, and then it cannot pass more on.
        longer = probes[-1].stretched()
        if not longer.failure(x) and longer[x].shape[next_time_axis:][:1] != (1,):
            probes = [*probes, longer]
    fitting = {"concat", "sum"}
    for probe in probes:
        if failure := probe.failure(x):
            raise _no_stack(f"{fault} in a way that we can follow, since {failure}")
        # As [directions, T, B, H].
        directions = probe[y].transpose((2, 1, 0, 3) if first.is_batch_major else (1, 0, 2, 3))
        joined = {"concat": np.concatenate(directions, -1), "sum": directions.sum(0)}
        for merge, expected in joined.items():
            if not np.array_equal(probe[x], expected.swapaxes(0, next_time_axis)):
                fitting.discard(merge)
    if not fitting:
        raise _no_stack(f"{fault} as it is: the operators between them change or reorder it")
    return "concat" if "concat" in fitting else "sum"


def _no_stack(why: str) -> ValueError:
    return ValueError(f"The nodes are no stack: {why}. Convert each by itself.")
