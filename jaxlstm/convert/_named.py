"""Reads a dictionary whose keys spell layer and direction, as those of PyTorch and Gluon do."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from jaxlstm._layers import structure
from jaxlstm.convert import _assemble
from jaxlstm.convert._assemble import SourceWeights, Tensor, describe, tensor
from jaxlstm.convert._converted import Converted


@dataclasses.dataclass(frozen=True)
class Naming:
    """A framework's keys. A lone cell's are the bare fields, and its matrices are transposed."""

    kernel: str
    recurrent_kernel: str
    biases: tuple[str, str]
    projection: str
    templates: tuple[str, str]  # forward and backward, with {field} and {layer}
    layout: str  # says what to pass as `time_major`, which no key records

    def key(self, field: str, layer: int | None, backward: bool = False) -> str:
        return field if layer is None else self.templates[backward].format(field=field, layer=layer)

    def parse(self, name: str) -> tuple[str, int | None, bool] | None:
        """The field, layer and direction, if this is such a key without its prefix."""
        fields = "|".join([self.kernel, self.recurrent_kernel, *self.biases, self.projection])
        for i, template in enumerate([*self.templates, "{field}"]):
            pattern = template.format(field=f"(?P<field>{fields})", layer=r"(?P<layer>\d+)")
            if match := re.fullmatch(pattern, name):
                layer = match.groupdict().get("layer")
                return match["field"], int(layer) if layer else None, i == 1
        return None

    def prefixes(self, arrays: Mapping[str, object]) -> list[str]:
        """The prefixes of the layers in a dictionary.

        Gluon's `decoder0_i2h_weight` could be cut after "decode" or after "decoder0_". So a cut
        within a word comes last.
        """

        def prefix(key: str) -> str | None:
            cuts = [i for i in range(len(key)) if self.parse(key[i:])]
            cuts.sort(key=lambda i: key[:i][-1:].isalnum())
            return key[: cuts[0]] if cuts else None

        keys = [key for key in arrays if isinstance(key, str) and self.kernel in key]
        return sorted({found for key in keys if (found := prefix(key)) is not None})


def read(naming: Naming, argument: str, arrays: object, prefix: str) -> Converted:
    """`argument` is what the caller calls `arrays`."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"`{argument}` must map names to arrays, but is a {type(arrays).__name__}.")
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string, but is {prefix!r}.")
    keys = [key for key in arrays if isinstance(key, str)]
    unread = dict.fromkeys(key for key in keys if key.startswith(prefix))
    parsed = {key: parts for key in unread if (parts := naming.parse(key.removeprefix(prefix)))}
    if not parsed:
        prefixes = naming.prefixes(arrays)
        lines = [f"\n  prefix={p!r}: {_describe(naming, arrays, p)}" for p in prefixes]
        raise ValueError(
            f"`{argument}` has no LSTM or GRU under the prefix {prefix!r}. "
            + (
                f"These prefixes would match: {prefixes}." + "".join(lines)
                if prefixes
                else f"No key ends like {naming.key(naming.kernel, 0)!r}: {_some(keys)}."
            )
        )
    fields, indices, backwards = map(set, zip(*parsed.values(), strict=True))

    def direction(layer: int | None, backward: bool) -> SourceWeights:
        def take(field: str) -> Tensor:
            key = prefix + naming.key(field, layer, backward)
            if key not in unread:
                raise ValueError(f"`{argument}` has no `{key}`.")
            del unread[key]
            return tensor(key, arrays[key])

        kernel, recurrent = take(naming.kernel), take(naming.recurrent_kernel)
        biases = [take(field) for field in naming.biases] if fields & {*naming.biases} else []
        projection = take(naming.projection) if naming.projection in fields else None
        return SourceWeights(kernel, recurrent, biases, projection=projection)

    numbers = range(max(indices - {None}) + 1) if indices != {None} else [None]
    directions = (False, True) if True in backwards else (False,)
    layers = [[direction(layer, backward) for backward in directions] for layer in numbers]
    if unread:  # a layer norm's, for example: without them the results would be wrong
        raise ValueError(
            f"`{argument}` has keys under the prefix {prefix!r} that are no part of an LSTM or "
            f"GRU: {_some(list(unread))}. Remove them if the layer does not use them."
        )
    is_lone_cell = indices == {None}
    return _stack(layers, unset={} if is_lone_cell else {"time_major": naming.layout})


def _stack(layers: Sequence[Sequence[SourceWeights]], unset: Mapping[str, str]) -> Converted:
    """In these frameworks all the layers have the sizes and the directions of the first."""
    first, params = layers[0][0], {}
    cell, in_features, units, outputs = _assemble.sizes(first, transposed=True)
    for index, layer in enumerate(layers):
        inputs = outputs * len(layer) if index else None
        for name, source in zip(structure.names(index), layer, strict=False):
            params[name] = _assemble.in_our_layout(
                source, transposed=True, like=first, inputs=inputs
            )
    settings: dict[str, object] = {
        "num_layers": len(layers),
        "bidirectional": len(layers[0]) == 2,
        "use_bias": bool(first.biases),
        "param_dtype": _assemble.param_dtype(params),
    }
    if cell == "lstm":
        projection_features = outputs if first.projection else None
        settings |= {"use_peepholes": False, "projection_features": projection_features}
    else:
        settings["reset_after"] = True
    return Converted(in_features, units, settings, params, cell, unset)


def _describe(naming: Naming, arrays: Mapping[str, object], prefix: str) -> str:
    try:
        found = read(naming, "arrays", arrays, prefix)
    except (TypeError, ValueError) as error:
        return str(error)
    count, depth = 1 + found.settings["bidirectional"], found.settings["num_layers"]
    return describe(found.cell, found.in_features, found.hidden_features, count, depth)


def _some(keys: list[str], limit: int = 8) -> str:
    return f"{keys[:limit]}" + (f" and {len(keys) - limit} more" if keys[limit:] else "")
