"""The public softmax functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._runtime import arguments, axes, numerics, sharding, temporaries
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._softmax import dispatch, gradient, reference
from jaxlstm._softmax.types import Options


def softmax(
    x: ArrayLike,
    axis: int = -1,
    where: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """exp(x / temperature), normalised along an axis. Sums are in float32 or wider.

    A masked entry gives 0, and neither it nor its cotangent has any effect, even if NaN.

    Args:
        x: Floats of any shape.
        axis: The axis to normalise.
        where: Booleans that broadcast to `x`. Entries where it is false are masked.
        lengths: Integers with the shape of `x` without `axis`. Entries from there on are masked.
        temperature: A positive scalar. It may be traced and differentiated.
        dtype: The result's type. The default is that of `x`.
        implementation: "auto", "xla", "simd", "onednn" or "cuda", as in `lstm`.

    Examples:
        >>> print(jaxlstm.softmax(jnp.zeros((2, 4), jnp.float16), lengths=jnp.array([4, 2])))
        [[0.25 0.25 0.25 0.25]
         [0.5  0.5  0.   0.  ]]
    """
    return _normalise(x, axis, where, lengths, temperature, dtype, implementation)


def log_softmax(
    x: ArrayLike,
    axis: int = -1,
    where: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The logarithm of `softmax`, with the same arguments. A masked entry gives -inf.

    Examples:
        >>> logits = jnp.zeros((2, 1000), jnp.float16)
        >>> print(jaxlstm.log_softmax(logits, dtype=jnp.float32).dtype)
        float32
    """
    return _normalise(x, axis, where, lengths, temperature, dtype, implementation, log=True)


def softmin(
    x: ArrayLike,
    axis: int = -1,
    where: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`softmax` of -x, with the same arguments.

    Examples:
        >>> distances = jnp.array([3.0, 1.0, 2.0])
        >>> print(jaxlstm.softmin(distances, temperature=0.5).argmax())
        1
    """
    return _normalise(x, axis, where, lengths, temperature, dtype, implementation, sign=-1)


def _normalise(
    x: ArrayLike,
    axis: int,
    where: ArrayLike | None,
    lengths: ArrayLike | None,
    temperature: ArrayLike,
    dtype: DTypeLike | None,
    implementation: str,
    log: bool = False,
    sign: int = 1,
) -> jax.Array:
    x = arguments.floats("x", x)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"`axis` must be one integer, but is {axis!r}.")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"`axis` must be an axis of `x`, which has shape {x.shape}, but is {axis}."
        )
    axis = int(axis) % x.ndim
    dtype = x.dtype if dtype is None else arguments.float_dtype("dtype", dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    scale = _reciprocal(temperature, sign, numerics.accumulator(x.dtype, dtype))
    masks = _masks(x, axis, where, lengths)
    is_traced = isinstance(temperature, jax.core.Tracer)
    options = Options(
        implementation=arguments.implementation(implementation),
        log=log,
        x_dtype=x.dtype,
        y_dtype=dtype,
        rank=x.ndim,
        axis=axis,
        masked=bool(masks),
        scaled=is_traced or bool(scale != 1),
        x_is_temporary=temporaries.is_temporary(x),
    )
    return _run(options, x, scale, masks)


@functools.partial(jax.jit, static_argnums=0)
def _run(options: Options, x: jax.Array, scale: jax.Array, masks: list[jax.Array]) -> jax.Array:
    may_be_native = dispatch.request(options).may_be_native()  # which raises if it is refused
    if x.size == 0:
        return x.astype(options.y_dtype)
    values = {"x": x, "scale": scale}
    if masks:
        whole = (jnp.broadcast_to(mask, x.shape) for mask in masks)
        values["mask"] = functools.reduce(jnp.logical_and, whole)
    operands = sharding.align(axes.named(values, options.axes_of))
    if may_be_native:
        return gradient.SOFTMAX(options, operands)["y"].value
    return reference.forward(options, **axes.values(operands))


def _reciprocal(temperature: ArrayLike, sign: int, dtype: np.dtype) -> jax.Array | np.ndarray:
    """sign / temperature."""
    is_traced = isinstance(temperature, jax.core.Tracer)
    value = jnp.asarray(temperature) if is_traced else np.asarray(temperature)
    if value.shape or not jnp.isdtype(value.dtype, ("real floating", "integral")):
        raise TypeError(f"`temperature` must be one real number, but is {temperature!r}.")
    if is_traced:
        return sign / value.astype(dtype)
    tiny = float(jnp.finfo(dtype).tiny)
    if not tiny <= float(value) <= 1 / tiny:
        raise ValueError(f"`temperature` must be positive and finite in {dtype}, but is {value}.")
    return np.asarray(sign / float(value), dtype)


def _masks(
    x: jax.Array, axis: int, where: ArrayLike | None, lengths: ArrayLike | None
) -> list[jax.Array]:
    masks = []
    if where is not None:
        where = arguments.booleans("where", where)
        sizes = zip(where.shape[::-1], x.shape[::-1], strict=False)
        if where.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"`where` must broadcast to `x`, {x.shape}, but has shape {where.shape}."
            )
        masks.append(where)
    if lengths is not None:
        lengths = arguments.lengths("lengths", lengths, x.shape[axis])
        rest = x.shape[:axis] + x.shape[axis + 1 :]
        arguments.check_shape("lengths", lengths, rest, "that of `x` without `axis`")
        masks.append(
            jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) < jnp.expand_dims(lengths, axis)
        )
    return masks
