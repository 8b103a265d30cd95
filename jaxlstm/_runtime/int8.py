"""Matrices of int8: their format, and the definition of their product.

ffi/cpu/simd/in_place/int8.h is the kernels' version, and gives the same integer sums.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlstm._runtime.numerics import accumulator

# These are as in ffi/core/types.h.
STRIP, QUAD = 16, 4  # the columns and rows whose weights lie together
MOST_ROWS = 1 << 17  # beyond which a sum might not fit 32 bits
_SMALLEST_RANGE = 2.0**-100  # smaller entries are scaled as for this, so that no factor overflows

Result = TypeVar("Result")
_Static = tuple[tuple[int, int], str, bool]  # the fields of a QuantizedMatrix that are no arrays


@dataclasses.dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix [K, N], as `quantize` makes it. In int8, its leaves are `values` and `scales`.

    The N columns are G groups of W, with a group for each gate. Row 4q + r of column 16s + c in
    group g is `values[g, s, q, c, r]` times that column's scale. The layout is the same everywhere.

    Attributes:
        values: int8 [G, ceil(W / 16), ceil(K / 4), 16, 4], in [-127, 127] and padded with zeros.
        scales: float32 [N].
        shape: (K, N).
        dtype: The name of the type that the matrix had.
        is_int8: False for a kernel that keeps its floats, because it reads a model's input. Then
            `values` is the matrix itself and `scales` is None. The one leaf is called `floats`.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> matrix = jaxlstm.quantize(weights).recurrent_kernel
        >>> print(matrix.values.dtype, matrix.dequantize().shape)
        int8 (8, 32)
    """

    values: jax.Array
    scales: jax.Array | None
    shape: tuple[int, int]
    dtype: str
    is_int8: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self) -> jax.Array:
        """The matrix that this stands for, in float32."""
        if self.scales is None:
            return jnp.asarray(self.values, jnp.float32)
        return unpack(self.values, *self.shape).astype(jnp.float32) * self.scales[None]


Floats = jax.Array | np.ndarray
Matrix = Floats | QuantizedMatrix
# Weights are generic in this, so that a type checker knows whether they are quantised.
MatrixType = TypeVar("MatrixType", bound=Matrix, covariant=True)


def leaves(matrix: QuantizedMatrix) -> dict[str, Any]:
    """By the names that a checkpoint has for them.

    The two forms share no name, since Orbax would silently cast a leaf of one to the other's type.
    """
    if matrix.is_int8:
        return {"values": matrix.values, "scales": matrix.scales}
    return {"floats": matrix.values}


def _flatten(matrix: QuantizedMatrix) -> tuple[list[tuple[Hashable, jax.Array]], _Static]:
    keyed = leaves(matrix).items()
    static = matrix.shape, matrix.dtype, matrix.is_int8
    return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in keyed], static


def _unflatten(static: _Static, arrays: Iterable[jax.Array]) -> QuantizedMatrix:
    values, *scales = arrays
    return QuantizedMatrix(values, scales[0] if scales else None, *static)


def _read_static_fields(data: bytes) -> _Static:
    shape, dtype, *form = json.loads(data)
    return tuple(shape), dtype, form != [False]  # an export of format 2 has only int8


jax.tree_util.register_pytree_with_keys(QuantizedMatrix, _flatten, _unflatten)
QuantizedMatrix.__module__ = "jaxlstm"  # pickles and exports know it by a name that never moves
jax.export.register_pytree_node_serialization(
    QuantizedMatrix,
    serialized_name="jaxlstm.QuantizedMatrix",
    serialize_auxdata=lambda fields: json.dumps(fields).encode(),
    deserialize_auxdata=_read_static_fields,
)


def quantize(name: str, matrix: jax.Array, groups: int = 1) -> QuantizedMatrix:
    """From floats [..., K, N]. Leading axes are a stack of models, and stay on both leaves."""
    shape = matrix.shape[-2], matrix.shape[-1]
    if 0 in shape or shape[0] > MOST_ROWS:
        raise ValueError(
            f"`{name}` must have from 1 to {MOST_ROWS} rows and at least one column to be "
            f"quantised, but has shape {matrix.shape}."
        )
    values, scales = _quantize(matrix, groups)
    check_finite(name, scales)
    return QuantizedMatrix(values, scales, shape, matrix.dtype.name)


def keep_floats(name: str, matrix: jax.Array) -> QuantizedMatrix:
    """From floats [..., K, N], as in `quantize`."""
    check_finite(name, matrix)
    # An infinity that could not be checked would only saturate a gate, where NaN shows.
    values = jnp.where(jnp.isfinite(matrix), matrix, jnp.nan)
    shape = matrix.shape[-2], matrix.shape[-1]
    return QuantizedMatrix(values, None, shape, matrix.dtype.name, is_int8=False)


def check_finite(name: str, weight: jax.Array) -> None:
    """A traced weight has no values to check. Its NaN then reaches the outputs instead."""
    if not isinstance(weight, jax.core.Tracer) and not np.isfinite(weight).all():
        raise ValueError(f"`{name}` must be finite to be quantised, but holds NaN or infinity.")


def check(
    name: str, matrix: QuantizedMatrix, groups: int, may_be_floats: bool = False
) -> QuantizedMatrix:
    """Returns a user's matrix with JAX arrays for leaves, if those fit its shape."""
    if not matrix.is_int8:
        floats = jnp.asarray(matrix.values)
        if not may_be_floats:
            raise ValueError(f"`{name}` must be in int8. Only a layer's `kernel` may keep floats.")
        if floats.shape != matrix.shape or not jnp.issubdtype(floats.dtype, jnp.floating):
            raise ValueError(
                f"`{name}` is a QuantizedMatrix that keeps its floats, which must have shape "
                f"{matrix.shape}, but they are {floats.dtype}{floats.shape}."
            )
        return dataclasses.replace(matrix, values=floats)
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


def check_restored(name: str, weight: object) -> None:
    """A checkpointer gives the leaves as a dict unless its target has a QuantizedMatrix there."""
    if isinstance(weight, Mapping) and set(weight) in ({"values", "scales"}, {"floats"}):
        raise TypeError(
            f"`{name}` is a dict of a QuantizedMatrix's leaves, as when a checkpoint is restored "
            "with no target. Give the checkpointer quantised variables of the same shapes."
        )


def unpack(values: jax.Array, rows: int, columns: int) -> jax.Array:
    """A matrix's `values` as plain int8 [rows, columns]."""
    groups, strips, quads = values.shape[:3]
    padded = values.transpose(2, 4, 0, 1, 3).reshape(quads * QUAD, groups, strips * STRIP)
    return padded[:rows, :, : columns // groups].reshape(rows, columns)


def pack(integers: jax.Array, groups: int = 1) -> jax.Array:
    """Undoes `unpack`."""
    rows, width = len(integers), integers.shape[1] // groups
    _, strips, quads, _, _ = _layout(rows, groups, width)
    padding = (0, quads * QUAD - rows), (0, 0), (0, strips * STRIP - width)
    padded = jnp.pad(integers.reshape(rows, groups, width), padding)
    return padded.reshape(quads, QUAD, groups, strips, STRIP).transpose(2, 3, 0, 4, 1)


def packed_size(rows: int, columns: int) -> int:
    return math.prod(_layout(rows, 1, columns))


def product(x: jax.Array, integers: jax.Array, scales: jax.Array) -> jax.Array:
    """x times an unpacked matrix, in the accumulator's type. Each row of x gets its own scale."""
    return product_p.bind(x, integers, scales)


@jax.jit
def _product(x: jax.Array, integers: jax.Array, scales: jax.Array) -> jax.Array:
    rows, row_scales = _round(x, axis=-1)
    sums = jnp.matmul(rows, integers, preferred_element_type=jnp.int32)
    scaled = sums.astype(jnp.float32) * jnp.expand_dims(scales, range(x.ndim - 1)) * row_scales
    return scaled.astype(accumulator(x.dtype))


def _map_product(
    operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int]:
    if axes[0] is not None and tuple(axes[1:]) == (None, None):
        return product(jnp.moveaxis(operands[0], axes[0], 0), *operands[1:]), 0
    return jax.vmap(_product, tuple(axes))(*operands), 0


# It is a primitive so that a fused loop can find it, and give it to the int8 kernel.
product_p = Primitive("jaxlstm_int8_rows")
product_p.def_impl(_product)
product_p.def_abstract_eval(lambda *types: jax.make_jaxpr(_product)(*types).out_avals[0])
mlir.register_lowering(product_p, mlir.lower_fun(_product, multiple_results=False))
batching.primitive_batchers[product_p] = _map_product


def without_derivative(function: Callable[..., Result]) -> Callable[..., Result]:
    """The function, made to refuse differentiation. The slope of rounding would be a silent 0."""

    def refuse(*_: object) -> NoReturn:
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
    return pack(integers, groups), scales[0]
