"""A dense output layer and its loss: everything that the NNX and Linen layers have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._cross_entropy import reference, validation
from jaxlstm._cross_entropy.api import cross_entropy_in_chunks, linear_cross_entropy
from jaxlstm._int8_product.api import int8_product
from jaxlstm._runtime import arguments, int8, numerics
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._softmax.api import log_softmax


class Weights(NamedTuple):
    kernel: jax.Array | int8.QuantizedMatrix  # [D, V], or an embedding's [V, D] table if it is tied
    bias: jax.Array | None
    is_tied: bool


@dataclasses.dataclass(frozen=True)
class Output:
    """A layer's settings, which `jaxlstm.nnx.SoftmaxOutput` documents."""

    dtype: DTypeLike | None
    precision: jax.lax.PrecisionLike
    implementation: Implementation
    soft_cap: float | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)
        validation.soft_cap(self.soft_cap)

    def log_probabilities(self, x: ArrayLike, weights: Weights) -> jax.Array:
        x = self._cast(x, weights)
        logits = reference.capped(self._logits(x, weights), validation.soft_cap(self.soft_cap))
        return log_softmax(logits, dtype=x.dtype, implementation=self.implementation)

    def loss(self, x: ArrayLike, weights: Weights, labels: ArrayLike, **options: Any) -> jax.Array:
        x, (kernel, bias, is_tied) = self._cast(x, weights), weights
        for name in ("precision", "implementation", "soft_cap"):
            options.setdefault(name, getattr(self, name))
        if isinstance(kernel, int8.QuantizedMatrix):
            del options["precision"]  # its sums are exact
            logits_of = _int8_layer(kernel, bias)
            return cross_entropy_in_chunks(logits_of, kernel.shape[1], x, labels, **options)
        return linear_cross_entropy(x, kernel, labels, bias, transposed=is_tied, **options)

    def _logits(self, x: jax.Array, weights: Weights) -> jax.Array:
        kernel, bias, is_tied = weights
        if isinstance(kernel, int8.QuantizedMatrix):
            return _int8_layer(kernel, bias)(x, self.implementation)
        matrix = (kernel.T if is_tied else kernel).astype(x.dtype)
        wide = numerics.accumulator(x.dtype)
        logits = jnp.matmul(x, matrix, precision=self.precision, preferred_element_type=wide)
        return _add_bias(logits, bias, x.dtype)

    def _cast(self, x: ArrayLike, weights: Weights) -> jax.Array:
        x, kernel = arguments.floats("x", x), weights.kernel
        inputs = kernel.shape[1 if weights.is_tied else 0]
        if x.shape[-1:] != (inputs,):
            raise ValueError(
                f"The last axis of `x` must have size {inputs}, to match the layer's kernel, "
                f"but `x` has shape {x.shape}."
            )
        with jax.numpy_dtype_promotion("standard"):
            return x.astype(
                jnp.promote_types(x.dtype, kernel.dtype) if self.dtype is None else self.dtype
            )


def _int8_layer(kernel: int8.QuantizedMatrix, bias: jax.Array | None) -> jax.tree_util.Partial:
    """The function from x and an implementation to the logits."""
    return jax.tree_util.Partial(_int8_logits, int8.check("kernel", kernel, groups=1), bias)


def _int8_logits(
    kernel: int8.QuantizedMatrix, bias: jax.Array | None, x: jax.Array, implementation: str
) -> jax.Array:
    # oneDNN has the softmax that follows, but no int8.
    logits = int8_product(x, kernel, "auto" if implementation == "onednn" else implementation)
    return _add_bias(logits, bias, x.dtype)


def _add_bias(logits: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """The bias is rounded to the type that the layer computes in, as every weight is."""
    if bias is None:
        return logits
    return logits + jnp.expand_dims(bias.astype(dtype).astype(logits.dtype), range(logits.ndim - 1))


def checked_table(table: jax.Array, in_features: int, classes: int) -> jax.Array:
    """An embedding's table, if it can serve as the kernel."""
    arguments.check_shape("embedding", table, (classes, in_features), "a row for each class")
    return table
