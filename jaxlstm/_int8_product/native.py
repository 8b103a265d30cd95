"""The FFI call, on one device's arrays. ffi/cpu/int8_handlers.cc is the other side."""

import jax
import jax.numpy as jnp

from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Axes


def product(operands: Arrays) -> Arrays:
    """Axes along which the matrix is shared become one axis of rows."""
    x, values, scales = (operands[name] for name in ("x", "values", "scales"))
    sizes, models = axes.sizes(operands), axes.mapped_axes([values, scales])
    rows = tuple(axis for axis in x.axes[:-1] if axis not in models)

    def merged(array: axes.NamedArray, *groups: Axes) -> jax.Array:
        mapped = [(axis,) if axis in array.axes else () for axis in models]
        return axes.merge(array, [*mapped, *groups], sizes)

    groups = [*((axis,) for axis in models), rows, ("outputs",)]
    result = jax.ShapeDtypeStruct(axes.merged_shape(groups, sizes), jnp.float32)
    y = extension.ffi_call("jaxlstm_simd_product_int8", result)(
        merged(x, rows, ("inputs",)),
        merged(values, *((axis,) for axis in values.axes if axis not in models)),
        merged(scales, ("outputs",)),
    )
    return {"y": axes.split(y, groups, sizes)}
