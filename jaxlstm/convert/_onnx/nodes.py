"""Makes a model of ours from the chosen nodes."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import onnx

from jaxlstm._runtime import arguments
from jaxlstm.convert import _join
from jaxlstm.convert._assemble import SourceWeights, Tensor, tensor
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._onnx import choice, front_end, graph, operators, tracing, wiring
from jaxlstm.convert._onnx.evaluator import UnknownError
from jaxlstm.convert._onnx.graph import Recurrent
from jaxlstm.convert._onnx.probe import Probe

_PROBE_SIZES = 5, 8  # two, so that nothing passes by depending on a size
_UNSET_LAYOUT = (
    "The model transposes its data on the way to {label}, as exporters do for batch-major layers. "
    "Pass `time_major=False` to call the layer on [batch, time, features], as for PyTorch's "
    "`batch_first=True`, or `time_major=True` for [time, batch, features]."
)


def read(model: onnx.ModelProto, node: object, input_name: str | None) -> Converted:
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    opset = min(max(versions, default=1), onnx.defs.onnx_opset_version())
    main = graph.Scope(model.graph)
    probes = [Probe(main, opset, size) for size in _PROBE_SIZES]
    stack = choice.choose(probes[0], main, node)
    if len({recurrent.node.cell for recurrent in stack}) > 1:
        kinds = {recurrent.label: recurrent.node.operator for recurrent in stack}
        raise ValueError(f"The nodes of a stack must have one kind of cell, but are {kinds}.")
    wiring.check_states(probes, stack)
    parts, states = zip(*(_parts(probes, recurrent) for recurrent in stack), strict=True)
    merges = [wiring.merge(probes, *pair) for pair in itertools.pairwise(stack)]
    # What follows the last node is the model's head, except in a file of ours, which has none.
    is_ours = model.producer_name == operators.PRODUCER
    last_merge, is_flipped = wiring.ending(probes[0], stack[-1]) if is_ours else ("concat", False)
    computed = {
        "initial_carry": wiring.is_carry_computed(states),
        "seq_lengths": wiring.are_lengths_computed(probes, stack),
    }
    settings: dict[str, object] = {}
    unset = {}
    if any(computed.values()):
        settings["requires"] = tuple(name for name in computed if computed[name])
    if front_end.is_layout_recorded(probes, stack[0], input_name):
        settings["time_major"] = not stack[0].is_batch_major
    else:
        unset["time_major"] = _UNSET_LAYOUT.format(label=stack[0].label)
    layers = list(map(_join.Layer, parts, [*merges, last_merge]))
    return dataclasses.replace(_join.join(layers, flip_output=is_flipped, **settings), unset=unset)


def _parts(
    probes: Sequence[Probe], recurrent: Recurrent
) -> tuple[list[_join.Part], dict[str, wiring.State]]:
    """The node's directions, and what it starts from."""
    label, cell, attributes = recurrent.label, str(recurrent.node.cell), recurrent.node.attributes
    if "X" not in recurrent.inputs:
        raise ValueError(f"`model` is not valid: {label} has no input.")
    settings, arrays = operators.read(label, cell, attributes), _weights(probes, recurrent)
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
        arguments.check_shape(f"{role} of {label}", array, (len(settings), *shapes[role]), why)
    roles = "initial_c", "initial_h"
    states = {role: wiring.initial_state(probes, recurrent, role, units) for role in roles}
    learned = {role: state.learned for role, state in states.items() if state.learned is not None}

    def direction(i: int) -> _join.Part:
        named = {role: Tensor(f"{role}[{i}] of {label}", a[i]) for role, a in arrays.items()}
        both = named.get("B")
        biases = [Tensor(both.name, half) for half in np.split(both.value, 2)] if both else []
        return _join.part(
            SourceWeights(named["W"], named["R"], biases, named.get("P")),
            transposed=True,
            orders=operators.GATES,
            learned_state={role: state[i] for role, state in learned.items()},
            **settings[i],
        )

    return [direction(i) for i in range(len(settings))], states


def _weights(probes: Sequence[Probe], recurrent: Recurrent) -> dict[str, np.ndarray]:
    """Those of W, R, B and P that the node has, as floats in the standard operator's layout."""
    roles = ["W", "R", *sorted(recurrent.inputs.keys() & {"B", "P"})]
    arrays = {role: _constant(probes, recurrent, role) for role in roles}
    for role in ("W", "R") if recurrent.node.operator == graph.QUANTISED_LSTM else ():
        # The integers are [directions, inputs, 4H]. Each direction has one scale, or one a column.
        integers = arrays[role].astype(np.float32)
        scale, zero = (
            np.float32(_constant(probes, recurrent, f"{role}_{name}")).reshape(len(integers), 1, -1)
            for name in ("scale", "zero_point")
        )
        arrays[role] = ((integers - zero) * scale).swapaxes(1, 2)
    return {role: tensor(f"{role} of {recurrent.label}", a).value for role, a in arrays.items()}


def _constant(probes: Sequence[Probe], recurrent: Recurrent, role: str) -> np.ndarray:
    def refusal(fault: object) -> ValueError:
        return ValueError(f"`{role}` of {recurrent.label} must be a constant, but {fault}.")

    value = recurrent.inputs.get(role)
    if value is None or value.is_input:
        raise refusal("is not in the model")
    if any(probe[value].varies for probe in probes):
        raise refusal(f"depends on {[variable.name for variable in graph.variables(value)]}")
    try:
        first, *others = (tracing.constant(probe, value) for probe in probes)
    except UnknownError as error:
        raise refusal(error) from None
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise refusal("depends on the size of an input")
    return first
