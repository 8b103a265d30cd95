"""Checks on users' arguments. Each error names the argument, the rule and what was received."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._runtime import extension

Implementation = Literal["auto", "xla", "simd", "onednn", "cuda"]
Precision = (
    tuple[jax.lax.Precision, jax.lax.Precision] | jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset
)


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))


def array(name: str, value: object) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"`{name}` must be an array of numbers, but got {kind}.") from error


def float_dtype(name: str, value: DTypeLike) -> np.dtype:
    rule = f"`{name}` must be float32, bfloat16, float16 or float64"
    try:
        dtype = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(f"{rule}, but is {value!r}.") from error
    if dtype not in FLOATS:
        raise TypeError(f"{rule}, but is {dtype}.")
    return dtype


def floats(name: str, value: object) -> jax.Array:
    result = array(name, value)
    float_dtype(name, result.dtype)
    return result


def booleans(name: str, value: object) -> jax.Array:
    """Integers are true where not 0. Floats are refused: they may be weights, or 0 and -inf."""
    result = array(name, value)
    if not jnp.isdtype(result.dtype, ("bool", "integral")):
        raise TypeError(f"`{name}` must be boolean or integer, but is {result.dtype}.")
    return result.astype(bool)


def nonzero(name: str, value: object) -> jax.Array:
    """Booleans from any real numbers, for an argument that no additive mask could be meant for."""
    result = array(name, value)
    if not jnp.isdtype(result.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"`{name}` must be boolean, integer or float, but is {result.dtype}.")
    return result.astype(bool)


def lengths(name: str, value: object, limit: int) -> jax.Array:
    """Integers of any type, clamped to [0, limit] as int32. The limit may be symbolic."""
    if jax.export.is_symbolic_dim(limit):
        return jnp.minimum(lengths(name, value, 2**31 - 1), jnp.asarray(limit, jnp.int32))
    if limit >= 2**31:
        raise ValueError(f"`{name}` needs an axis shorter than 2**31, but it has size {limit}.")
    if isinstance(value, np.ndarray | np.generic) and np.issubdtype(value.dtype, np.integer):
        value = np.clip(value, 0, limit)  # first, since JAX would wrap 64-bit values
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be integer, but is {result.dtype}.")
    return jnp.clip(result, 0, min(limit, jnp.iinfo(result.dtype).max)).astype(jnp.int32)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but is {value!r}.")
    return bool(value)


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, but is {value!r}.")
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1, but is {value}.")
    return int(value)


def implementation(
    value: object, names: tuple[str, ...] = ("auto", "xla", *extension.PLATFORMS)
) -> str:
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"`implementation` must be one of {names}, but is {value!r}.")
    return value


def check_shape(name: str, value: Shaped, shape: Sequence[int], why: str, hint: str = "") -> None:
    if value.shape != tuple(shape):
        raise ValueError(
            f"`{name}` must have shape {tuple(shape)}, {why}, but has {value.shape}.{hint}"
        )


def precision(value: Any) -> Precision:
    """What `jax.lax.dot` would make of it now: a pair of `Precision`, or a dot algorithm."""
    if value is None:
        value = jax.config.values["jax_default_matmul_precision"] or "default"
    if isinstance(value, str) and value in jax.lax.DotAlgorithmPreset.__members__:
        value = jax.lax.DotAlgorithmPreset[value]
    if value is jax.lax.DotAlgorithmPreset.DEFAULT:
        value = "default"
    if isinstance(value, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return value
    try:
        left, right = value if isinstance(value, tuple | list) else (value, value)
        return jax.lax.Precision(left), jax.lax.Precision(right)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`precision` must be what `jax.lax.dot` takes, such as None, 'default' or 'highest', "
            f"but is {value!r}."
        ) from error


def shape(name: str, value: Any) -> tuple[Any, ...]:
    """A shape, for which one size may stand. Sizes may be symbolic."""
    try:
        sizes = tuple(
            size if jax.export.is_symbolic_dim(size) else operator.index(size)
            for size in (value if np.iterable(value) else [value])
        )
    except TypeError as error:
        raise TypeError(f"`{name}` must be a tuple of integers, but is {value!r}.") from error
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"`{name}` must have no negative size, but is {value!r}.")
    return sizes


def platform(value: str | None) -> str:
    """The platform's name as lowering rules know it. None means that of the default device."""
    if value is None:
        value = jax.default_backend()
    if value == "gpu":
        return "rocm" if "rocm" in jax.extend.backend.backends() else "cuda"
    if value not in ("cpu", "cuda", "rocm", "tpu"):
        raise ValueError(f"`platform` must be 'cpu', 'cuda', 'rocm' or 'tpu', but is {value!r}.")
    return value
