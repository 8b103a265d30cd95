"""The softmax layers for NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jaxlstm
from jaxlstm._layers import initializers, output
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation


class _Normaliser(nnx.Module):
    def __init__(
        self,
        axis: int = -1,
        *,
        temperature: float = 1.0,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
    ) -> None:
        self.axis = axis
        self.temperature = temperature
        self.dtype = dtype
        self.implementation = arguments.implementation(implementation)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("temperature", "dtype", "implementation")}


class Softmax(_Normaliser):
    """`jaxlstm.softmax` as a layer, with the same arguments. It has no parameters.

    Examples:
        >>> print(jaxlstm.nnx.Softmax(temperature=2.0)(jnp.zeros(4), lengths=2))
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
        >>> log_probabilities = jaxlstm.nnx.LogSoftmax()(jnp.zeros((2, 10)))
    """

    def __call__(
        self, x: ArrayLike, where: ArrayLike | None = None, *, lengths: ArrayLike | None = None
    ) -> jax.Array:
        """The log-probabilities. `where` and `lengths` are as in `jaxlstm.softmax`."""
        return jaxlstm.log_softmax(x, self.axis, where, lengths=lengths, **self._options())


class SoftmaxOutput(nnx.Module):
    """A dense output layer that gives log-probabilities when called, and a fused `loss`.

    Its parameters are `kernel`, [D, V], and `bias`, [V], as in `nnx.Linear`.

    Args:
        in_features: D, the size of the input's last axis.
        num_classes: V.
        embedding: An `nnx.Embed` whose [V, D] table serves as the kernel. The layer then has no
            `kernel` of its own.
        use_bias: Whether there is a bias.
        soft_cap: With a number, the logits become `soft_cap * tanh(logits / soft_cap)`, both in a
            call and in the loss.
        dtype: The type to compute in. The default promotes the input's with the kernel's.
        param_dtype: The parameters' type.
        precision: As in `jax.lax.dot`.
        kernel_init: The kernel's initialiser.
        bias_init: The bias's initialiser.
        implementation: As in `jaxlstm.cross_entropy`.
        rngs: The source of `params` keys.

    Examples:
        >>> output, x = jaxlstm.nnx.SoftmaxOutput(8, 100, rngs=nnx.Rngs(0)), jnp.ones((2, 8))
        >>> loss = output.loss(x, jnp.array([7, 42]), reduction="mean")
        >>> output(x).shape
        (2, 100)
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        embedding: nnx.Embed | None = None,
        use_bias: bool = True,
        soft_cap: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = initializers.lecun_normal,
        bias_init: nnx.Initializer = jax.nn.initializers.zeros,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = arguments.count("in_features", in_features)
        self.num_classes = arguments.count("num_classes", num_classes)
        self._settings = output.Output(dtype, precision, implementation, soft_cap)
        arguments.float_dtype("param_dtype", param_dtype)

        def param(init: nnx.Initializer, *shape: int) -> nnx.Param:
            return nnx.Param(init(rngs.params(), shape, param_dtype))

        if not isinstance(embedding, nnx.Embed | None):
            raise TypeError(
                f"`embedding` must be an nnx.Embed, but is a {type(embedding).__name__}."
            )
        self.embedding = embedding
        self.kernel = param(kernel_init, in_features, num_classes) if embedding is None else None
        self.bias = param(bias_init, num_classes) if arguments.flag("use_bias", use_bias) else None
        self._weights()  # checks the embedding's shape

    def __call__(self, x: ArrayLike) -> jax.Array:
        """From [..., D], the log-probabilities [..., V]."""
        return self._settings.log_probabilities(x, self._weights())

    def loss(self, x: ArrayLike, labels: ArrayLike, **options: object) -> jax.Array:
        """The loss from `jaxlstm.linear_cross_entropy`, as in `loss(x, labels, reduction="mean")`.

        `options` may hold its `reduction`, `where`, `ignore_index`, `class_weights`,
        `label_smoothing`, `z_loss` and `chunk_size`. A `soft_cap`, a `precision` or an
        `implementation` among them replaces the layer's.
        """
        return self._settings.loss(x, self._weights(), labels, **options)

    def _weights(self) -> output.Weights:
        bias = None if self.bias is None else self.bias[...]
        if self.kernel is not None:
            return output.Weights(self.kernel.get_value(), bias, is_tied=False)
        assert self.embedding is not None
        table = self.embedding.embedding[...]
        kernel = output.checked_table(table, self.in_features, self.num_classes)
        return output.Weights(kernel, bias, is_tied=True)
