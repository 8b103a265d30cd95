"""A dense output layer and its loss: everything that the NNX and Linen layers have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._cross_entropy.api import linear_cross_entropy
from jaxlstm._runtime import arguments, numerics
from jaxlstm._softmax.api import log_softmax

KERNEL_INIT = jax.nn.initializers.lecun_normal()
BIAS_INIT = jax.nn.initializers.zeros


class Weights(NamedTuple):
    kernel: jax.Array  # [D, V], or an embedding's [V, D] table if it is tied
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
        wide, kernel = numerics.accumulator(x.dtype), weights.kernel.astype(x.dtype)
        logits = jnp.matmul(
            x,
            kernel.T if weights.is_tied else kernel,
            precision=self.precision,
            preferred_element_type=wide,
        )
        if weights.bias is not None:
            logits += jnp.expand_dims(weights.bias.astype(x.dtype).astype(wide), range(x.ndim - 1))
        return log_softmax(logits, dtype=x.dtype, implementation=self.implementation)

    def loss(self, x: ArrayLike, weights: Weights, labels: ArrayLike, **options: Any) -> jax.Array:
        options |= {"precision": self.precision, "implementation": self.implementation}
        x, (kernel, bias, is_tied) = self._cast(x, weights), weights
        return linear_cross_entropy(x, kernel, labels, bias, transposed=is_tied, **options)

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
