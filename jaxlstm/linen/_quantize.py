"""Quantises the layers of a Linen model."""

import itertools
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util
from flax.typing import VariableDict

from jaxlstm._cells.any_cell import quantize_matrix
from jaxlstm._layers import quantized
from jaxlstm._layers.stack import Stack
from jaxlstm._runtime import arguments, int8
from jaxlstm.linen._recurrent import Recurrent
from jaxlstm.linen._softmax import SoftmaxOutput

Path = tuple[str, ...]
Params = dict[Path, Any]

# `nn.jit` would reuse the trace of an earlier call, and the layers inside it would go unseen. This
# context is part of the key of JAX's caches, and each use gives it a new value.
_FRESH_TRACE, _TRACE_NUMBERS = jax.make_user_context(), itertools.count()


def quantize(
    module: nn.Module,
    variables: VariableDict,
    *args: object,
    int8_input: bool = False,
    **kwargs: object,
) -> dict[str, Any]:
    """A model's variables, with int8 matrices for every `LSTM`, `GRU` and `SoftmaxOutput`.

    Linen's variables do not say which layer owns them. So this traces one call of the model,
    without computing it, and quantises the layers that the call reaches. The rest is as in
    `jaxlstm.nnx.quantize`.

    Args:
        module: The model. It runs the result as it is.
        variables: Its trained variables.
        *args: Example arguments for `module.apply`, after the variables.
        int8_input: As in `jaxlstm.nnx.quantize`.
        **kwargs: Further arguments for `module.apply`, such as `method`.

    Examples:
        >>> module, x = jaxlstm.linen.LSTM(8), jnp.ones((2, 10, 3))
        >>> served = jaxlstm.linen.quantize(module, module.init(jax.random.key(0), x), x)
        >>> y = module.apply(served, x)
    """
    int8_input = arguments.flag("int8_input", int8_input)
    stacks: dict[Path, Stack] = {}  # the settings of each recurrent layer
    tables: dict[Path, Path | None] = {}  # each output layer's embedding, if it is tied

    def note(layer: nn.Module, method: str) -> bool:
        """Flax asks this whether to keep a method's result, so it sees every layer that runs."""
        if isinstance(layer, Recurrent) and method == "_runner":
            stacks[layer.path] = layer._settings()
        elif isinstance(layer, SoftmaxOutput) and method == "_weights":
            tables[layer.path] = None if layer.embedding is None else layer.embedding.path
        return False

    def trace(variables: VariableDict) -> None:
        options: dict[str, Any] = kwargs | {"capture_intermediates": note}
        module.apply(variables, *args, **options)

    with _FRESH_TRACE(next(_TRACE_NUMBERS)):
        jax.eval_shape(trace, variables)
    if not stacks and not tables:
        raise quantized.no_layer(module)
    params = traverse_util.flatten_dict(variables["params"])
    for path, stack in stacks.items():
        params |= _of_recurrent(params, path, stack, int8_input)
    for path, table in tables.items():
        params |= _of_output(params, path, table)
    return {**variables, "params": traverse_util.unflatten_dict(params)}


def _of_recurrent(params: Params, layer: Path, stack: Stack, int8_input: bool) -> Params:
    inside = {path[-2:]: nn.unbox(value) for path, value in params.items() if path[:-2] == layer}
    prefix = "".join(f"{key}." for key in layer)
    found = quantized.of_stack(prefix, stack, traverse_util.unflatten_dict(inside), int8_input)
    return {(*layer, *path): matrix for path, matrix in traverse_util.flatten_dict(found).items()}


def _of_output(params: Params, layer: Path, table: Path | None) -> Params:
    kernel, bias = (*layer, "kernel"), (*layer, "bias")
    if bias in params:
        int8.check_finite(".".join(bias), nn.unbox(params[bias]))
    if table is None or kernel in params:
        matrix = nn.unbox(params[kernel])
    else:
        matrix = nn.unbox(params[*table, "embedding"]).mT
    return {kernel: quantize_matrix(".".join(kernel), matrix)}
