"""What `from_converted` returns in NNX for a model that `LSTM` and `GRU` cannot describe."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._layers import chain, stack
from jaxlstm._runtime import arguments
from jaxlstm.convert import _converted


class Chain(nnx.Module):
    """Imported layers that each have their own settings. Its methods are those of `LSTM`."""

    def __init__(self, settings: chain.Chain, params: chain.Params, rngs: nnx.Rngs) -> None:
        self._chain = settings
        for name, own in params.items():
            setattr(self, name, nnx.Dict({field: nnx.Param(a) for field, a in own.items()}))
        has_dropout = settings.has_dropout
        self.dropout = nnx.Dropout(settings.dropout_rate, rngs=rngs) if has_dropout else None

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
        """Runs whole sequences. Returns y, or (carry, y) if `return_carry`."""
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        dropout = self._dropout(deterministic, rngs)
        carry, y = self._chain.run(
            self._params(), dropout, x, initial_carry, return_sequences, **masking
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
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t)."""
        dropout = self._dropout(deterministic, rngs)
        return self._chain.step(self._params(), dropout, x_t, carry, mask=mask, reset=reset)

    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> tuple[Any, ...]:
        """The carry that a call starts from: the learned state, or zeros."""
        return self._chain.initialize_carry(self._params(), batch_shape, dtype)

    def _params(self) -> chain.Params:
        return {
            name: {field: getattr(self, name)[field][...] for field in direction.fields}
            for name, direction in self._chain.directions()
        }

    def _as_converted(self) -> _converted.Converted:
        return _converted.of_chain(self._chain, self._params())

    def _dropout(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> stack.Dropout:
        if self.dropout is None:
            return lambda x: x
        return functools.partial(self.dropout, deterministic=deterministic, rngs=rngs)
