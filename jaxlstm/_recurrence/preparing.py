"""Brings a call whose shapes are checked to the one form of types.py."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._recurrence import cuda, validation
from jaxlstm._recurrence.cell import Cell
from jaxlstm._recurrence.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime import arguments, axes, sharding
from jaxlstm._runtime.int8 import Floats, Matrix, QuantizedMatrix
from jaxlstm._runtime.numerics import accumulator

_NARROW = {jnp.dtype("bfloat16")}, {jnp.dtype("float16")}  # see `Operands`


def per_unit(weight: Floats, dtype: np.dtype) -> jax.Array:
    """A bias or the peepholes, cast to x's type as every weight is, and then widened."""
    return jnp.asarray(weight).astype(dtype).astype(accumulator(dtype))


def bias_or_zeros(bias: Floats | None, size: int, dtype: np.dtype) -> jax.Array:
    return jnp.zeros(size, accumulator(dtype)) if bias is None else per_unit(bias, dtype)


def prepare(
    cell: Cell,
    x: jax.Array,
    matrices: dict[str, Matrix],
    bias: jax.Array,
    memory: jax.Array,
    h: jax.Array,
    peephole: jax.Array | None = None,
    /,  # so that no keyword of a user's can reach those
    *,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    return_sequences: bool = True,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[Options, Operands]:
    """Casts the arrays, and checks the options that both cells have."""
    if checkpoint_every is not None:
        checkpoint_every = arguments.count("checkpoint_every", checkpoint_every)
    reverse, cast = _check_reverse(reverse), _cast_matrices(matrices, x.dtype)
    masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
    options = Options(
        implementation=arguments.implementation(implementation),
        dtype=x.dtype,
        batch_rank=x.ndim - 2,
        time_major=bool(time_major),
        reverse=reverse if isinstance(reverse, bool) else None,
        precision=arguments.precision(precision),
        cell=cell,
        projected="projection" in matrices,
        checkpoint_every=checkpoint_every,
        cuda_kernel=cuda.forced_kernel.get(),
        masking=tuple(name for name, value in masking.items() if value is not None),
        int8_matrices=tuple(name for name in matrices if f"{name}_scales" in cast),
        return_sequences=arguments.flag("return_sequences", return_sequences),
    )
    return options, Operands(
        x,
        **cast,
        bias=bias,
        memory=memory.astype(accumulator(x.dtype)),
        h=h.astype(x.dtype),
        flags=_flags(options, x, reverse, **masking) if options.masking else None,
        reverse=None if isinstance(reverse, bool) else reverse,
        peephole=peephole,
    )


def _cast_matrices(matrices: dict[str, Matrix], dtype: np.dtype) -> axes.Values:
    """The matrices as `Operands` holds them, for an x of this type."""
    floats: axes.Values = {}
    in_int8: axes.Values = {}
    for name, matrix in matrices.items():
        if not isinstance(matrix, QuantizedMatrix):
            floats[name] = jnp.asarray(matrix)
        elif matrix.scales is not None:
            in_int8 |= {name: matrix.values, f"{name}_scales": matrix.scales}
        else:
            floats[name] = matrix.values
    stay_narrow = dtype == jnp.float32 and {m.dtype for m in floats.values()} in _NARROW
    return in_int8 | {name: m if stay_narrow else m.astype(dtype) for name, m in floats.items()}


def _check_reverse(reverse: object) -> bool | jax.Array:
    if not isinstance(reverse, jax.Array | np.ndarray):
        return arguments.flag("reverse", reverse)
    if reverse.shape != () or reverse.dtype != bool:
        raise TypeError(
            f"`reverse` must be a boolean scalar, but is {reverse.dtype} of shape {reverse.shape}."
        )
    return jnp.asarray(reverse)


def _flags(
    options: Options,
    x: jax.Array,
    reverse: bool | jax.Array,
    seq_lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> jax.Array:
    """Folds lengths, mask and resets into one byte for each step of each row."""
    axis, shape = options.time_axis, x.shape[:-1]
    given = {
        name: axes.NamedArray(
            validation.per_step(name, value, shape, options.time_major), options.axes_of("flags")
        )
        for name, value in {"mask": mask, "reset": reset}.items()
        if value is not None
    }
    if seq_lengths is not None:
        lengths = arguments.lengths("seq_lengths", seq_lengths, shape[axis])
        batch = validation.batch_shape(x, options.time_major)
        arguments.check_shape("seq_lengths", lengths, batch, "the batch axes of `x`")
        given["seq_lengths"] = axes.NamedArray(lengths, options.batch_axes)
    # On an explicit mesh they may be sharded in ways that disagree, or along time.
    aligned = axes.values(sharding.align(given))
    time = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    inside = jnp.ones(shape, bool)
    if seq_lengths is not None:
        inside = time < jnp.expand_dims(aligned["seq_lengths"], axis)
    live = inside if mask is None else inside & aligned["mask"]
    flags = live.astype(jnp.uint8) * LIVE
    if reset is not None:
        starts = inside & aligned["reset"]
        # Going backward, the boundary between t - 1 and t is met on reaching t - 1.
        ends = jnp.roll(starts & (time > 0), -1, axis)
        flags |= jnp.where(reverse, ends, starts).astype(jnp.uint8) * RESET
    return flags
