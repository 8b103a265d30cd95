"""The attributes of ONNX's LSTM and GRU operators, to and from our settings."""

import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlstm._layers import structure
from jaxlstm._recurrence import activations as activation_functions
from jaxlstm._recurrence.activations import Named
from jaxlstm.convert._converted import STANDARD_ACTIVATIONS

PRODUCER = "jaxlstm"  # in the files that we write
GATES = {"lstm": "iofg", "gru": "zrn"}  # in ONNX's order
INPUTS = (
    *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
    *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),  # of the quantised LSTM
)

# Our names, which are ONNX's but for case and underscores, and the parameters that each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["sigmoid", "tanh", "relu", "softsign", "softplus"], ()),
    **dict.fromkeys(["leaky_relu", "thresholded_relu", "elu"], ("alpha",)),
    **dict.fromkeys(["affine", "scaled_tanh", "hard_sigmoid"], ("alpha", "beta")),
}
_HARD_SIGMOID_ALPHA = 0.2
_SHARED_ATTRIBUTES: dict[str, object] = {
    **dict.fromkeys(["hidden_size", "layout", "output_sequence"], int),
    **dict.fromkeys(["activation_alpha", "activation_beta"], list[float]),
    **{"activations": list[str], "clip": float, "direction": str},
}
_CELL_ATTRIBUTE = {"lstm": "input_forget", "gru": "linear_before_reset"}
_REVERSES = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def read(label: str, cell: str, attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """For each of a node's directions, the keywords of `_join.part` that its attributes give."""
    types = _SHARED_ATTRIBUTES | {_CELL_ATTRIBUTE[cell]: int}
    for name, value in attributes.items():
        if name not in types:
            raise _refusal(label, attributes, name, "it is no attribute that we know")
        if not _is_a(types[name], value):
            raise _refusal(label, attributes, name, "it has the wrong type")
    reverses = _REVERSES.get(attributes.get("direction", "forward"))
    if reverses is None:
        raise _refusal(label, attributes, "direction", f"it must be one of {list(_REVERSES)}")
    if attributes.get("layout", 0) not in (0, 1):
        raise _refusal(label, attributes, "layout", "it must be 0 or 1")
    if not (clip := attributes.get("clip", math.inf)) > 0:
        raise _refusal(label, attributes, "clip", "it must be positive")
    shared = {"clip": clip if clip < 1e38 else None}  # some exporters write the largest float
    if cell == "lstm":
        shared["input_forget"] = attributes.get("input_forget") == 1
    else:
        shared["reset_after"] = bool(attributes.get("linear_before_reset"))
    each = len(STANDARD_ACTIVATIONS[cell])
    both = _read_activations(label, attributes, each * len(reverses))  # empty means the standard
    return [
        shared | {"reverse": reverse, "activations": both[i * each : (i + 1) * each]}
        for i, reverse in enumerate(reverses)
    ]


def _is_a(kind: object, value: object) -> bool:
    """An integer will do for a float."""
    if members := typing.get_args(kind):
        return isinstance(value, list) and all(_is_a(members[0], each) for each in value)
    return type(value) is kind or (kind is float and type(value) is int)


def _refusal(label: str, attributes: Mapping[str, object], name: str, why: str) -> ValueError:
    return ValueError(f"Cannot honour `{name}={attributes[name]!r}` of {label}: {why}.")


def _read_activations(label: str, attributes: dict[str, Any], count: int) -> tuple[Named, ...]:
    ours = {name.replace("_", ""): name for name in _ACTIVATIONS}
    names = [ours.get(name.lower()) for name in attributes.get("activations", [])]
    if None in names or len(names) not in (0, count):
        why = f"it must hold {count} of ONNX's activations"
        raise _refusal(label, attributes, "activations", why)
    # Each activation takes the next value of each list that it uses. Any left over mean nothing.
    values = {name: list(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    activations = []
    for name in filter(None, names):
        taken = {key: values[key].pop(0) for key in _ACTIVATIONS[name] if values[key]}
        if name in ("affine", "scaled_tanh") and len(taken) < 2:
            why = f"{name} needs `activation_alpha` and `activation_beta`"
            raise _refusal(label, attributes, "activations", why)
        if name == "thresholded_relu" and not taken:
            why = f"{name} needs `activation_alpha`: ONNX and its runtime differ on the default"
            raise _refusal(label, attributes, "activations", why)
        if "beta" in taken:
            taken = {"alpha": _HARD_SIGMOID_ALPHA} | taken
        activations.append((name, *taken.values()) if taken else name)
    return tuple(activations)


def write(cell: str, directions: Sequence[structure.Direction]) -> dict[str, object]:
    """The attributes of a node for one direction, or for a forward and a backward one."""
    first, reverses = directions[0], tuple(each.reverse for each in directions)
    attributes: dict[str, object] = {
        "hidden_size": first.hidden_features,
        "direction": next(name for name, flags in _REVERSES.items() if flags == reverses),
        "clip": first.clip,
        _CELL_ATTRIBUTE[cell]: int(first.input_forget if cell == "lstm" else first.reset_after),
    }
    standard = STANDARD_ACTIVATIONS[cell]
    if any(direction.activations != standard for direction in directions):
        activations = [
            activation
            for direction in directions
            for activation in activation_functions.check(direction.activations, standard)
        ]
        attributes["activations"] = [each.name.title().replace("_", "") for each in activations]
        for i, name in enumerate(("activation_alpha", "activation_beta")):
            values = [each.parameters[i] for each in activations if each.parameters[i:]]
            attributes[name] = values or None
    return {name: value for name, value in attributes.items() if value is not None}
