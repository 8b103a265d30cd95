"""`reference.forward` and `reference.backward` as FFI calls, on one device's arrays.

ffi/xla/softmax_buffers.h is the other side. Handlers take any number of batch axes, and by_row.py
has given every array the mapped ones. Only targets may lack some, which then have size 1.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cross_entropy.types import Options, Passes
from jaxlstm._runtime import extension
from jaxlstm._runtime.axes import Values


def passes(implementation: str) -> Passes:
    both = Passes(
        functools.partial(_forward, implementation), functools.partial(_backward, implementation)
    )
    return both._replace(materialise=_materialise) if implementation == "simd" else both


def _materialise(logits: jax.Array) -> jax.Array:
    """Makes XLA write the logits once for both passes.

    The backward pass overwrites them, so XLA gives it a copy. It drops a copy that is not needed,
    unless it has fused it with the op that makes the logits, which then runs twice.
    """
    result = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    return extension.ffi_call("jaxlstm_simd_cross_entropy_logits", result, aliases={0: 0})(logits)


def _forward(
    implementation: str,
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    targets: jax.Array | None,
) -> Values:
    types = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (labels.shape, (*labels.shape, 2))]
    logits = jnp.moveaxis(logits, options.axis, _native_axis(implementation, options))
    if implementation == "simd" and not options.has_residuals:
        (loss,) = _call(implementation, options, "forward", types[:1], logits, labels, targets)
        return {"loss": loss}
    loss, parts = _call(implementation, options, "forward", types, logits, labels, targets)
    return {"loss": loss, "largest": parts[..., 0], "log_sum": parts[..., 1]}


def _backward(
    implementation: str,
    options: Options,
    logits: jax.Array,
    labels: jax.Array,
    targets: jax.Array | None,
    residuals: Values,
    dloss: jax.Array,
    dlse: jax.Array | None,
) -> jax.Array:
    axis = _native_axis(implementation, options)
    logits = jnp.moveaxis(logits, options.axis, axis)
    parts = jnp.stack([residuals["largest"], residuals["log_sum"]], -1)
    types = [jax.ShapeDtypeStruct(logits.shape, logits.dtype)]
    arguments = logits, labels, targets, parts, dloss, dlse
    (dlogits,) = _call(implementation, options, "backward", types, *arguments)
    return jnp.moveaxis(dlogits, axis, options.axis)


def _native_axis(implementation: str, options: Options) -> int:
    """CUDA's kernels take the classes last."""
    return options.axis if implementation == "simd" else -1


def _call(
    implementation: str,
    options: Options,
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *arguments: jax.Array | None,
) -> Sequence[jax.Array]:
    attributes: dict[str, np.generic | bool] = {"smoothing": np.float32(options.smoothing)}
    if implementation == "simd":
        attributes |= {"axis": np.int64(options.axis), "has_targets": options.has_dense_targets}
        attributes["has_residuals"] = options.has_residuals
    target = f"jaxlstm_{implementation}_cross_entropy_{name}"
    in_place = name == "backward" and implementation == "simd" and options.logits_are_temporary
    call = extension.ffi_call(target, results, "expand_dims", {0: 0} if in_place else None)
    return call(*(array for array in arguments if array is not None), **attributes)
