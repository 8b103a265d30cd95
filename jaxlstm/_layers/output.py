"""A dense output layer and its loss: everything that the NNX and Linen layers have in common."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy.api import cross_entropy, linear_cross_entropy
from jaxlstm._int8_product.api import int8_product
from jaxlstm._runtime import arguments, int8, numerics
from jaxlstm._softmax.api import log_softmax

KERNEL_INIT = jax.nn.initializers.lecun_normal()
BIAS_INIT = jax.nn.initializers.zeros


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

    def log_probabilities(self, x: Any, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        x = self._cast(x, kernel)
        logits = self._logits(x, kernel, bias)
        return log_softmax(logits, dtype=x.dtype, implementation=self.implementation)

    def loss(
        self, x: Any, kernel: jax.Array, bias: jax.Array | None, labels: Any, **options: Any
    ) -> jax.Array:
        if isinstance(kernel, int8.QuantizedMatrix):  # which forms all the logits at once
            options.pop("chunk_size", None)
            logits = self._logits(self._cast(x, kernel), kernel, bias)
            return cross_entropy(logits, labels, **options, implementation=self.implementation)
        options |= {"precision": self.precision, "implementation": self.implementation}
        return linear_cross_entropy(self._cast(x, kernel), kernel, labels, bias, **options)

    def _logits(self, x: jax.Array, kernel: Any, bias: jax.Array | None) -> jax.Array:
        wide = numerics.accumulator(x.dtype)
        if isinstance(kernel, int8.QuantizedMatrix):
            # oneDNN has the softmax that follows, but no int8.
            implementation = "auto" if self.implementation == "onednn" else self.implementation
            logits = int8_product(x, int8.check("kernel", kernel, groups=1), implementation)
        else:
            logits = jnp.matmul(
                x, kernel.astype(x.dtype), precision=self.precision, preferred_element_type=wide
            )
        if bias is not None:
            logits += jnp.expand_dims(bias.astype(x.dtype).astype(wide), range(x.ndim - 1))
        return logits

    def _cast(self, x: Any, kernel: Any) -> jax.Array:
        x = arguments.floats("x", x)
        if x.shape[-1:] != kernel.shape[:1]:
            raise ValueError(
                f"The last axis of `x` must have size {kernel.shape[0]}, to match the layer's "
                f"kernel, but `x` has shape {x.shape}."
            )
        with jax.numpy_dtype_promotion("standard"):
            return x.astype(
                jnp.promote_types(x.dtype, kernel.dtype) if self.dtype is None else self.dtype
            )


def tied_kernel(table: jax.Array, in_features: int, classes: int) -> jax.Array:
    """The kernel that shares an embedding's table."""
    arguments.check_shape("embedding", table, (classes, in_features), "a row for each class")
    return table.T
