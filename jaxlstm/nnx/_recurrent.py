"""What the LSTM and GRU layers for NNX share: everything but their constructors."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import convert
from jaxlstm._layers import stack
from jaxlstm._runtime import arguments
from jaxlstm.convert import _converted
from jaxlstm.nnx._chain import Chain


class _Direction(nnx.Module):
    """The parameters of one layer and direction. A field that the layer does not use is None."""

    def __init__(
        self, fields: Sequence[str], initializers: Mapping[str, stack.Initializer], rngs: nnx.Rngs
    ) -> None:
        values = {name: nnx.Param(init(rngs.params())) for name, init in initializers.items()}
        for name in fields:
            setattr(self, name, values.get(name))

    def weights(self, container: Any) -> Any:
        params = (getattr(self, name) for name in container._fields)
        return container._make(None if param is None else param.get_value() for param in params)


class Recurrent(nnx.Module):
    _stack_type: ClassVar[type[stack.Stack]]

    def _build(self, settings: Mapping[str, Any]) -> None:
        """`settings` holds the constructor's arguments."""
        self.in_features = arguments.count("in_features", settings["in_features"])
        self.hidden_features = arguments.count("hidden_features", settings["hidden_features"])
        self._settings = own = self._stack_type.from_settings(settings)
        rngs = settings["rngs"]
        for name, initializers in own.parameters(self.in_features).items():
            setattr(self, name, _Direction(own.container._fields, initializers, rngs))
        self.dropout = nnx.Dropout(own.dropout_rate, rngs=rngs) if own.has_dropout else None

    @classmethod
    def from_converted(
        cls, converted: convert.Converted, *, rngs: nnx.Rngs | None = None, **settings: Any
    ) -> Any:
        """A layer with the weights that a reader in `jaxlstm.convert` found.

        A model that this class cannot describe, such as one whose layers differ in width, gives a
        module of another class with the same methods.

        Args:
            converted: What the reader returned.
            rngs: The source of `dropout` keys. Only a `dropout_rate` in `settings` requires it.
            **settings: Keyword arguments of the constructor. They replace the reader's.
        """
        needs_rngs = rngs is None and "dropout_rate" in settings
        settings = _converted.layer_settings(converted, cls._stack_type, settings)
        rngs = nnx.Rngs(0) if rngs is None else rngs
        deterministic = arguments.flag("deterministic", settings.pop("deterministic", False))
        layer: Any
        if _converted.is_chain(converted):
            layer = Chain(*_converted.chain_parts(converted, settings), rngs)
        else:
            layer = cls._with_weights(converted, settings, rngs)
        if needs_rngs and layer.dropout is not None:
            raise ValueError("A layer with dropout needs `rngs`, such as `nnx.Rngs(0)`.")
        if deterministic:
            layer.eval()
        return layer

    @classmethod
    def _with_weights(
        cls, converted: convert.Converted, settings: dict[str, Any], rngs: nnx.Rngs
    ) -> Self:
        init = settings.pop("recurrent_kernel_init", stack.RECURRENT_KERNEL_INIT)
        # Zeros at first, because an orthogonal matrix is slow to draw and would be thrown away.
        construct: Any = cls
        layer = construct(
            converted.in_features,
            converted.hidden_features,
            recurrent_kernel_init=jax.nn.initializers.zeros,
            **settings,
            rngs=rngs,
        )
        layer._settings = dataclasses.replace(layer._settings, recurrent_kernel_init=init)
        nnx.update(layer, _converted.layer_params(converted, layer._settings))
        return layer

    @classmethod
    def from_torch(cls, state_dict: Any, prefix: str = "", **settings: Any) -> Self:
        """`from_converted` of `jaxlstm.convert.from_torch(state_dict, prefix)`.

        A module says whether it is `batch_first`. A state dictionary does not, so its layer is
        batch-major unless `time_major=True` is passed.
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
        return_sequences: bool = True,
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
            return_sequences: If False, y is only each direction's last output, as in
                `jaxlstm.lstm`.

        Returns:
            y, which has the shape of `x` with H or P in place of D, joined as `merge` says.
        """
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        dropout = self._dropout(deterministic, rngs)
        carry, y = self._settings.run(
            self._weights(), dropout, x, initial_carry, return_sequences, **masking
        )
        return (carry, y) if arguments.flag("return_carry", return_carry) else y

    def step(
        self,
        carry: Any,
        x_t: ArrayLike,
        reset: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[Any, jax.Array]:
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t). One direction only.

        `reset` and `mask` are as in `jaxlstm.lstm_step`.
        """
        return self._settings.step(
            self._weights(), self._dropout(deterministic, rngs), x_t, carry, mask=mask, reset=reset
        )

    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> tuple[Any, ...]:
        """A zero carry: for each layer its cell's carry, or a (forward, backward) pair of them.

        Args:
            batch_shape: The batch axes.
            dtype: The input's type. It matters only if the layer has no `dtype` and this is wider
                than `param_dtype`.
        """
        return self._settings.initialize_carry(batch_shape, dtype)

    def _weights(self) -> stack.Weights:
        return {
            name: getattr(self, name).weights(self._settings.container)
            for name in self._settings.parameters(self.in_features)
        }

    def _as_converted(self) -> convert.Converted:
        """What `jaxlstm.convert.to_torch` reads."""
        return _converted.of_layer(self._settings, self._weights())

    def _dropout(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> stack.Dropout:
        if self.dropout is None:
            return lambda x: x
        return functools.partial(self.dropout, deterministic=deterministic, rngs=rngs)
