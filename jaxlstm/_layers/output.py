"""A dense output layer and its loss: everything that the NNX and Linen layers have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._cross_entropy.api import cross_entropy, linear_cross_entropy
from jaxlstm._int8_product.api import int8_product
from jaxlstm._runtime import arguments, int8, numerics
from jaxlstm._softmax.api import log_softmax

KERNEL_INIT = jax.nn.initializers.lecun_normal()
BIAS_INIT = jax.nn.initializers.zeros


class Weights(NamedTuple):
    kernel: (
        Any  # [D, V], which may be a QuantizedMatrix, or an embedding's [V, D] table if it is tied
    )
    bias: jax.Array | None
    is_tied: bool


@dataclasses.dataclass(frozen=True)
class Output:
    """A layer's settings, which `jaxlstm.nnx.SoftmaxOutput` documents."""

    dtype: Any
    precision: Any
    implementation: str

    def __post_init__(self) -> None:
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)

    def log_probabilities(self, x: ArrayLike, weights: Weights) -> jax.Array:
        x = self._cast(x, weights)
        logits = self._logits(x, weights)
        return log_softmax(logits, dtype=x.dtype, implementation=self.implementation)

    def loss(self, x: ArrayLike, weights: Weights, labels: ArrayLike, **options: Any) -> jax.Array:
        if isinstance(weights.kernel, int8.QuantizedMatrix):  # which forms all the logits at once
            options.pop("chunk_size", None)
            logits = self._logits(self._cast(x, weights), weights)
            return cross_entropy(logits, labels, **options, implementation=self.implementation)
        options |= {"precision": self.precision, "implementation": self.implementation}
        x, (kernel, bias, is_tied) = self._cast(x, weights), weights
        return linear_cross_entropy(x, kernel, labels, bias, transposed=is_tied, **options)

    def _logits(self, x: jax.Array, weights: Weights) -> jax.Array:
        kernel, bias, is_tied = weights
        wide = numerics.accumulator(x.dtype)
        if isinstance(kernel, int8.QuantizedMatrix):
            # oneDNN has the softmax that follows, but no int8.
            implementation = "auto" if self.implementation == "onednn" else self.implementation
            logits = int8_product(x, int8.check("kernel", kernel, groups=1), implementation)
        else:
            matrix = (kernel.T if is_tied else kernel).astype(x.dtype)
            logits = jnp.matmul(x, matrix, precision=self.precision, preferred_element_type=wide)
        if bias is not None:
            logits += jnp.expand_dims(bias.astype(x.dtype).astype(wide), range(x.ndim - 1))
        return logits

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


def checked_table(table: jax.Array, in_features: int, classes: int) -> jax.Array:
    """An embedding's table, if it can serve as the kernel."""
    arguments.check_shape("embedding", table, (classes, in_features), "a row for each class")
    return table
