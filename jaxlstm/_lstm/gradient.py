"""Joins the native calls into one differentiable function: what is saved, and the backward pass."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal

from jaxlstm._lstm import cuda, dispatch, native, reference, symbolic
from jaxlstm._lstm.types import Options
from jaxlstm._runtime.kernel import Function, Kernel
from jaxlstm._runtime.sharding import Axes

Arrays = Sequence[jax.Array]


@functools.cache
def native_lstm(options: Options) -> tuple[Function, Function]:
    """Two functions from `Operands` to y, c and h that run native code where they can.

    The first has native gradients. The second saves nothing, and has its twin's derivatives.
    """
    request = dispatch.request(options)
    operands = options.operand_axes()
    y = options.sequence_axes("units")
    outputs = [y, *operands[4:6]]
    # oneDNN's workspace is opaque, and cannot be mapped or sharded. So nothing is saved, and its
    # backward call runs the forward pass again.
    recomputes = options.implementation == "onednn"
    saved = [] if recomputes else [options.sequence_axes("gates"), y]

    def forward_kernel(name: str, results: list[Axes]) -> Kernel:
        functions = getattr(reference, name), functools.partial(_lowering, name)
        return Kernel.build(request, options, f"lstm_{name}", *functions, operands, results)

    def backward_kernel(input_gradient: bool) -> Kernel:
        # Last to first, since the first result must have the batch axes and dx may be left out.
        order = slice(5, None if input_gradient else 0, -1)
        twin = _recompute if recomputes else reference.backward
        return Kernel.build(
            request,
            dataclasses.replace(options, input_gradient=input_gradient),
            "lstm_backward",
            lambda *args: twin(*args)[order],
            lambda *args: _lowering("backward", *args)[order],
            operands + saved + [y] * (not recomputes) + outputs,
            operands[order],
        )

    inference = forward_kernel("inference", outputs)
    forward = inference if recomputes else forward_kernel("forward", outputs + saved)
    backward = {wanted: backward_kernel(wanted) for wanted in (False, True)}

    @jax.custom_vjp
    def lstm(*args: jax.Array) -> Arrays:
        return tuple(inference(*args))

    def save(*primals: CustomVJPPrimal) -> tuple[Arrays, Any]:
        args = [primal.value for primal in primals]
        y, c, h, *residuals = forward(*args)
        if not recomputes:
            residuals.append(y)
        return (y, c, h), (symbolic.mark(primals[0]), *args, *residuals)

    def pull_back(kept: Any, cotangents: Any) -> tuple[Any, ...]:
        input_gradient = symbolic.is_wanted(kept[0])
        gradients = backward[input_gradient](*kept[1:], *map(symbolic.instantiate, cotangents))
        return *[None] * (not input_gradient), *gradients[::-1], None, None

    lstm.defvjp(save, pull_back, symbolic_zeros=True)
    return lstm, inference


def _lowering(name: str, implementation: str, *args: Any) -> Arrays:
    if implementation == "cuda":
        return getattr(cuda, name)(*args)
    return getattr(native, name)(implementation, *args)


def _recompute(options: Options, *args: jax.Array) -> Arrays:
    operands, cotangents = args[:-3], args[-3:]
    y, _, _, *residuals = reference.forward(options, *operands)
    return reference.backward(options, *operands, *residuals, y, *cotangents)
