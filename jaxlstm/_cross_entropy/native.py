"""`reference.forward` and `reference.backward` as FFI calls, on one device's arrays.

ffi/xla/softmax_buffers.h is the other side. Handlers take any number of batch axes, so under `vmap`
it is enough to give every argument the mapped axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime.axes import Values


def forward(implementation: str, options: Options, logits: jax.Array, labels: jax.Array) -> Values:
    types = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (labels.shape, (*labels.shape, 2))]
    loss, parts = _call(implementation, options, "forward", types, logits, labels)
    return {"loss": loss, "largest": parts[..., 0], "log_sum": parts[..., 1]}


def backward(
    implementation: str,
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    largest: jax.Array,
    log_sum: jax.Array,
    dloss: jax.Array,
) -> Values:
    arguments = logits, labels, jnp.stack([largest, log_sum], -1), dloss
    result = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    return {"logits": _call(implementation, options, "backward", result, *arguments)}


def _call(implementation: str, options: Options, name: str, results: Any, *args: jax.Array) -> Any:
    target = f"jaxlstm_{implementation}_cross_entropy_{name}"
    call = jax.ffi.ffi_call(target, results, vmap_method="broadcast_all")
    return call(*args, smoothing=np.float32(options.smoothing))
