"""Convolutions, pooling and updates along one short axis, as slices, joins and products."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxlstm._loops.elementwise import KINDS
from jaxlstm._loops.keys import Rewrite
from jaxlstm._loops.types import Equation
from jaxlstm._runtime.dispatch import is_symbolic

_MOST_SLICES = 64  # for one operation, since each is an instruction
_POOLING: dict[str, Callable[..., jax.Array]] = {
    "reduce_window_sum": jnp.sum,
    "reduce_window_max": jnp.max,
    "reduce_window_min": jnp.min,
}
_UPDATES = {"dynamic_update_slice": None, "scatter": None, "scatter-add": jnp.add}


def rewrite_for(equation: Equation) -> Rewrite | None:
    name, params = equation.primitive.name, equation.params
    if name not in ("conv_general_dilated", *_POOLING, *_UPDATES):
        return None
    x, result = equation.invars[0].aval, equation.outvars[0].aval
    if is_symbolic(*x.shape) or 0 in (*x.shape, *result.shape) or not x.sharding.mesh.empty:
        return None
    if x.dtype.name not in KINDS:
        return None
    if name == "conv_general_dilated":
        _, of_kernel, of_result = params["dimension_numbers"]
        if x.ndim != 3 or params["batch_group_count"] != 1:
            return None
        taps, outputs = equation.invars[1].aval.shape[of_kernel[2]], result.shape[of_result[2]]
        return _convolve if min(taps, outputs) <= _MOST_SLICES else None
    if name in _POOLING:
        pooled = _pooled_axes(equation)
        if not pooled:  # each window is one element
            return lambda _, x: x
        is_simple = len(pooled) == 1 and jnp.issubdtype(x.dtype, jnp.floating)
        return _pool if is_simple and result.shape[pooled[0]] <= _MOST_SLICES else None
    if name == "dynamic_update_slice" and equation.invars[1].aval.shape == x.shape:
        return lambda _, x, new, *starts: new
    # Every entry is written, where XLA writes just the new ones. So the axis has to be short.
    axis = _updated_axis(equation)
    return _update if axis is not None and x.shape[axis] <= _MOST_SLICES else None


def _windows(x: jax.Array, axis: int, count: int, stride: int, taps: int, gap: int) -> jax.Array:
    """The axis becomes two, [count, taps], from whichever takes fewer slices."""
    if count <= taps:
        starts, length = range(0, count * stride, stride), (taps - 1) * gap + 1
        return jnp.stack([lax.slice_in_dim(x, i, i + length, gap, axis) for i in starts], axis)
    starts, length = range(0, taps * gap, gap), (count - 1) * stride + 1
    return jnp.stack([lax.slice_in_dim(x, i, i + length, stride, axis) for i in starts], axis + 1)


def _padded(
    x: jax.Array, axis: int, ends: tuple[int, int], dilation: int, filling: float
) -> jax.Array:
    widths = [(*ends, dilation - 1) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.asarray(filling, x.dtype), widths) if any(widths[axis]) else x


def _convolve(equation: Equation, x: jax.Array, kernel: jax.Array) -> jax.Array:
    params, result = equation.params, equation.outvars[0].aval
    (batch, channels, time), (outputs, inputs, taps), of_result = params["dimension_numbers"]
    x, kernel = x.transpose(batch, time, channels), kernel.transpose(taps, inputs, outputs)
    x = _padded(x, 1, params["padding"][0], params["lhs_dilation"][0], 0)
    steps, (stride,), (gap,) = (
        result.shape[of_result[2]],
        params["window_strides"],
        params["rhs_dilation"],
    )
    x = _windows(x, 1, steps, stride, len(kernel), gap)
    options = {"precision": params["precision"], "preferred_element_type": result.dtype}
    if (groups := params["feature_group_count"]) == 1:
        y = jnp.einsum("btki,kio->bto", x, kernel, **options)
    else:
        x, kernel = (
            x.reshape(*x.shape[:-1], groups, -1),
            kernel.reshape(*kernel.shape[:2], groups, -1),
        )
        y = jnp.einsum("btkgi,kigo->btgo", x, kernel, **options).reshape(len(x), steps, -1)
    return jnp.moveaxis(y, (0, 2, 1), of_result)


def _pooled_axes(equation: Equation) -> list[int]:
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = zip(*(equation.params[name] for name in names), strict=True)
    return [axis for axis, setting in enumerate(settings) if setting != (1, 1, 1, (0, 0))]


def _pool(equation: Equation, x: jax.Array) -> jax.Array:
    (axis,), reduce = _pooled_axes(equation), _POOLING[equation.primitive.name]
    along = {name: values[axis] for name, values in equation.params.items()}
    nothing = {jnp.sum: 0, jnp.max: -math.inf, jnp.min: math.inf}[reduce]
    x = _padded(x, axis, along["padding"], along["base_dilation"], nothing)
    window = along["window_strides"], along["window_dimensions"], along["window_dilation"]
    return reduce(_windows(x, axis, equation.outvars[0].aval.shape[axis], *window), axis + 1)


def _updated_axis(equation: Equation) -> int | None:
    """For an update of a single window, the one axis along which that is not the whole array."""
    shape = equation.invars[0].aval.shape
    if numbers := equation.params.get("dimension_numbers"):
        if equation.invars[1].aval.shape != (1,) or numbers.operand_batching_dims:
            return None
        candidates = numbers.scatter_dims_to_operand_dims
    else:
        candidates = range(len(shape))
    cut = [axis for axis, size in enumerate(_window_shape(equation)) if size != shape[axis]]
    cut = cut or list(candidates)  # as along an axis of size 1
    return cut[0] if len(cut) == 1 and cut[0] in candidates else None


def _window_shape(equation: Equation) -> list[int]:
    if not (numbers := equation.params.get("dimension_numbers")):
        return list(equation.invars[1].aval.shape)
    sizes, axes = iter(equation.invars[2].aval.shape), range(equation.invars[0].aval.ndim)
    return [1 if axis in numbers.inserted_window_dims else next(sizes) for axis in axes]


def _update(equation: Equation, x: jax.Array, *others: jax.Array) -> jax.Array:
    axis, is_scatter = _updated_axis(equation), "mode" in equation.params
    assert axis is not None
    new, start = (others[1], others[0][0]) if is_scatter else (others[0], others[1 + axis])
    new = new.reshape(_window_shape(equation))
    size, room = new.shape[axis], x.shape[axis] - new.shape[axis]
    inside = jnp.clip(start, 0, room).astype(jnp.int32)
    index = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    is_new = (index >= inside) & (index < inside + size)
    if is_scatter and equation.params["mode"] != lax.GatherScatterMode.CLIP:
        is_new &= (start >= 0) & (start <= room)
    moved = lax.dynamic_slice_in_dim(
        _padded(new, axis, (room, room), 1, 0), room - inside, x.shape[axis], axis
    )
    join = _UPDATES[equation.primitive.name]
    return jnp.where(is_new, join(x, moved) if join else moved, x)
