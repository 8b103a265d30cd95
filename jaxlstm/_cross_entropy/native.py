"""The FFI calls. Each takes one device's arrays, with any leading mapped axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cross_entropy.types import Options


def forward(implementation: str, options: Options, *args: jax.Array) -> Sequence[jax.Array]:
    results = [((), jnp.float32), ((2,), jnp.float32)]
    return _call(f"jaxlstm_{implementation}_cross_entropy_forward", options, args, results)


def backward(implementation: str, options: Options, *args: jax.Array) -> Sequence[jax.Array]:
    results = [(args[0].shape[-1:], options.dtype)]
    return _call(f"jaxlstm_{implementation}_cross_entropy_backward", options, args, results)


def _call(
    target: str, options: Options, args: Sequence[jax.Array], results: Sequence[tuple[Any, Any]]
) -> Sequence[jax.Array]:
    """`results` gives the shape and type of a row of each."""
    rank = args[1].ndim
    batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in args))
    whole = (jnp.broadcast_to(a, batch + a.shape[rank:]) for a in args)
    types = [jax.ShapeDtypeStruct((*batch, *shape), dtype) for shape, dtype in results]
    return jax.ffi.ffi_call(target, types)(*whole, smoothing=np.float32(options.smoothing))
