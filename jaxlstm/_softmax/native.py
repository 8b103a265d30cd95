"""The passes as FFI calls on one device's arrays. ffi/xla/softmax_buffers.h is the other side."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._runtime import axes, extension, numerics
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import check_size, typical_sizes
from jaxlstm._softmax import reference
from jaxlstm._softmax.types import Options

# With fewer columns than this after the axis, the strided kernels would leave most lanes idle.
# `simd` transposes such arrays by itself, and needs copies of one block of classes and columns. For
# a block of more elements than this, XLA's one transposed array is smaller.
_FEWEST_COLUMNS, _LARGEST_BLOCK = 8, 1 << 18


def forward(implementation: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    call = _Call(implementation, options, operands)
    x = call.merged("x")
    if not call.needs_float32:
        y = call.run("forward", [x.astype(call.x_dtype)], call.scale, options.y_dtype)
    else:
        wide, scale = x.astype(jnp.float32), call.scale_like(x)
        wide = jnp.where(scale < 0, -wide, wide)
        x = (wide - wide.max(call.axis, keepdims=True)) * jnp.abs(scale)
        y = call.run("forward", [x], jnp.ones_like(call.scale), jnp.float32)
    return {"y": axes.split(y, call.groups, call.sizes)}


def backward(implementation: str, options: Options, operands: Arrays, wanted: Types) -> Arrays:
    call = _Call(implementation, options, operands)
    y, dy = call.merged("y"), call.merged("dy")
    if implementation == "onednn":
        dx = _backward_on_onednn(call, y, dy)
    else:
        dx = call.run("backward", [y, dy], call.scale, call.x_dtype)
    return {"x": axes.split(dx, call.groups, call.sizes)}


def _backward_on_onednn(call: "_Call", y: jax.Array, dy: jax.Array) -> jax.Array:
    """oneDNN's gradient, with XLA around it for the scale and for the digits that it would lose."""
    if call.needs_float32:
        y, dy = y.astype(jnp.float32), dy.astype(jnp.float32)
    if not call.options.log:
        # Shifting a row of dy changes nothing. With 0 at the dominant entry, nothing cancels there.
        dy -= numerics.row_sum(jnp.where(y > reference.DOMINANT, dy, 0), call.axis)
    dx = call.run("backward", [y, dy], jnp.ones_like(call.scale), y.dtype)
    if call.options.log and y.dtype == jnp.float32:
        # A row of dx sums to 0. The errors of oneDNN's logarithm and of its sum of dy each add a
        # multiple of the probabilities to it.
        dx -= jnp.exp(y) * numerics.row_sum(dx, call.axis)
    return dx * call.scale_like(dx) if call.needs_float32 else dx


class _Call:
    """Brings arrays to the handlers' form, in which nothing is shared along a mapped axis.

    The scale must have the leading axes, so it is repeated along any that lie outside its own. No
    axes are joined or added, because XLA on a CPU may copy a bfloat16 array to reshape it.
    """

    def __init__(self, implementation: str, options: Options, operands: Arrays) -> None:
        self.implementation, self.options, self.operands = implementation, options, operands
        self.sizes = axes.sizes(operands)
        check_size(implementation, math.prod(self.sizes.values()))
        mapped, of_x = axes.mapped_axes(operands.values()), options.axes_of("x")
        depth = max((mapped.index(axis) + 1 for axis in operands["scale"].axes), default=0)
        models, mapped = mapped[:depth], mapped[depth:]
        outer, inner = (*mapped, *of_x[: options.axis]), of_x[options.axis + 1 :]
        typical = typical_sizes(operands)
        columns = axes.count(inner, typical)
        transposes = implementation == "simd" and typical["classes"] * columns <= _LARGEST_BLOCK
        if columns < _FEWEST_COLUMNS and not transposes:
            outer, inner = outer + inner, ()
        self.groups = [(axis,) for axis in (*models, *outer, "classes", *inner)]
        self.axis = len(models + outer)
        self.scale = axes.broadcast(operands["scale"], models, self.sizes).value
        # oneDNN has no scale and one type, so XLA does the rest around a float32 call.
        scales_or_casts = options.scaled or options.x_dtype != options.y_dtype
        self.needs_float32 = implementation == "onednn" and scales_or_casts
        # CUDA has no kernels from one 16-bit type to the other, so XLA widens x and narrows dx.
        x_dtype, y_dtype = jnp.dtype(options.x_dtype), jnp.dtype(options.y_dtype)
        widens = implementation == "cuda" and x_dtype != y_dtype and y_dtype != jnp.float32
        self.x_dtype = jnp.dtype(jnp.float32) if widens else x_dtype

    def scale_like(self, array: jax.Array) -> jax.Array:
        return jnp.expand_dims(self.scale, range(self.scale.ndim, array.ndim))

    def merged(self, name: str) -> jax.Array:
        return axes.merge(self.operands[name], self.groups, self.sizes)

    def run(
        self, name: str, arrays: Sequence[jax.Array], scale: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        mask = [self.merged("mask")] if self.options.masked else []
        result = jax.ShapeDtypeStruct(axes.merged_shape(self.groups, self.sizes), dtype)
        # The result may overwrite x or dy if that is a temporary, as a rearranged copy is.
        source = self.operands["x" if name == "forward" else "dy"]
        is_rearranged = source.axes != tuple(axis for (axis,) in self.groups)
        is_spare = (self.options.x_is_temporary or is_rearranged) and arrays[-1].dtype == dtype
        call = extension.ffi_call(
            f"jaxlstm_{self.implementation}_softmax_{name}",
            result,
            aliases={len(arrays) - 1: 0} if is_spare and self.implementation == "simd" else None,
        )
        return call(*arrays, scale, *mask, log=self.options.log, axis=np.int64(self.axis))
