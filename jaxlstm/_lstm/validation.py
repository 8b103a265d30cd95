"""Checks the arguments of `lstm`, and brings them to the form that implementations take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm import _arguments
from jaxlstm._lstm import cuda
from jaxlstm._lstm.types import LIVE, RESET, Carry, LSTMWeights, Operands, Options
from jaxlstm._numerics import accumulator


def prepare(
    x: Any,
    weights: Any,
    carry: Any = None,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    reverse: Any = False,
    time_major: Any = False,
    precision: Any = None,
    implementation: Any = "auto",
) -> tuple[Options, Operands]:
    time_major = _arguments.flag("time_major", time_major)
    reverse = _check_reverse(reverse)
    x = _arguments.floats("x", x)
    if x.ndim < 2:
        layout = "[T, *batch, D]" if time_major else "[*batch, T, D]"
        raise ValueError(f"`x` must have shape {layout}, but has {x.shape}.")
    weights = check_weights(weights)
    check_width("x", x, weights)

    masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
    options = Options(
        implementation=_arguments.implementation(implementation),
        dtype=x.dtype,
        batch_rank=x.ndim - 2,
        time_major=time_major,
        precision=_arguments.precision(precision),
        single_step=x.shape[0 if time_major else -2] == 1,
        cuda_kernel=cuda.forced_kernel.get(),
        masking=tuple(name for name, value in masking.items() if value is not None),
    )
    batch = x.shape[1:-1] if time_major else x.shape[:-2]
    c, h = _check_carry(carry, batch, weights.recurrent_kernel.shape[0], x.dtype)
    bias = jnp.zeros(weights.kernel.shape[1], x.dtype) if weights.bias is None else weights.bias
    narrow = (w.astype(x.dtype) for w in (weights.kernel, weights.recurrent_kernel, bias))
    flags = _flags(options, x.shape[:-1], batch, reverse, **masking) if options.masking else None
    return options, Operands._make((x, *narrow, c, h, flags, reverse))


def check_weights(weights: Any) -> LSTMWeights:
    """Returns the weights as JAX arrays whose shapes fit each other."""
    if not isinstance(weights, LSTMWeights):
        raise TypeError(
            f"`weights` must be a jaxlstm.LSTMWeights, but is a {type(weights).__name__}."
        )
    for field in ("peephole", "projection"):
        if getattr(weights, field) is not None:
            raise ValueError(f"`weights.{field}` must be None: this version does not support it.")
    kernel = _arguments.floats("weights.kernel", weights.kernel)
    recurrent = _arguments.floats("weights.recurrent_kernel", weights.recurrent_kernel)
    if recurrent.ndim != 2 or recurrent.shape[1] != 4 * recurrent.shape[0]:
        transposed = recurrent.ndim == 2 and recurrent.shape[0] == 4 * recurrent.shape[1]
        raise ValueError(
            f"`weights.recurrent_kernel` must have shape [H, 4H], but has {recurrent.shape}."
            + (" Weights from PyTorch need transposing." if transposed else "")
        )
    gates = recurrent.shape[1]
    why = f"to match `weights.recurrent_kernel` of shape {recurrent.shape}"
    if kernel.ndim != 2 or kernel.shape[1] != gates:
        raise ValueError(
            f"`weights.kernel` must have shape [D, {gates}], {why}, but has {kernel.shape}."
        )
    if weights.bias is None:
        return LSTMWeights(kernel, recurrent)
    bias = _arguments.floats("weights.bias", weights.bias)
    _arguments.check_shape("weights.bias", bias, (gates,), why)
    return LSTMWeights(kernel, recurrent, bias)


def check_width(name: str, x: jax.Array, weights: LSTMWeights) -> None:
    if x.shape[-1:] != weights.kernel.shape[:1]:
        raise ValueError(
            f"The last axis of `{name}` must have size {weights.kernel.shape[0]}, to match "
            f"`weights.kernel` of shape {weights.kernel.shape}, but `{name}` has shape {x.shape}."
        )


def zeros(shape: tuple[int, ...], dtype: Any) -> Carry:
    return Carry(jnp.zeros(shape, accumulator(dtype)), jnp.zeros(shape, dtype))


def _check_reverse(reverse: Any) -> Any:
    if not isinstance(reverse, jax.Array | np.ndarray):
        return _arguments.flag("reverse", reverse)
    if reverse.shape != () or reverse.dtype != bool:
        raise TypeError(
            f"`reverse` must be a boolean scalar, but is {reverse.dtype} of shape {reverse.shape}."
        )
    return jnp.asarray(reverse)


def _check_carry(carry: Any, batch: tuple[int, ...], units: int, dtype: np.dtype) -> Carry:
    shape = (*batch, units)
    if carry is None:
        return zeros(shape, dtype)
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        length = f" of {len(carry)}" if isinstance(carry, tuple | list) else ""
        raise TypeError(f"`carry` must be a pair (c, h), but is a {type(carry).__name__}{length}.")
    c, h = _arguments.floats("carry.c", carry[0]), _arguments.floats("carry.h", carry[1])
    why = "the batch axes of `x` and then the H of `weights.recurrent_kernel`"
    _arguments.check_shape("carry.c", c, shape, why)
    _arguments.check_shape("carry.h", h, shape, why)
    return Carry(c.astype(accumulator(dtype)), h.astype(dtype))


def _flags(
    options: Options,
    shape: tuple[int, ...],
    batch: tuple[int, ...],
    reverse: Any,
    seq_lengths: Any,
    mask: Any,
    reset: Any,
) -> jax.Array:
    """Folds lengths, mask and resets into one byte for each step of each row."""
    axis = options.time_axis

    def per_step(name: str, value: Any) -> jax.Array:
        value = _arguments.booleans(name, value)
        swapped = sorted(value.shape) == sorted(shape)
        hint = f" Check the order of its axes: `time_major` is {options.time_major}." * swapped
        _arguments.check_shape(name, value, shape, "that of `x` without its last axis", hint)
        return value

    time = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    inside = jnp.ones(shape, bool)
    if seq_lengths is not None:
        lengths = _arguments.lengths("seq_lengths", seq_lengths, shape[axis])
        _arguments.check_shape("seq_lengths", lengths, batch, "the batch axes of `x`")
        inside = time < jnp.expand_dims(lengths, axis)
    live = inside if mask is None else inside & per_step("mask", mask)
    flags = live.astype(jnp.uint8) * LIVE
    if reset is not None:
        starts = inside & per_step("reset", reset)
        # Going backward, the boundary between t - 1 and t is met on reaching t - 1.
        ends = jnp.roll(starts & (time > 0), -1, axis)
        flags |= jnp.where(reverse, ends, starts).astype(jnp.uint8) * RESET
    return flags
