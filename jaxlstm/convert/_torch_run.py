"""Calls a PyTorch layer as its owner would, hooks included, and leaves no trace in it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import torch

from jaxlstm.convert import _proof
from jaxlstm.convert._converted import Converted

Layer = torch.nn.LSTM | torch.nn.GRU | torch.nn.LSTMCell | torch.nn.GRUCell

REMEDY = "To read its weights alone, pass its `state_dict()`."


@contextlib.contextmanager
def scratch(model: torch.nn.Module, layer: Layer, *, training: bool) -> Iterator[None]:
    """Gives the model copies of all that a call of the layer could change.

    `copy.deepcopy` would refuse pruned weights, and its hooks would still refer to the original.
    """
    modules, device = list(model.modules()), _example(layer).device
    with (
        _proof.restoring_attributes(*modules),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),  # for hooks that ask for the gradient of what they see
    ):
        for module in modules:
            attributes = vars(module)
            attributes["training"] = training
            for name, value in attributes.items():
                if isinstance(value, dict | list):
                    attributes[name] = copy.copy(value)
            if isinstance(module, torch.jit.ScriptModule):
                continue
            for name, buffer in list(module.named_buffers(recurse=False)):
                if not torch.nn.parameter.is_lazy(buffer):
                    module._buffers[name] = buffer.clone()
        for module in layer.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                module._parameters[name] = torch.nn.Parameter(weight.detach().clone())
        yield


def check_hooks(layer: Layer, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Raises if hooks change what `forward` gets or gives. Returns the weights that it used.

    A hook may compute those, as pruning's does. The comparison is exact, so it can use values that
    are large enough to meet a clamp, and shows a small change in a 16-bit layer too.
    """
    forward: Callable[..., object] = layer.forward
    weights, seen = {}, []

    def watched(*args: object, **kwargs: object) -> object:
        weights.update({name: getattr(layer, name) for name in names})
        seen.append(_values((args, kwargs)))
        results = forward(*args, **kwargs)
        seen.append(_values(results))
        return results

    def changed(*args: object) -> str | None:
        seen.clear()
        given = _values(args)
        with _proof.running_source(_name(layer), REMEDY), _proof.restoring_attributes(layer):
            vars(layer)["forward"] = watched
            returned = _values(layer(*args))
        if len(seen) != 2 or not _are_equal(seen[0], given):
            return "input"
        return None if _are_equal(seen[1], returned) else "results"

    x, state = _extreme_input(layer)
    with_gaps = x.clone()  # for a hook that fills in missing values
    with_gaps.view(-1)[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    what = changed(x) or changed(x, state)
    with contextlib.suppress(ValueError):  # a hook may well reject such input
        what = what or changed(with_gaps)
    if what:
        raise ValueError(
            f"A hook changes the {what} of the {type(layer).__name__}"
            f"{' in training' if layer.training else ''}, and our layers have no hooks. Remove the "
            f"hook, and do its work around our layer. {REMEDY}"
        )
    return weights


def prove(layer: Layer, converted: Converted) -> None:
    example = _example(layer)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=example.dtype, device=example.device)

    def run(inputs: _proof.Inputs) -> _proof.Results:
        is_cell = not isinstance(layer, torch.nn.RNNBase)
        parts = [
            tensor(part[0] if is_cell else np.stack(part)) for part in (inputs.h, inputs.c) if part
        ]
        x, state = tensor(inputs.x), tuple(parts) if inputs.c else parts[0]
        if is_cell:
            outputs = []
            for x_t in x.unbind(1):
                state = layer(x_t, state)
                outputs.append(_values(state)[0])
            return _proof.Results(np.stack(outputs, axis=1), *([part] for part in _values(state)))
        y, *final = _values(layer(x, state))
        return _proof.Results(y, *map(list, final))

    # An accelerator, and oneDNN if the user allows it, may round a float32 product to 16 bits.
    on_cpu = example.device.type == "cpu"
    dtypes = [str(example.dtype).removeprefix("torch."), "float32" if on_cpu else "bfloat16"]
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        _proof.check(converted, run, name=_name(layer), remedy=REMEDY, dtypes=dtypes)
    finally:
        torch.backends.mkldnn.enabled = was_enabled


def _name(layer: Layer) -> str:
    return f"The {type(layer).__name__}"


def _example(layer: Layer) -> torch.Tensor:
    """A tensor of the type and on the device that the layer computes with."""
    tensors = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    example = next(t for t in tensors if isinstance(t, torch.Tensor) and t.is_floating_point())
    if example.is_meta:
        raise ValueError(
            f"{_name(layer)} is on the meta device, and so its weights have no values."
        )
    return example


def _extreme_input(layer: Layer) -> tuple[torch.Tensor, object]:
    """An x and a state, with values of every size whose square the layer's type can hold."""
    example, rng = _example(layer), np.random.default_rng(0)
    largest = min(torch.finfo(example.dtype).max ** 0.5, 1e6)

    def draw(*shape: int) -> torch.Tensor:
        sizes = np.geomspace(1e-3, largest, np.prod(shape)) * rng.choice([-1, 1], np.prod(shape))
        values = rng.permutation(sizes).reshape(shape)
        return torch.tensor(values, dtype=example.dtype, device=example.device)

    steps, rows, units = 4, 3, layer.hidden_size
    if isinstance(layer, torch.nn.RNNBase):
        x = draw(*((rows, steps) if layer.batch_first else (steps, rows)), layer.input_size)
        count = layer.num_layers * (1 + layer.bidirectional)
        h, c = draw(count, rows, layer.proj_size or units), draw(count, rows, units)
    else:
        x, h, c = draw(rows, layer.input_size), draw(rows, units), draw(rows, units)
    return x, (h, c) if isinstance(layer, torch.nn.LSTM | torch.nn.LSTMCell) else h


def _values(tensors: object) -> list[np.ndarray]:
    """Copies of them, since a hook may change a tensor in place."""
    leaves = jax.tree.leaves(tensors)
    return [leaf.detach().cpu().to(torch.float64, copy=True).numpy() for leaf in leaves]


def _are_equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(np.array_equal(*p, equal_nan=True) for p in pairs)
