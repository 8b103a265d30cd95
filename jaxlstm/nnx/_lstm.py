"""The LSTM layer for NNX."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import LSTMWeights, convert
from jaxlstm._layers import stack
from jaxlstm._runtime import arguments
from jaxlstm.convert import _converted


class _Direction(nnx.Module):
    """The parameters of one layer and direction."""

    def __init__(self, initializers: Mapping[str, stack.Initializer], rngs: nnx.Rngs) -> None:
        values = {name: nnx.Param(init(rngs.params())) for name, init in initializers.items()}
        self.kernel = values["kernel"]
        self.recurrent_kernel = values["recurrent_kernel"]
        self.bias = values.get("bias")
        self.peephole = values.get("peephole")
        self.projection = values.get("projection")

    def weights(self) -> LSTMWeights:
        params = (getattr(self, name) for name in LSTMWeights._fields)
        return LSTMWeights._make(None if param is None else param[...] for param in params)


class LSTM(nnx.Module):
    """An LSTM of one or more layers, in one direction or both.

    The parameters of layer k are `layer_{k}` and, if bidirectional, `layer_{k}_reverse`. Each holds
    those fields of `jaxlstm.LSTMWeights` that the layer uses.

    Args:
        in_features: D, the size of the input's last axis.
        hidden_features: H, the number of units in each layer and direction.
        num_layers: How many layers are stacked.
        bidirectional: Whether each layer also reads backward.
        merge: How a bidirectional layer joins its directions. "concat" lays them side by side,
            forward first, and "sum" adds them. "separate" is "concat" between layers, but makes y
            a (forward, backward) pair.
        reverse: Whether a layer of one direction reads backward. y stays in input order.
        dropout_rate: Dropout between layers, in [0, 1). `eval()` turns it off.
        use_bias: Whether the gates have a bias.
        use_peepholes: Whether the gates also read c.
        projection_features: P, the size to which h is projected, or None.
        activations: As in `jaxlstm.lstm`.
        cell_clip: As in `jaxlstm.lstm`.
        time_major: Whether sequences are [T, *batch, ...] and not [*batch, T, ...].
        dtype: The type to compute in. The default promotes the input's with `param_dtype`.
        param_dtype: The parameters' type.
        kernel_init: The initialiser of each [D, 4H] kernel.
        recurrent_kernel_init: That of each [H, 4H] recurrent kernel.
        bias_init: That of each [4H] bias.
        peephole_init: That of each [3, H] array of peepholes.
        projection_init: That of each [H, P] projection.
        precision: As in `jaxlstm.lstm`.
        checkpoint_every: As in `jaxlstm.lstm`.
        implementation: As in `jaxlstm.lstm`.
        rngs: The source of `params` keys, and of `dropout` keys if there is dropout.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        merge: str = "concat",
        reverse: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        use_peepholes: bool = False,
        projection_features: int | None = None,
        activations: Sequence[Any] = stack.ACTIVATIONS,
        cell_clip: float | None = None,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: stack.Initializer = stack.KERNEL_INIT,
        recurrent_kernel_init: stack.Initializer = stack.RECURRENT_KERNEL_INIT,
        bias_init: stack.Initializer = stack.BIAS_INIT,
        peephole_init: stack.Initializer = stack.PEEPHOLE_INIT,
        projection_init: stack.Initializer = stack.PROJECTION_INIT,
        precision: jax.lax.PrecisionLike = None,
        checkpoint_every: int | None = None,
        implementation: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = arguments.count("in_features", in_features)
        self.hidden_features = arguments.count("hidden_features", hidden_features)
        self._settings = stack.Stack(
            hidden_features=hidden_features,
            num_layers=num_layers,
            bidirectional=bidirectional,
            merge=merge,
            reverse=reverse,
            dropout_rate=dropout_rate,
            use_bias=use_bias,
            use_peepholes=use_peepholes,
            projection_features=projection_features,
            activations=activations,
            cell_clip=cell_clip,
            time_major=time_major,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            recurrent_kernel_init=recurrent_kernel_init,
            bias_init=bias_init,
            peephole_init=peephole_init,
            projection_init=projection_init,
            precision=precision,
            checkpoint_every=checkpoint_every,
            implementation=implementation,
        )
        for name, initializers in self._settings.parameters(in_features).items():
            setattr(self, name, _Direction(initializers, rngs))
        self.dropout = nnx.Dropout(dropout_rate, rngs=rngs) if self._settings.has_dropout else None

    @classmethod
    def from_converted(
        cls, converted: convert.Converted, *, rngs: nnx.Rngs | None = None, **settings: Any
    ) -> Self:
        """A layer with the weights that a reader in `jaxlstm.convert` found.

        Args:
            converted: What the reader returned.
            rngs: The source of `dropout` keys, if there is dropout.
            **settings: Keyword arguments of the constructor. They replace the reader's.
        """
        settings = _converted.layer_settings(converted, settings)
        init = settings.pop("recurrent_kernel_init", stack.RECURRENT_KERNEL_INIT)
        # Zeros at first, because an orthogonal matrix is slow to draw and would be thrown away.
        layer = cls(
            converted.in_features,
            converted.hidden_features,
            recurrent_kernel_init=jax.nn.initializers.zeros,
            **settings,
            rngs=nnx.Rngs(0) if rngs is None else rngs,
        )
        layer._settings = dataclasses.replace(layer._settings, recurrent_kernel_init=init)
        if rngs is None and layer._settings.has_dropout:
            raise ValueError("A layer with dropout needs `rngs`, such as `nnx.Rngs(0)`.")
        nnx.update(layer, _converted.layer_params(converted, layer._settings))
        return layer

    @classmethod
    def from_torch(cls, state_dict: Mapping[str, Any], prefix: str = "", **settings: Any) -> Self:
        """`from_converted` of `jaxlstm.convert.from_torch(state_dict, prefix)`.

        The layer is batch-major, as with `batch_first=True`, unless `time_major=True` is passed.
        """
        return cls.from_converted(convert.from_torch(state_dict, prefix), **settings)

    def __call__(
        self,
        x: ArrayLike,
        initial_carry: Any = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: bool = False,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Any:
        """Runs whole sequences.

        Args:
            x: [*batch, T, D], or [T, *batch, D] if `time_major`.
            initial_carry: In the form that `initialize_carry` returns. The default is zero.
            seq_lengths: As in `jaxlstm.lstm`.
            mask: As in `jaxlstm.lstm`.
            reset: As in `jaxlstm.lstm`.
            return_carry: Whether to return (carry, y) and not just y.
            deterministic: True turns dropout off for this call, and False turns it on.
            rngs: A source of `dropout` keys to use in place of the layer's own.

        Returns:
            y, which has the shape of `x` with H or P in place of D, joined as `merge` says.
        """
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        dropout = self._dropout(deterministic, rngs)
        carry, y = self._settings.run(self._weights(), dropout, x, initial_carry, **masking)
        return (carry, y) if arguments.flag("return_carry", return_carry) else y

    def step(
        self,
        carry: Any,
        x_t: ArrayLike,
        reset: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Any, jax.Array]:
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t). One direction only."""
        return self._settings.step(
            self._weights(), self._dropout(deterministic, rngs), x_t, carry, reset
        )

    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> tuple[Any, ...]:
        """A zero carry: for each layer a `Carry`, or a (forward, backward) pair of them.

        Args:
            batch_shape: The batch axes.
            dtype: The input's type. It matters only if the layer has no `dtype` and this is wider
                than `param_dtype`.
        """
        return self._settings.initialize_carry(batch_shape, dtype)

    def _weights(self) -> stack.Weights:
        return {
            name: getattr(self, name).weights()
            for name in self._settings.parameters(self.in_features)
        }

    def _as_converted(self) -> convert.Converted:
        """What `jaxlstm.convert.to_torch` reads."""
        return _converted.of_layer(self._settings, self._weights())

    def _dropout(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> stack.Dropout:
        if self.dropout is None:
            return lambda x: x
        return functools.partial(self.dropout, deterministic=deterministic, rngs=rngs)
