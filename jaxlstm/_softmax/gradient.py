"""Joins the passes into one differentiable function, which saves its output.

The forward pass takes x, the scale and any mask, and returns y. The backward pass takes y, its
cotangent dy, the scale and any mask, and returns the gradient of x, under the name x.
"""

import dataclasses

from jaxlstm._runtime import axes, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, Types
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.op import Op
from jaxlstm._softmax import dispatch, native, reference
from jaxlstm._softmax.types import Options


def _forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    mapped, passes = axes.mapped_axes(operands.values()), _options_of_passes(options, wanted)
    given = operands | {"x": operands["x"].astype(passes.x_dtype)}
    y = _FORWARD(passes, given, {"y": ArrayType(mapped + options.axes_of("y"), passes.y_dtype)})
    saved = operands if "scale" in wanted else axes.select(operands, "scale", "mask")
    return {"y": y["y"].astype(options.y_dtype)}, saved | y


def _backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    passes = _options_of_passes(options, wanted)
    dy = cotangents["y"].astype(passes.y_dtype)
    operands = axes.select(saved, "y", "scale", "mask") | {"dy": dy}
    if "scale" not in wanted:
        return _BACKWARD(passes, operands, wanted)

    def with_scale_gradient(given: Arrays) -> Arrays:
        found = axes.over_mapped_axes(
            lambda values: {"scale": reference.scale_gradient(options, **values)},
            axes.select(given, "x", "dx", "scale", "mask"),
            options.axes_of,
        )
        found["x"] = given["dx"]
        return {name: axes.to_type(found[name], result) for name, result in wanted.items()}

    # Each example has its own dx here, since the scale's gradient multiplies it by x.
    every_dx = ArrayType(axes.mapped_axes(operands.values()) + options.axes_of("x"), passes.x_dtype)
    dx = _BACKWARD(passes, operands, {"x": every_dx})["x"]
    given = axes.select(saved, "x", "scale", "mask") | {"dx": dx}
    return sharding.run_automatic(with_scale_gradient, given, wanted)


def _options_of_passes(options: Options, wanted: Types) -> Options:
    """The scale's gradient is a sum over dx, which would cancel away the digits of a 16-bit one."""
    if "scale" not in wanted:
        return options
    wide = wanted["scale"].dtype
    return dataclasses.replace(options, x_dtype=wide, y_dtype=wide)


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
