"""Matrices of int8: their format, and the definition of their product.

ffi/cpu/simd/in_place/int8.h is the kernels' version, and gives the same integer sums.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._runtime.numerics import accumulator

# These are as in ffi/core/types.h.
STRIP, QUAD = 16, 4  # the columns and rows whose weights lie together
MOST_ROWS = 1 << 17  # beyond which a sum might not fit 32 bits
_SMALLEST_RANGE = 2.0**-100  # smaller entries are scaled as for this, so that no factor overflows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix [K, N] in int8, as `quantize` makes it. Its leaves are `values` and `scales`.

    The N columns are G groups of W, with a group for each gate. Row 4q + r of column 16s + c in
    group g is `values[g, s, q, c, r]` times that column's scale. The layout is the same everywhere.

    Attributes:
        values: int8 [G, ceil(W / 16), ceil(K / 4), 16, 4], in [-127, 127] and padded with zeros.
        scales: float32 [N].
        shape: (K, N).
        dtype: The name of the type that the matrix had.

    Example:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> matrix = jaxlstm.quantize(weights).kernel
        >>> print(matrix.values.dtype, matrix.dequantize().shape)
        int8 (3, 32)
    """

    values: jax.Array
    scales: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self) -> jax.Array:
        """The matrix that this stands for, in float32."""
        return unpack(self.values, *self.shape).astype(jnp.float32) * self.scales[None]


def _read_static_fields(data: bytes) -> tuple[tuple[int, ...], str]:
    shape, dtype = json.loads(data)
    return tuple(shape), dtype


QuantizedMatrix.__module__ = "jaxlstm"  # pickles and exports know it by a name that never moves
jax.export.register_pytree_node_serialization(
    QuantizedMatrix,
    serialized_name="jaxlstm.QuantizedMatrix",
    serialize_auxdata=lambda fields: json.dumps(fields).encode(),
    deserialize_auxdata=_read_static_fields,
)


def quantize(name: str, matrix: jax.Array, groups: int = 1) -> QuantizedMatrix:
    """From floats [..., K, N]. Leading axes are a stack of models, and stay on both leaves."""
    shape = matrix.shape[-2:]
    if 0 in shape or shape[0] > MOST_ROWS:
        raise ValueError(
            f"`{name}` must have from 1 to {MOST_ROWS} rows and at least one column to be "
            f"quantised, but has shape {matrix.shape}."
        )
    values, scales = _quantize(matrix, groups)
    check_finite(name, scales)
    return QuantizedMatrix(values, scales, shape, matrix.dtype.name)


def check_finite(name: str, weight: jax.Array) -> None:
    """A traced weight has no values to check. Its NaN then reaches the outputs instead."""
    if not isinstance(weight, jax.core.Tracer) and not np.isfinite(weight).all():
        raise ValueError(f"`{name}` must be finite to be quantised, but holds NaN or infinity.")


def check(name: str, matrix: QuantizedMatrix, groups: int) -> QuantizedMatrix:
    """Returns a user's matrix with JAX arrays for leaves, if those fit its shape."""
    values, scales = jnp.asarray(matrix.values), jnp.asarray(matrix.scales)
    rows, columns = matrix.shape
    expected = f"int8{_layout(rows, groups, columns // groups)}", f"float32{(columns,)}"
    found = tuple(f"{leaf.dtype}{leaf.shape}" for leaf in (values, scales))
    if found != expected:
        raise ValueError(
            f"`{name}` is a QuantizedMatrix of shape {matrix.shape}, so its values and scales must "
            f"be {' and '.join(expected)}, but they are {' and '.join(found)}."
        )
    return dataclasses.replace(matrix, values=values, scales=scales)


def unpack(values: jax.Array, rows: int, columns: int) -> jax.Array:
    """A matrix's `values` as plain int8 [rows, columns]."""
    groups, strips, quads = values.shape[:3]
    padded = values.transpose(2, 4, 0, 1, 3).reshape(quads * QUAD, groups, strips * STRIP)
    return padded[:rows, :, : columns // groups].reshape(rows, columns)


def product(x: jax.Array, integers: jax.Array, scales: jax.Array) -> jax.Array:
    """x times an unpacked matrix, in the accumulator's type. Each row of x gets its own scale."""
    rows, row_scales = _round(x, axis=-1)
    sums = jnp.matmul(rows, integers, preferred_element_type=jnp.int32)
    scaled = sums.astype(jnp.float32) * jnp.expand_dims(scales, range(x.ndim - 1)) * row_scales
    return scaled.astype(accumulator(x.dtype))


def without_derivative(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, made to refuse differentiation. The slope of rounding would be a silent 0."""

    def refuse(*_: Any) -> Any:
        raise TypeError(
            "Quantised weights are for inference, and cannot be differentiated. Train the float "
            "weights and quantise them afterwards, or put `jax.lax.stop_gradient` on all the "
            "inputs of this layer."
        )

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(refuse)
    return wrapped


def _layout(rows: int, groups: int, width: int) -> tuple[int, ...]:
    return groups, -(-width // STRIP), -(-rows // QUAD), STRIP, QUAD


def _round(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """int8, and the scale of each line along the axis, which is NaN unless the line is finite."""
    x = x.astype(jnp.float32)
    # As integers, sizes keep their order, and NaN comes after infinity on every platform.
    sizes = jax.lax.bitcast_convert_type(jnp.abs(x), jnp.int32).max(axis, keepdims=True)
    largest = jax.lax.bitcast_convert_type(sizes, jnp.float32)
    is_finite, bound = jnp.isfinite(largest), jnp.maximum(largest, _SMALLEST_RANGE)
    integers = jnp.where(is_finite, jnp.round(x * (127 / bound)), 0).astype(jnp.int8)
    return integers, jnp.where(is_finite, bound / 127, jnp.nan)


@jax.jit(static_argnums=1)
def _quantize(matrix: jax.Array, groups: int) -> tuple[jax.Array, jax.Array]:
    if matrix.ndim > 2:
        return jax.vmap(lambda one: _quantize(one, groups))(matrix)
    integers, scales = _round(matrix, axis=0)
    rows, width = len(matrix), matrix.shape[1] // groups
    _, strips, quads, _, _ = _layout(rows, groups, width)
    padding = (0, quads * QUAD - rows), (0, 0), (0, strips * STRIP - width)
    padded = jnp.pad(integers.reshape(rows, groups, width), padding)
    return padded.reshape(quads, QUAD, groups, strips, STRIP).transpose(2, 3, 0, 4, 1), scales[0]
