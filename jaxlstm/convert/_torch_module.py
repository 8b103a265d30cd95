"""Finds the recurrent layer in a PyTorch module, and reads it. Importing this imports PyTorch."""

import dataclasses
import itertools

import torch

from jaxlstm.convert import _named, _torch_run
from jaxlstm.convert._assemble import describe
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._torch import NAMING, QUANTISED
from jaxlstm.convert._torch_run import REMEDY, Layer

_CELLS: dict[type[torch.nn.Module], str] = {
    torch.nn.LSTM: "lstm",
    torch.nn.LSTMCell: "lstm",
    torch.nn.GRU: "gru",
    torch.nn.GRUCell: "gru",
}
# Quantised and scripted modules do not derive from those classes, but they keep their names.
_RECURRENT = {f"{name}{suffix}" for name in ("LSTM", "GRU", "RNN") for suffix in ("", "Cell")}


def read(model: torch.nn.Module, prefix: str) -> Converted:
    layer = _find(model, prefix)
    base = next(kind for kind in _CELLS if isinstance(layer, kind))
    for method in "forward", "__call__":
        if getattr(type(layer), method) is not getattr(base, method) or method in vars(layer):
            raise TypeError(
                f"The layer is a {type(layer).__name__} with a `{method}` of its own, which may "
                f"compute anything. {REMEDY}"
            )
    names = _weight_names(layer)
    with _torch_run.scratch(model, layer, training=True):  # some hooks act only in training
        _torch_run.check_hooks(layer, names)
    with _torch_run.scratch(model, layer, training=False):
        attributes = vars(layer).copy()
        weights = _torch_run.check_hooks(layer, names)
        if model is not layer:
            _check_fresh(model, [n for n in names if attributes.get(n) is weights[n]], weights)
        converted = _named.read(NAMING, "state_dict", weights, "")
        if isinstance(layer, torch.nn.RNNBase):
            settings = converted.settings | {"time_major": not layer.batch_first}
            converted = dataclasses.replace(converted, settings=settings, unset={})
        _torch_run.prove(layer, converted)
    if isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1:
        converted.settings.update(dropout_rate=layer.dropout, deterministic=not layer.training)
    return converted


def _weight_names(layer: Layer) -> list[str]:
    fields = [NAMING.kernel, NAMING.recurrent_kernel, *(NAMING.biases if layer.bias else ())]
    if not isinstance(layer, torch.nn.RNNBase):
        return fields
    if layer.proj_size:
        fields.append(NAMING.projection)
    backwards = (False, True) if layer.bidirectional else (False,)
    return [NAMING.key(*k) for k in itertools.product(fields, range(layer.num_layers), backwards)]


def _check_fresh(
    model: torch.nn.Module, assigned: list[str], weights: dict[str, torch.Tensor]
) -> None:
    """A wrapper for weight dropout assigns a plain tensor to the layer in each of its own calls.

    That tensor is out of date after training or loading, unless it is still one of the parameters.
    """
    for name in assigned:
        weight = weights[name]
        alike = (p for p in model.parameters() if p.device == weight.device)
        if not any(torch.equal(parameter, weight) for parameter in alike):
            raise ValueError(
                f"The layer's `{name}` is no parameter: other code assigns it, so it may be out of "
                "date. Call the model once after `eval()`, and then pass the layer itself."
            )


def _find(model: torch.nn.Module, prefix: str) -> Layer:
    layers: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        # A quantised LSTM consists of cells, which are no further layers.
        is_part = any(not outer or name.startswith(f"{outer}.") for outer in _quantised(layers))
        if _recurrent_class(module) and not is_part:
            layers[name] = module
    if not layers:
        raise ValueError(
            f"The {type(model).__name__} holds no torch.nn.LSTM, GRU, LSTMCell or GRUCell."
        )
    name = next(iter(layers)) if not prefix and len(layers) == 1 else prefix.removesuffix(".")
    if name not in layers:
        lines = "".join(f"\n  prefix='{key}.': {_describe(found)}" for key, found in layers.items())
        raise ValueError(
            f"`prefix` must name one of the recurrent layers, but is {prefix!r}:{lines}"
        )
    layer = layers[name]
    if name in _quantised(layers):
        raise TypeError(f"The layer is {_describe(layer)}. {QUANTISED}")
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError(f"The layer is {_describe(layer)}. Pass the model's `state_dict()`.")
    if not isinstance(layer, torch.nn.LSTM | torch.nn.GRU | torch.nn.LSTMCell | torch.nn.GRUCell):
        raise ValueError(f"The layer is {_describe(layer)}, and neither an LSTM nor a GRU.")
    return layer


def _recurrent_class(module: torch.nn.Module) -> str | None:
    """The name of PyTorch's recurrent class that the module is or was made from."""
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name if module.original_name in _RECURRENT else None
    names = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch."))
    return next((name for name in names if name in _RECURRENT), None)


def _is_quantised(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("torch.ao.") for kind in type(module).__mro__)


def _quantised(layers: dict[str, torch.nn.Module]) -> list[str]:
    return [name for name, layer in layers.items() if _is_quantised(layer)]


def _describe(layer: torch.nn.Module) -> str:
    for kind, cell in _CELLS.items():
        if isinstance(layer, kind):
            count, depth = 1 + getattr(layer, "bidirectional", 0), getattr(layer, "num_layers", 1)
            return describe(cell, layer.input_size, layer.hidden_size, count, depth)
    if isinstance(layer, torch.jit.ScriptModule):
        return f"a scripted or traced {_recurrent_class(layer)}"
    return f"a {'quantised' if _is_quantised(layer) else 'plain'} {_recurrent_class(layer)}"
