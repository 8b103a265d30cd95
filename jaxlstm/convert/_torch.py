"""PyTorch's state dictionaries, in both directions."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlstm._cells import gru, lstm
from jaxlstm.convert import _named
from jaxlstm.convert._converted import Converted

_NAMING = _named.Naming(
    kernel="weight_ih",
    recurrent_kernel="weight_hh",
    biases=("bias_ih", "bias_hh"),
    projection="weight_hr",
    templates=("{field}_l{layer}", "{field}_l{layer}_reverse"),
)
# The values that `torch.nn.LSTM` and `GRU` can express, with the layers' default first.
_EXPRESSIBLE: dict[str, tuple[Any, ...]] = {
    "use_peepholes": (False,),
    "activations": (lstm.STANDARD, gru.STANDARD),
    "reset_after": (True,),
    "cell_clip": (None,),
    "reverse": (False,),
    "merge": ("concat", "separate"),
}


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Converted:
    """Reads a `torch.nn.LSTM`, `GRU`, `LSTMCell` or `GRUCell`, and infers all its settings.

    Args:
        state_dict: Names such as `weight_ih_l0`, with tensors or NumPy arrays.
        prefix: What comes before those names, such as "encoder.rnn.". Keys outside it are ignored.
    """
    return _named.read(_NAMING, "state_dict", state_dict, prefix)


def to_torch(layer: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """The state dictionary of an equal `torch.nn.LSTM` or `GRU`, as arrays for `torch.from_numpy`.

    An LSTM's bias goes to `bias_ih`. bfloat16 becomes float32, since `from_numpy` refuses it.

    Args:
        layer: An `LSTM` or `GRU` of `jaxlstm.nnx`, one of `jaxlstm.linen` after `bind`, or a
            `Converted`.
        prefix: What to put before each name.
    """
    converted = layer._as_converted() if hasattr(layer, "_as_converted") else layer
    if not isinstance(converted, Converted):
        raise TypeError(
            "`layer` must be a jaxlstm.nnx.LSTM or GRU, a bound one of jaxlstm.linen or a "
            f"Converted, but is a {type(layer).__name__}."
        )
    settings = converted.settings
    for name, allowed in _EXPRESSIBLE.items():
        if settings.get(name, allowed[0]) not in allowed:
            cell = converted.cell.upper()
            raise ValueError(f"PyTorch's {cell} has nothing like `{name}={settings[name]!r}`.")
    state_dict = {}
    for name, own in converted.params.items():
        fields = {_NAMING.kernel: own["kernel"], _NAMING.recurrent_kernel: own["recurrent_kernel"]}
        if "bias" in own:
            biases = own["bias"], own.get("recurrent_bias", np.zeros_like(own["bias"]))
            fields.update(zip(_NAMING.biases, biases, strict=True))
        if "projection" in own:
            fields[_NAMING.projection] = own["projection"]
        _, number, *backward = name.split("_")
        for field, array in fields.items():
            dtype = np.float32 if array.dtype == jnp.bfloat16 else array.dtype
            key = prefix + _NAMING.key(field, int(number), bool(backward))
            state_dict[key] = np.array(array.T, dtype, order="C")
    return state_dict
