"""Checks the arguments of `lstm`, and brings them to the form that implementations take."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._lstm import cuda
from jaxlstm._lstm.cell import STANDARD, Cell
from jaxlstm._lstm.types import LIVE, RESET, Carry, LSTMWeights, Operands, Options
from jaxlstm._runtime import arguments
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.numerics import accumulator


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
    activations: Any = STANDARD,
    cell_clip: Any = None,
    precision: Any = None,
    checkpoint_every: Any = None,
    implementation: Any = "auto",
) -> tuple[Options, Operands]:
    if checkpoint_every is not None:
        checkpoint_every = arguments.count("checkpoint_every", checkpoint_every)
    time_major = arguments.flag("time_major", time_major)
    reverse = _check_reverse(reverse)
    x = arguments.floats("x", x)
    if x.ndim < 2:
        layout = "[T, *batch, D]" if time_major else "[*batch, T, D]"
        raise ValueError(f"`x` must have shape {layout}, but has {x.shape}.")
    steps = x.shape[0 if time_major else -2]
    if not is_symbolic(steps) and steps >= 2**31:
        raise ValueError(f"`x` must have fewer than 2**31 steps, but has {steps}.")
    weights = check_weights(weights)
    check_width("x", x, weights)

    masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
    options = Options(
        implementation=arguments.implementation(implementation),
        dtype=x.dtype,
        batch_rank=x.ndim - 2,
        time_major=time_major,
        reverse=reverse if isinstance(reverse, bool) else None,
        precision=arguments.precision(precision),
        cell=Cell.check(activations, cell_clip, weights.peephole is not None),
        projected=weights.projection is not None,
        checkpoint_every=checkpoint_every,
        cuda_kernel=cuda.forced_kernel.get(),
        masking=tuple(name for name, value in masking.items() if value is not None),
    )
    batch = x.shape[1:-1] if time_major else x.shape[:-2]
    c, h = _check_carry(carry, batch, weights, x.dtype)
    kernel, recurrent, bias, peephole, projection = jax.tree.map(
        lambda w: w.astype(x.dtype), weights
    )
    vectors = jnp.zeros(kernel.shape[1], x.dtype) if bias is None else bias
    if peephole is not None:
        vectors = jnp.concatenate([vectors, peephole.ravel()])
    flags = _flags(options, x.shape[:-1], batch, reverse, **masking) if options.masking else None
    return options, Operands(
        x=x,
        kernel=kernel,
        recurrent_kernel=recurrent,
        vectors=vectors,
        c=c,
        h=h,
        flags=flags,
        reverse=reverse if options.reverse is None else None,
        projection=projection,
    )


def check_weights(weights: Any) -> LSTMWeights:
    """Returns the weights as JAX arrays whose shapes fit each other."""
    if not isinstance(weights, LSTMWeights):
        raise TypeError(
            f"`weights` must be a jaxlstm.LSTMWeights, but is a {type(weights).__name__}."
        )
    weights = LSTMWeights._make(
        None
        if value is None and name in LSTMWeights._field_defaults
        else arguments.floats(f"weights.{name}", value)
        for name, value in weights._asdict().items()
    )
    kernel, recurrent, bias, peephole, projection = weights
    if projection is not None:
        if projection.ndim != 2:
            raise ValueError(
                f"`weights.projection` must have shape [H, P], but has {projection.shape}."
            )
        why = f"[P, 4H] to match `weights.projection` of shape {projection.shape}"
        shape = projection.shape[1], 4 * projection.shape[0]
        arguments.check_shape("weights.recurrent_kernel", recurrent, shape, why)
    elif recurrent.ndim != 2 or recurrent.shape[1] != 4 * recurrent.shape[0]:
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
    if bias is not None:
        arguments.check_shape("weights.bias", bias, (gates,), why)
    if peephole is not None:
        arguments.check_shape("weights.peephole", peephole, (3, gates // 4), why)
    return weights


def check_width(name: str, x: jax.Array, weights: LSTMWeights) -> None:
    if x.shape[-1:] != weights.kernel.shape[:1]:
        raise ValueError(
            f"The last axis of `{name}` must have size {weights.kernel.shape[0]}, to match "
            f"`weights.kernel` of shape {weights.kernel.shape}, but `{name}` has shape {x.shape}."
        )


def zeros(batch: tuple[int, ...], weights: LSTMWeights, dtype: Any) -> Carry:
    outputs, gates = weights.recurrent_kernel.shape
    c = jnp.zeros((*batch, gates // 4), accumulator(dtype))
    return Carry(c, jnp.zeros((*batch, outputs), dtype))


def _check_reverse(reverse: Any) -> Any:
    if not isinstance(reverse, jax.Array | np.ndarray):
        return arguments.flag("reverse", reverse)
    if reverse.shape != () or reverse.dtype != bool:
        raise TypeError(
            f"`reverse` must be a boolean scalar, but is {reverse.dtype} of shape {reverse.shape}."
        )
    return jnp.asarray(reverse)


def _check_carry(
    carry: Any, batch: tuple[int, ...], weights: LSTMWeights, dtype: np.dtype
) -> Carry:
    if carry is None:
        return zeros(batch, weights, dtype)
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        length = f" of {len(carry)}" if isinstance(carry, tuple | list) else ""
        raise TypeError(f"`carry` must be a pair (c, h), but is a {type(carry).__name__}{length}.")
    c, h = arguments.floats("carry.c", carry[0]), arguments.floats("carry.h", carry[1])
    outputs, gates = weights.recurrent_kernel.shape
    why = "the batch axes of `x` and then the {} of `weights.recurrent_kernel`".format
    arguments.check_shape("carry.c", c, (*batch, gates // 4), why("H"))
    arguments.check_shape(
        "carry.h", h, (*batch, outputs), why("H" if weights.projection is None else "P")
    )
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
        value = arguments.booleans(name, value)
        swapped = Counter(value.shape) == Counter(shape)
        hint = f" Check the order of its axes: `time_major` is {options.time_major}." * swapped
        arguments.check_shape(name, value, shape, "that of `x` without its last axis", hint)
        return value

    time = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    inside = jnp.ones(shape, bool)
    if seq_lengths is not None:
        lengths = arguments.lengths("seq_lengths", seq_lengths, shape[axis])
        arguments.check_shape("seq_lengths", lengths, batch, "the batch axes of `x`")
        inside = time < jnp.expand_dims(lengths, axis)
    live = inside if mask is None else inside & per_step("mask", mask)
    flags = live.astype(jnp.uint8) * LIVE
    if reset is not None:
        starts = inside & per_step("reset", reset)
        # Going backward, the boundary between t - 1 and t is met on reaching t - 1.
        ends = jnp.roll(starts & (time > 0), -1, axis)
        flags |= jnp.where(reverse, ends, starts).astype(jnp.uint8) * RESET
    return flags
