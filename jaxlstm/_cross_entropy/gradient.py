"""Joins the passes into differentiable functions, which save only each row's log-sum-exp.

A linear cross-entropy runs its whole loop over chunks as one `NativeFunction`. So each device
divides its own rows into chunks, however the batch is sharded.
"""

import functools
from collections.abc import Callable

from jaxlstm._cross_entropy import chunked, dispatch, native, reference
from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, ArrayType, Types
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.numerics import accumulator
from jaxlstm._runtime.op import Op

# Applies one of the cross-entropy's passes to an op's operands.
Driver = Callable[[chunked.Pass, Options, Arrays, Types], Arrays]


def _op(name: str, drive_forward: Driver, drive_backward: Driver) -> Op:
    forward_pass = _pass(f"{name}_forward", drive_forward, reference.forward, native.forward)
    backward_pass = _pass(f"{name}_backward", drive_backward, reference.backward, native.backward)

    def forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
        row_axes = axes.mapped_axes(operands.values()) + options.axes_of("loss")
        row = ArrayType(row_axes, accumulator(options.dtype))
        results = forward_pass(options, operands, {"loss": row, "largest": row, "log_sum": row})
        return {"loss": results.pop("loss")}, operands | results

    def backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
        return backward_pass(options, saved | {"dloss": cotangents["loss"]}, wanted)

    return Op(name, forward, backward)


def _pass(name: str, drive: Driver, plain: chunked.Pass, ffi: chunked.Pass) -> NativeFunction:
    def run_native(chosen: str, options: Options, operands: Arrays, results: Types) -> Arrays:
        return drive(functools.partial(ffi, chosen), options, operands, results)

    return NativeFunction(name, dispatch.request, functools.partial(drive, plain), run_native)


def _all_at_once(own: chunked.Pass, options: Options, operands: Arrays, results: Types) -> Arrays:
    return axes.over_mapped_axes(lambda given: own(options, **given), operands, options.axes_of)


CROSS_ENTROPY = _op("cross_entropy", _all_at_once, _all_at_once)
LINEAR_CROSS_ENTROPY = _op("linear_cross_entropy", chunked.forward, chunked.backward)
