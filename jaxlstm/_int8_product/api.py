"""The product of rows and an int8 matrix, which is what a quantised output layer runs."""

from typing import NamedTuple

import jax
import numpy as np

from jaxlstm._int8_product import native
from jaxlstm._runtime import axes, int8, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import Request, lacks_type
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.numerics import accumulator


class _Options(NamedTuple):
    implementation: str
    dtype: np.dtype
    result_axes: axes.Axes


@jax.jit(static_argnums=2)
def int8_product(x: jax.Array, matrix: int8.QuantizedMatrix, implementation: str) -> jax.Array:
    """x, [..., K], times a checked matrix of one group, in the accumulator's type."""
    batch = axes.batch_axes(x.ndim - 1)
    options = _Options(implementation, x.dtype, (*batch, "outputs"))
    results = {"y": ArrayType(options.result_axes, accumulator(x.dtype))}
    assert matrix.scales is not None
    operands = {
        "x": NamedArray(x, (*batch, "inputs")),
        "values": NamedArray(matrix.values, ("groups", "strips", "quads", "strip", "quad")),
        "scales": NamedArray(matrix.scales, ("outputs",)),
    }

    def run(operands: Arrays) -> jax.Array:
        function = _PRODUCT if _request(options).may_be_native() else _plain
        return function(options, sharding.align(operands), results)["y"].value

    return int8.without_derivative(run)(operands)


def _request(options: _Options) -> Request:
    def lacks(name: str) -> str | None:
        return lacks_type(name, options.dtype) if name == "simd" else "it has no int8"

    return Request(options.implementation, lacks)


def _plain(options: _Options, operands: Arrays, results: Types) -> Arrays:
    def product(given: Values) -> Values:
        x, scales = given["x"], given["scales"]
        return {
            "y": int8.product(x, int8.unpack(given["values"], x.shape[-1], len(scales)), scales)
        }

    return axes.over_mapped_axes(product, operands, lambda _: options.result_axes)


def _native(chosen: str, options: _Options, operands: Arrays, results: Types) -> Arrays:
    return native.product(operands)


_PRODUCT = NativeFunction("int8_product", _request, _plain, _native)
