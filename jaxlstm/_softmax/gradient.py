"""Joins the passes into one differentiable function, which saves its output.

The forward pass takes x, the scale and any mask, and returns y. The backward pass takes y, its
cotangent dy, the scale and any mask, and returns the gradient of x, under the name x.
"""

import jax

from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.op import Op
from jaxlstm._softmax import dispatch, native, reference
from jaxlstm._softmax.types import Options


def _forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    y = ArrayType(axes.mapped_axes(operands.values()) + options.axes_of("y"), options.y_dtype)
    results = _FORWARD(options, operands, {"y": y})
    saved = operands if "scale" in wanted else axes.select(operands, "scale", "mask")
    return results, saved | results


def _backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    gradients: Arrays = {}
    if "x" in wanted:
        operands = axes.select(saved, "y", "scale", "mask") | {"dy": cotangents["y"]}
        gradients |= _BACKWARD(options, operands, axes.select(wanted, "x"))
    if "scale" in wanted:
        # From x, because a sum over the rounded dx would cancel away most of its digits.
        def of_scale(scale: NamedArray) -> Arrays:
            return _plain_forward(options, axes.select(saved, "x", "mask") | {"scale": scale}, {})

        (gradients["scale"],) = jax.vjp(of_scale, saved["scale"])[1](cotangents)
    return gradients


def _plain_forward(options: Options, operands: Arrays, results: Types) -> Arrays:
    return axes.over_mapped_axes(
        lambda given: {"y": reference.forward(options, **given)}, operands, options.axes_of
    )


def _plain_backward(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    return axes.over_mapped_axes(
        lambda given: {"x": reference.backward(options, **given)}, operands, options.axes_of
    )


_FORWARD = NativeFunction("softmax_forward", dispatch.request, _plain_forward, native.forward)
_BACKWARD = NativeFunction("softmax_backward", dispatch.request, _plain_backward, native.backward)
SOFTMAX = Op("softmax", _forward, _backward)
