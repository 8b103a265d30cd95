"""The FFI calls. Each takes one device's arrays, with any leading mapped axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._runtime.dispatch import check_size
from jaxlstm._softmax.types import Options

# With fewer columns than this after the axis, the strided kernels would leave most lanes idle.
_FEWEST_COLUMNS = 8


def forward(implementation: str, options: Options, *args: jax.Array) -> Sequence[jax.Array]:
    x, scale, *mask = args
    if not _needs_help(implementation, options):
        return [_call(implementation, "forward", options, [x], scale, mask, options.y_dtype)]
    x, scale = x.astype(jnp.float32), _expand(scale, options)
    x = jnp.where(scale < 0, -x, x)
    x = (x - x.max(options.axis - options.rank, keepdims=True)) * jnp.abs(scale)
    y = _call(implementation, "forward", options, [x], jnp.ones_like(args[1]), mask, x.dtype)
    return [y.astype(options.y_dtype)]


def backward(implementation: str, options: Options, *args: jax.Array) -> Sequence[jax.Array]:
    y, dy, scale, *mask = args
    if not _needs_help(implementation, options):
        return [_call(implementation, "backward", options, [y, dy], scale, mask, options.x_dtype)]
    wide = [y.astype(jnp.float32), dy.astype(jnp.float32)]
    dx = _call(implementation, "backward", options, wide, jnp.ones_like(scale), mask, jnp.float32)
    return [(dx * _expand(scale, options)).astype(options.x_dtype)]


def _needs_help(implementation: str, options: Options) -> bool:
    """oneDNN has no scale and one type, so XLA does the rest around a float32 call."""
    return implementation == "onednn" and (options.scaled or options.x_dtype != options.y_dtype)


def _expand(scale: jax.Array, options: Options) -> jax.Array:
    return scale.reshape(scale.shape + (1,) * options.rank)


def _call(
    implementation: str,
    name: str,
    options: Options,
    arrays: Sequence[jax.Array],
    scale: jax.Array,
    mask: Sequence[jax.Array],
    dtype: Any,
) -> jax.Array:
    """Handlers take whole arrays, with nothing shared along the mapped axes."""
    depth, axis = scale.ndim, scale.ndim + options.axis
    full = jnp.broadcast_shapes(*(a.shape for a in (*arrays, *mask, _expand(scale, options))))
    check_size(implementation, math.prod(full))
    to = len(full) - 1 if math.prod(full[axis + 1 :]) < _FEWEST_COLUMNS else axis
    args = [jnp.moveaxis(jnp.broadcast_to(a, full), axis, to) for a in (*arrays, *mask)]
    args.insert(len(arrays), jnp.broadcast_to(scale, full[:depth]))
    call = jax.ffi.ffi_call(
        f"jaxlstm_{implementation}_softmax_{name}", jax.ShapeDtypeStruct(args[0].shape, dtype)
    )
    return jnp.moveaxis(call(*args, log=options.log, axis=np.int64(to)), to, axis)
