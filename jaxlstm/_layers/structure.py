"""Which layers a model has, and what each of their directions computes.

Everything below a constructor reads only the `Structure`. The public arguments describe the usual
ones. An imported model may have another, such as two directions of different widths, and its
settings then hold the `Structure` itself, as `_structure`. That has to be an argument too, since
Linen rebuilds a module from its arguments in every `apply`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from jaxlstm._recurrence.activations import ActivationLike, with_names
from jaxlstm._runtime import arguments

Setting = TypeVar("Setting")
Merge = Literal["concat", "sum", "separate"]
# The same for all the layers, or those of each.
LayerActivations = Sequence[ActivationLike] | Sequence[Sequence[ActivationLike]]

# The arguments that make a structure, with the defaults that the layers have.
DEFAULTS = {
    "num_layers": 1,
    "bidirectional": False,
    "merge": "concat",
    "reverse": False,
    "reset_after": True,
}
_MERGES = get_args(Merge)  # an imported layer may also have "mul" or "ave"


class Direction(NamedTuple):
    """What one direction of one layer computes. `clip` and `input_forget` are ONNX's."""

    hidden_features: int
    activations: tuple[ActivationLike, ...]
    reverse: bool = False
    reset_after: bool = True
    clip: float | None = None
    input_forget: bool = False


class Layer(NamedTuple):
    directions: tuple[Direction, ...]  # one, or two in the order in which they are merged
    merge: str = "concat"

    @property
    def is_side_by_side(self) -> bool:
        """Otherwise its directions are joined unit by unit."""
        return self.merge in ("concat", "separate")

    def width(self, widths: Sequence[int]) -> int:
        """That of its output, from those of its directions' outputs."""
        return sum(widths) if self.is_side_by_side else widths[0]


class Structure(NamedTuple):
    layers: tuple[Layer, ...]
    flip_output: bool = False  # whether y is reversed in time, as by Keras's `go_backwards`

    def named_layers(self) -> Iterator[tuple[Layer, tuple[str, ...]]]:
        """Each layer, with the name of each of its directions."""
        for index, layer in enumerate(self.layers):
            yield layer, names(index)[: len(layer.directions)]

    def directions(self) -> Iterator[tuple[str, Direction]]:
        for layer, its_names in self.named_layers():
            yield from zip(its_names, layer.directions, strict=True)

    def with_reset_after(self, reset_after: bool) -> "Structure":
        def changed(layer: Layer) -> Layer:
            directions = (each._replace(reset_after=reset_after) for each in layer.directions)
            return layer._replace(directions=tuple(directions))

        return self._replace(layers=tuple(map(changed, self.layers)))


def names(index: int) -> tuple[str, str]:
    """What a layer's two directions are called in the parameter tree. Checkpoints hold these."""
    return f"layer_{index}", f"layer_{index}_reverse"


def frozen(value: Any) -> Any:
    """A setting with tuples in place of its lists, since `jit` hashes the settings."""
    return tuple(map(frozen, value)) if isinstance(value, tuple | list) else value


def of_layers(layers: Sequence[Layer], flip_output: bool = False) -> Structure:
    """A structure in its one form, so that two which compute the same compare equal."""

    def merge(index: int, layer: Layer) -> str:
        is_between_layers = layer.merge == "separate" and index < len(layers) - 1
        return "concat" if is_between_layers or len(layer.directions) == 1 else layer.merge

    merged = (layer._replace(merge=merge(index, layer)) for index, layer in enumerate(layers))
    return Structure(tuple(merged), flip_output)


def from_settings(settings: Mapping[str, Any], width_name: str = "hidden_features") -> Structure:
    """From a layer's arguments, among which the number of units is called `width_name`."""
    if settings.get("_structure") is not None:
        return settings["_structure"]
    settings = {**DEFAULTS, **settings}
    merge = settings["merge"]
    if merge not in _MERGES:
        raise ValueError(f"`merge` must be one of {_MERGES}, but is {merge!r}.")
    layers = []
    for of_layer in _for_each_layer(settings, width_name):
        forward = Direction(
            arguments.count(width_name, of_layer[width_name]),
            of_layer["activations"],
            arguments.flag("reverse", of_layer["reverse"]),
            arguments.flag("reset_after", settings["reset_after"]),
        )
        if not arguments.flag("bidirectional", of_layer["bidirectional"]):
            layers.append(Layer((forward,)))
        elif forward.reverse:
            raise ValueError("`reverse=True` needs `bidirectional=False`.")
        else:
            layers.append(Layer((forward, forward._replace(reverse=True)), merge))
    structure = of_layers(layers)
    if merge != "concat" and all(layer.merge != merge for layer in structure.layers):
        where = " in the last layer" if merge == "separate" else ""
        raise ValueError(f"`merge={merge!r}` needs `bidirectional=True`{where}.")
    return structure


def to_settings(structure: Structure) -> tuple[int | tuple[int, ...], dict[str, object]]:
    """Undoes `from_settings`: the units, and the rest, with `_structure` only if it must."""

    def one_or_each(values: Sequence[Setting]) -> Setting | tuple[Setting, ...]:
        return values[0] if len(set(values)) == 1 else tuple(values)

    layers = structure.layers
    firsts = [layer.directions[0] for layer in layers]
    merges = [layer.merge for layer in layers if layer.merge in ("sum", "separate")]
    reverses = [len(layer.directions) == 1 and layer.directions[0].reverse for layer in layers]
    units = one_or_each([first.hidden_features for first in firsts])
    settings: dict[str, object] = {
        "num_layers": len(layers),
        "bidirectional": one_or_each([len(layer.directions) == 2 for layer in layers]),
        "merge": merges[0] if merges else "concat",
        "reverse": one_or_each(reverses),
        "activations": one_or_each([first.activations for first in firsts]),
        "reset_after": firsts[0].reset_after,
    }
    is_usual = from_settings(settings | {"hidden_features": units}) == structure
    return units, settings if is_usual else {"_structure": structure}


def _for_each_layer(settings: Mapping[str, Any], width_name: str) -> list[dict[str, Any]]:
    """The settings that may differ between layers. Each is one value, or has one for each layer."""
    given = {
        name: frozen(settings[name])
        for name in (width_name, "bidirectional", "reverse", "activations")
    }
    given["activations"] = with_names(given["activations"])
    varying = {name: value for name, value in given.items() if _varies(name, value)}
    depth, source = arguments.count("num_layers", settings["num_layers"]), "num_layers"
    if depth == 1 and varying:  # the default, so the first sequence gives the depth
        source = next(iter(varying))
        depth = len(varying[source])
    if depth == 0:
        raise ValueError(f"`{source}` must have an entry for each layer, but is empty.")
    for name, value in varying.items():
        if len(value) != depth:
            raise ValueError(
                f"`{name}` must have an entry for each of the {depth} layers that `{source}` "
                f"gives, but is {value!r}."
            )
    return [given | {name: value[k] for name, value in varying.items()} for k in range(depth)]


def _varies(name: str, value: object) -> bool:
    if not isinstance(value, tuple):
        return False
    if name != "activations":
        return True
    # An entry is either one activation, such as ("elu", 0.5), or all those of a layer.
    return any(
        isinstance(entry, tuple)
        and any(isinstance(part, str | tuple) or callable(part) for part in entry[1:])
        for entry in value
    )
