"""Measures the errors of `jaxlstm.vecmath`. Run it to print the table of docs/vecmath.md."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxlstm import vecmath

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def long_erf(x):
    """NumPy has no extended-precision erf. Every term of this series is positive."""
    size = np.minimum(np.abs(x), 7)
    term = total = size
    for n in range(1, 150):
        term = term * 2 * size * size / (2 * n + 1)
        total = total + term
    return np.copysign(total * np.exp(-size * size) / np.sqrt(np.arctan(np.longdouble(1))), x)


EXACT = {
    "exp": np.exp,
    "log": np.log,
    "erf": lambda x: long_erf(x) if x.dtype == np.longdouble else scipy.special.erf(x),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-np.abs(x))),
}


def inputs(dtype, count):
    """Every value of a 16-bit type. Otherwise the special ones, and `count` from 4 ranges each."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    info = np.finfo(dtype)
    special = np.array([0, 1, np.inf, np.nan, info.smallest_subnormal, info.tiny, info.max], dtype)
    any_bits = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    ranges = (
        rng.uniform(-top, top, count).astype(dtype) for top in (2, 20, 1.2 * np.log(info.max))
    )
    return np.concatenate([special, -special, any_bits, *ranges])


def largest_error(name, dtype, count):
    """In units in the last place. A wrong NaN, infinity or sign of zero counts as infinite."""
    x, info = inputs(dtype, count), jnp.finfo(dtype)
    wide = np.longdouble if dtype == "float64" else np.float64
    with jax.enable_x64(), np.errstate(all="ignore"):
        actual = np.asarray(getattr(vecmath, name)(x, implementation="simd")).astype(wide)
        exact = EXACT[name](x.astype(wide))
        rounded = exact.astype(dtype).astype(wide)
        exponent = np.frexp(np.maximum(np.abs(exact), wide(info.tiny)))[1]
        error = np.abs(actual - exact) / np.ldexp(wide(info.eps), exponent - 1)
        same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
        error = np.where(np.isfinite(rounded), error, np.where(same, 0, np.inf))
        wrong_zero = (x == 0) & (exact == 0) & (np.signbit(actual) != np.signbit(exact))
        return float(np.where(np.isnan(error) | wrong_zero, np.inf, error).max())


if __name__ == "__main__":
    for name in EXACT:
        cells = (f"{largest_error(name, dtype, 1 << 18):.2f}" for dtype in DTYPES)
        print(f"| `{name}` |", " | ".join(cells), "|")
