"""The attributes of ONNX's LSTM and GRU operators, to and from our settings."""

import math
from collections.abc import Sequence
from typing import Any

from jaxlstm._cells import gru, lstm
from jaxlstm._layers import structure
from jaxlstm._recurrence import activations as activation_functions

GATES = {"lstm": "iofg", "gru": "zrn"}  # in ONNX's order
INPUTS = (
    *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
    *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),  # of the quantised LSTM
)

_STANDARD = {"lstm": lstm.STANDARD, "gru": gru.STANDARD}
# Our names, which are ONNX's but for case and underscores, and the parameters that each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["sigmoid", "tanh", "relu", "softsign", "softplus"], ()),
    **dict.fromkeys(["leaky_relu", "thresholded_relu", "elu"], ("alpha",)),
    **dict.fromkeys(["affine", "scaled_tanh", "hard_sigmoid"], ("alpha", "beta")),
}
_HARD_SIGMOID_ALPHA = 0.2
_SHARED_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size"),
    *("layout", "output_sequence"),
}
_OWN_ATTRIBUTE = {"lstm": "input_forget", "gru": "linear_before_reset"}
_REVERSES = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def read(label: str, cell: str, attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """For each of a node's directions, the fields of a `Direction` that its attributes give."""
    for name in attributes.keys() - _SHARED_ATTRIBUTES - {_OWN_ATTRIBUTE[cell]}:
        raise _refusal(label, attributes, name, "it is no attribute that we know")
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
    each = len(_STANDARD[cell])
    both = _read_activations(label, attributes, each * len(reverses)) or _STANDARD[cell] * 2
    return [
        shared | {"reverse": reverse, "activations": both[i * each : (i + 1) * each]}
        for i, reverse in enumerate(reverses)
    ]


def _refusal(label: str, attributes: dict[str, Any], name: str, why: str) -> ValueError:
    return ValueError(f"Cannot honour `{name}={attributes[name]!r}` of {label}: {why}.")


def _read_activations(label: str, attributes: dict[str, Any], count: int) -> tuple[Any, ...]:
    ours = {name.replace("_", ""): name for name in _ACTIVATIONS}
    names = [ours.get(name.lower()) for name in attributes.get("activations", [])]
    if None in names or len(names) not in (0, count):
        why = f"it must hold {count} of ONNX's activations"
        raise _refusal(label, attributes, "activations", why)
    # Each activation takes the next value of each list that it uses.
    values = {name: list(attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    activations = []
    for name in filter(None, names):
        taken = {key: values[key].pop(0) for key in _ACTIVATIONS[name] if values[key]}
        if name in ("affine", "scaled_tanh") and len(taken) < 2:
            why = f"{name} needs `activation_alpha` and `activation_beta`"
            raise _refusal(label, attributes, "activations", why)
        if "beta" in taken:
            taken = {"alpha": _HARD_SIGMOID_ALPHA} | taken
        activations.append((name, *taken.values()) if taken else name)
    for name, left in values.items():
        if left:
            why = "it has more values than the activations take"
            raise _refusal(label, attributes, f"activation_{name}", why)
    return tuple(activations)


def write(cell: str, directions: Sequence[structure.Direction]) -> dict[str, Any]:
    """The attributes of a node for one direction, or for a forward and a backward one."""
    first, reverses = directions[0], tuple(own.reverse for own in directions)
    attributes: dict[str, Any] = {
        "hidden_size": first.hidden_features,
        "direction": next(name for name, own in _REVERSES.items() if own == reverses),
        "clip": first.clip,
        _OWN_ATTRIBUTE[cell]: int(first.input_forget if cell == "lstm" else first.reset_after),
    }
    if any(own.activations != _STANDARD[cell] for own in directions):
        activations = [
            activation
            for own in directions
            for activation in activation_functions.check(own.activations, _STANDARD[cell])
        ]
        attributes["activations"] = [own.name.title().replace("_", "") for own in activations]
        for i, name in enumerate(("activation_alpha", "activation_beta")):
            values = [own.parameters[i] for own in activations if own.parameters[i:]]
            attributes[name] = values or None
    return {name: value for name, value in attributes.items() if value is not None}
