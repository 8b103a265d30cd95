"""Finds the recurrent layer in a PyTorch module, with the weights that it would compute with."""

import warnings
from typing import Any

from jaxlstm.convert._assemble import describe
from jaxlstm.convert._named import Naming

_CELLS = {"LSTM": "lstm", "LSTMCell": "lstm", "GRU": "gru", "GRUCell": "gru"}


def read(model: Any, prefix: str, naming: Naming) -> tuple[dict[str, Any], dict[str, Any]]:
    """The layer's weights under their plain names, and the settings that they do not record."""
    layer = _find(model, prefix)
    if type(layer).forward is not _base(layer).forward or "forward" in vars(layer):
        raise TypeError(
            f"The layer is a {type(layer).__name__} with a `forward` of its own, which may compute "
            f"anything. If it computes what {_base(layer).__name__} does, pass its `state_dict()`."
        )
    # Pruning and the older `weight_norm` recompute their weights in a hook before each call, so the
    # attributes are stale after an optimiser's step or `load_state_dict`.
    others = list(layer._forward_hooks.values())
    for hook in layer._forward_pre_hooks.values():
        if any(kind.__module__.startswith("torch.nn.utils.") for kind in type(hook).__mro__):
            hook(layer, ())
        else:
            others.append(hook)
    if others:
        warnings.warn(f"The layer's hooks are not converted: {others}.", stacklevel=3)

    fields = [naming.kernel, naming.recurrent_kernel, *(naming.biases if layer.bias else ())]
    if not hasattr(layer, "num_layers"):  # a lone cell
        return {field: getattr(layer, field) for field in fields}, {}
    names = [
        naming.key(field, index, backward)
        for field in fields + [naming.projection] * bool(layer.proj_size)
        for index in range(layer.num_layers)
        for backward in (False, True)[: 1 + layer.bidirectional]
    ]
    settings: dict[str, Any] = {"time_major": not layer.batch_first}
    if layer.dropout and layer.num_layers > 1:
        settings |= {"dropout_rate": layer.dropout, "deterministic": not layer.training}
    return {name: getattr(layer, name) for name in names}, settings


def _base(module: Any) -> Any:
    """PyTorch's own recurrent class that the module derives from, or None."""
    own = (kind for kind in type(module).__mro__ if kind.__module__ == "torch.nn.modules.rnn")
    return next((kind for kind in own if kind.__name__ in _CELLS), None)


def _find(model: Any, prefix: str) -> Any:
    layers = {name: module for name, module in model.named_modules() if _base(module)}
    if not layers:
        raise ValueError(
            f"The {type(model).__name__} holds no torch.nn.LSTM, GRU, LSTMCell or GRUCell. If it "
            "is scripted or traced, pass its `state_dict()`."
        )
    if not prefix and len(layers) == 1:
        return next(iter(layers.values()))
    if (name := prefix.removesuffix(".")) in layers:
        return layers[name]
    lines = "".join(f"\n  prefix='{name}.': {_describe(own)}" for name, own in layers.items())
    raise ValueError(f"`prefix` must name one of the recurrent layers, but is {prefix!r}:{lines}")


def _describe(layer: Any) -> str:
    count, depth = 1 + getattr(layer, "bidirectional", 0), getattr(layer, "num_layers", 1)
    cell = _CELLS[_base(layer).__name__]
    return describe(cell, layer.input_size, layer.hidden_size, count, depth)
