"""What `from_converted` returns in Linen for a model that `LSTM` and `GRU` cannot describe."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._layers import chain, stack
from jaxlstm._runtime import arguments
from jaxlstm.convert import _converted


class Chain(nn.Module):
    """Imported layers that each have their own settings. Its methods are those of `LSTM`."""

    _chain: chain.Chain
    deterministic: bool = False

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
        return_sequences: bool = True,
    ) -> Any:
        """Runs whole sequences. Returns y, or (carry, y) if `return_carry`."""
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        params, dropout = self._parts(deterministic)
        carry, y = self._chain.run(params, dropout, x, initial_carry, return_sequences, **masking)
        return (carry, y) if arguments.flag("return_carry", return_carry) else y

    def step(
        self,
        carry: Any,
        x_t: ArrayLike,
        reset: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[Any, jax.Array]:
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t)."""
        return self._chain.step(*self._parts(deterministic), x_t, carry, mask=mask, reset=reset)

    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> tuple[Any, ...]:
        """The carry that a call starts from. A learned one needs `bind` or `apply`."""
        fields = {field for _, direction in self._chain.directions() for field in direction.fields}
        params = {} if fields.isdisjoint(chain.STATE_FIELDS) else self._params()
        return self._chain.initialize_carry(params, batch_shape, dtype)

    @nn.nowrap
    def _as_converted(self) -> _converted.Converted:
        return _converted.of_chain(self._chain, self._params())

    @nn.nowrap
    def _params(self) -> chain.Params:
        if self.scope is None:
            raise ValueError("This Linen module has no weights. Use `module.bind(variables)`.")
        return self._parts(deterministic=True)[0]

    @nn.compact
    def _parts(self, deterministic: bool | None) -> tuple[chain.Params, stack.Dropout]:
        params = {
            name: self.param(name, self._chain.draw, direction)
            for name, direction in self._chain.directions()
        }
        off = self.deterministic if deterministic is None else deterministic
        return params, nn.Dropout(self._chain.dropout_rate, deterministic=off)
