"""Reads PyTorch's modules and state dictionaries, and writes the latter."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlstm._cells import gru, lstm
from jaxlstm.convert import _converted, _named
from jaxlstm.convert._assemble import tensor
from jaxlstm.convert._converted import Converted

NAMING = _named.Naming(
    kernel="weight_ih",
    recurrent_kernel="weight_hh",
    biases=("bias_ih", "bias_hh"),
    projection="weight_hr",
    templates=("{field}_l{layer}", "{field}_l{layer}_reverse"),
    layout=(
        "It is `time_major=True` for PyTorch's default layout, [T, B, D], and `time_major=False` "
        "for a module with `batch_first=True`."
    ),
)
QUANTISED = (
    "PyTorch's quantised modules pack their weights and round their inputs in a way of their own. "
    "Convert the float model that it was made from, and then use `jaxlstm.nnx.quantize` or "
    "`jaxlstm.linen.quantize`."
)
# The keys in which PyTorch's quantised recurrent modules keep their packed weights.
_PACKED = re.compile(r"(^|\.)(_all_weight_values\.|_packed_weight_|[ih]gates\.)")
# The values that `torch.nn.LSTM` and `GRU` can express, with the layers' default first.
_EXPRESSIBLE: dict[str, tuple[object, ...]] = {
    "use_peepholes": (False,),
    "activations": (lstm.STANDARD, gru.STANDARD),
    "reset_after": (True,),
    "cell_clip": (None,),
    "reverse": (False,),
    "bidirectional": (False, True),
    "learn_initial_state": (False,),
    "merge": ("concat", "separate"),
}


def from_torch(state_dict: Any, prefix: str = "") -> Converted:
    """Reads a `torch.nn.LSTM`, `GRU`, `LSTMCell` or `GRUCell`.

    A module is run, with its hooks, and refused unless it computes what the converted layer does.
    A state dictionary does not record `batch_first`, so `from_converted` then needs `time_major`.

    Args:
        state_dict: The module, a model that holds it, a state dictionary of either, or a checkpoint
            that holds one. Only a module records `batch_first` and dropout.
        prefix: Where the layer is, as its keys begin, such as "encoder.rnn.". The rest is ignored.
            A module with one recurrent layer needs none.

    Examples:
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_torch(torch.nn.LSTM(8, 32)))
    """
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string, but is {prefix!r}.")
    if hasattr(state_dict, "named_modules"):
        from jaxlstm.convert import _torch_module  # only now, since it imports PyTorch

        return _torch_module.read(state_dict, prefix)
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            "`state_dict` must be a module or map names to arrays, but is a "
            f"{type(state_dict).__name__}. Read a file with `torch.load` first."
        )
    state_dict = _within_checkpoint(state_dict)
    _check_floats(state_dict, prefix)
    return _named.read(NAMING, "state_dict", _effective_weights(state_dict, prefix), prefix)


def _within_checkpoint(checkpoint: Mapping[str, object]) -> Mapping[str, object]:
    """A checkpoint holds the state dictionary beside the epoch, the optimiser's state and so on."""

    def has_layer(arrays: Mapping[str, object]) -> bool:
        return any(NAMING.kernel in key or _PACKED.search(key) for key in map(str, arrays))

    if has_layer(checkpoint):
        return checkpoint
    models = {k: v for k, v in checkpoint.items() if isinstance(v, Mapping) and has_layer(v)}
    if len(keys := list(models)) > 1:
        raise ValueError(
            f"`state_dict` is a checkpoint with several models: {keys}. Pass one, such as "
            f"checkpoint[{keys[0]!r}]."
        )
    return models[keys[0]] if keys else checkpoint


def _check_floats(state_dict: Mapping[str, object], prefix: str) -> None:
    for key, value in state_dict.items():
        is_packed = _PACKED.search(str(key)) or (
            NAMING.kernel in str(key) and getattr(value, "is_quantized", False)
        )
        if is_packed and str(key).startswith(prefix):
            raise ValueError(f"`{key}` belongs to a quantised layer. {QUANTISED}")


def _effective_weights(state_dict: Mapping[str, object], prefix: str) -> dict[str, object]:
    """Computes the weights that pruning and `weight_norm` each store as two arrays."""
    arrays = dict(state_dict)

    def take(key: str) -> np.ndarray:
        return tensor(key, arrays.pop(key)).value

    for key in state_dict:
        if not isinstance(key, str) or not key.startswith(prefix):
            continue
        name, _, suffix = key.rpartition("_")
        is_weight = NAMING.parse(name.removeprefix(prefix)) is not None
        if is_weight and suffix == "orig" and f"{name}_mask" in arrays:
            arrays[name] = take(key) * take(f"{name}_mask")
        elif is_weight and suffix == "g" and f"{name}_v" in arrays:
            size, direction = take(key), take(f"{name}_v")
            wide = direction.astype(np.float64)
            axes = tuple(i for i in range(wide.ndim) if not size.ndim or size.shape[i] == 1)
            norm = np.sqrt(np.square(wide).sum(axes, keepdims=True))
            arrays[name] = (wide * size.astype(np.float64) / norm).astype(direction.dtype)
        elif (is_weight and suffix == "orig") or key.startswith(f"{prefix}parametrizations."):
            raise ValueError(
                f"`{key}` belongs to a parametrised weight, and a state dictionary does not record "
                "how to compute it. Load it into its module, and pass the module."
            )
    return arrays


def to_torch(layer: object, prefix: str = "") -> dict[str, np.ndarray]:
    """The state dictionary of an equal `torch.nn.LSTM` or `GRU`, as arrays for `torch.from_numpy`.

    An LSTM's bias goes to `bias_ih`. bfloat16 becomes float32, since `from_numpy` refuses it.

    Args:
        layer: An `LSTM` or `GRU` of `jaxlstm.nnx`, one of `jaxlstm.linen` after `bind`, or a
            `Converted`.
        prefix: What to put before each name.

    Examples:
        >>> arrays = convert.to_torch(jaxlstm.nnx.LSTM(3, 8, rngs=nnx.Rngs(0)))
        >>> module = torch.nn.LSTM(3, 8, batch_first=True)
        >>> module.load_state_dict({key: torch.from_numpy(a) for key, a in arrays.items()})
        <All keys matched successfully>
    """
    converted = _converted.of_any(layer, unused=["time_major", "requires"])
    settings = converted.settings
    if "_structure" in settings or isinstance(converted.hidden_features, tuple):
        raise ValueError(
            "PyTorch cannot express this model, whose layers have widths or settings of their own."
        )
    for name, allowed in _EXPRESSIBLE.items():
        if settings.get(name, allowed[0]) not in allowed:
            cell = converted.cell.upper()
            raise ValueError(f"PyTorch's {cell} has nothing like `{name}={settings[name]!r}`.")
    state_dict = {}
    for name, weights in converted.params.items():
        fields = {
            NAMING.kernel: weights["kernel"],
            NAMING.recurrent_kernel: weights["recurrent_kernel"],
        }
        if "bias" in weights:
            biases = weights["bias"], weights.get("recurrent_bias", np.zeros_like(weights["bias"]))
            fields.update(zip(NAMING.biases, biases, strict=True))
        if "projection" in weights:
            fields[NAMING.projection] = weights["projection"]
        _, number, *backward = name.split("_")
        for field, array in fields.items():
            dtype = np.float32 if array.dtype == jnp.bfloat16 else array.dtype
            key = prefix + NAMING.key(field, int(number), bool(backward))
            state_dict[key] = np.array(array.T, dtype, order="C")
    return state_dict
