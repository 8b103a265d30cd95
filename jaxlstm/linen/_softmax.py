"""The softmax layers for Linen."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

import jaxlstm
from jaxlstm._layers import initializers, output, quantized
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.int8 import QuantizedMatrix


class _Normaliser(nn.Module):
    axis: int = -1
    _: dataclasses.KW_ONLY
    temperature: float = 1.0
    dtype: DTypeLike | None = None
    implementation: Implementation = "auto"

    @nn.nowrap
    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("temperature", "dtype", "implementation")}


class Softmax(_Normaliser):
    """`jaxlstm.softmax` as a layer, with the same arguments. It has no parameters.

    Examples:
        >>> print(jaxlstm.linen.Softmax(temperature=2.0).apply({}, jnp.zeros(4), lengths=2))
        [0.5 0.5 0.  0. ]
    """

    def __call__(
        self, x: ArrayLike, where: ArrayLike | None = None, *, lengths: ArrayLike | None = None
    ) -> jax.Array:
        """The probabilities. `where` and `lengths` are as in `jaxlstm.softmax`."""
        return jaxlstm.softmax(x, self.axis, where, lengths=lengths, **self._options())


class LogSoftmax(_Normaliser):
    """`jaxlstm.log_softmax` as a layer, with the same arguments. It has no parameters.

    Examples:
        >>> log_probabilities = jaxlstm.linen.LogSoftmax().apply({}, jnp.zeros((2, 10)))
    """

    def __call__(
        self, x: ArrayLike, where: ArrayLike | None = None, *, lengths: ArrayLike | None = None
    ) -> jax.Array:
        """The log-probabilities. `where` and `lengths` are as in `jaxlstm.softmax`."""
        return jaxlstm.log_softmax(x, self.axis, where, lengths=lengths, **self._options())


class SoftmaxOutput(nn.Module):
    """A dense output layer that gives log-probabilities when called, and a fused `loss`.

    It has the attributes, methods and parameters of `jaxlstm.nnx.SoftmaxOutput`, but for these:

    Attributes:
        features: V, the number of classes.
        embedding: An `nn.Embed` whose [V, D] table serves as the kernel.

    Examples:
        >>> module, x = jaxlstm.linen.SoftmaxOutput(100), jnp.ones((2, 8))
        >>> variables = module.init(jax.random.key(0), x)
        >>> loss = module.apply(variables, x, jnp.array([7, 42]), reduction="mean", method="loss")
    """

    features: int
    _: dataclasses.KW_ONLY
    embedding: nn.Embed | None = None
    use_bias: bool = True
    soft_cap: float | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: nn.initializers.Initializer = initializers.lecun_normal
    bias_init: nn.initializers.Initializer = jax.nn.initializers.zeros
    implementation: Implementation = "auto"

    def __call__(self, x: ArrayLike) -> jax.Array:
        """From [..., D], the log-probabilities [..., V]."""
        return self._settings().log_probabilities(x, self._weights(x))

    def loss(self, x: ArrayLike, labels: ArrayLike, **options: object) -> jax.Array:
        """The loss from `jaxlstm.linear_cross_entropy`, which takes the `options`."""
        return self._settings().loss(x, self._weights(x), labels, **options)

    @nn.nowrap
    def _settings(self) -> output.Output:
        return output.Output(self.dtype, self.precision, self.implementation, self.soft_cap)

    @nn.compact
    def _weights(self, x: ArrayLike) -> output.Weights:
        x, classes = arguments.floats("x", x), arguments.count("features", self.features)
        dtype = arguments.float_dtype("param_dtype", self.param_dtype)
        if x.ndim == 0:
            raise ValueError("`x` must have an axis of features, but is a scalar.")
        saved = self.variables.get("params", {})
        kernel: jax.Array | QuantizedMatrix | None = quantized.matrix_in(saved, "kernel")
        is_tied = kernel is None and self.embedding is not None
        if kernel is not None:
            arguments.check_shape(
                "kernel", kernel, (kernel.shape[0], classes), "a column for each class"
            )
        elif self.embedding is not None:
            table = self.embedding.embedding
            kernel = output.checked_table(table, self.embedding.features, classes)
        else:
            # The kernel's own width, so that a mismatch is reported as one between it and x.
            width = len(nn.unbox(saved["kernel"])) if "kernel" in saved else x.shape[-1]
            kernel = self.param("kernel", self.kernel_init, (width, classes), dtype)
        bias = self.param("bias", self.bias_init, (classes,), dtype) if self.use_bias else None
        return output.Weights(kernel, bias, is_tied)
