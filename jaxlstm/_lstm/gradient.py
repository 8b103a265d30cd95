"""Joins the native calls into one differentiable function: what is saved, and the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxlstm._kernel import Function, Kernel
from jaxlstm._lstm import cuda, dispatch, native, reference
from jaxlstm._lstm.types import Options
from jaxlstm._sharding import Axes

Arrays = Sequence[jax.Array]


@functools.cache
def native_lstm(options: Options) -> Function:
    """The function from `Operands` to y, c and h that runs native code where it can."""
    request = dispatch.request(options)

    def kernel(name: str, twin: Callable[..., Arrays], ins: list[Axes], outs: list[Axes]) -> Kernel:
        def lowering(implementation: str, *args: Any) -> Arrays:
            if implementation == "cuda":
                return getattr(cuda, name)(*args)
            return getattr(native, name)(implementation, *args)

        return Kernel.build(request, options, f"lstm_{name}", twin, lowering, ins, outs)

    operands = options.operand_axes()
    differentiable = operands[:6]
    y = options.sequence_axes("units")
    outputs = [y, *operands[4:6]]
    inference = kernel("inference", reference.inference, operands, outputs)
    if options.implementation == "onednn":
        # oneDNN's workspace is opaque, and cannot be mapped or sharded. So nothing is saved, and
        # its backward call runs the forward pass again.
        forward = inference
        backward = kernel("backward", _recompute, operands + outputs, differentiable)
    else:
        saved = [options.sequence_axes("gates"), y, y]
        forward = kernel("forward", reference.forward, operands, outputs + saved)
        backward = kernel(
            "backward", reference.backward, operands + saved + outputs, differentiable
        )

    @jax.custom_vjp
    def lstm(*args: jax.Array) -> Arrays:
        return tuple(inference(*args))

    def save(*args: jax.Array) -> tuple[Arrays, Arrays]:
        y, c, h, *residuals = forward(*args)
        return (y, c, h), (*args, *residuals)

    def pull_back(saved: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
        return *backward(*saved, *cotangents), None, None

    lstm.defvjp(save, pull_back)
    return lstm


def _recompute(options: Options, *args: jax.Array) -> Arrays:
    operands, cotangents = args[:-3], args[-3:]
    residuals = reference.forward(options, *operands)[3:]
    return reference.backward(options, *operands, *residuals, *cotangents)
