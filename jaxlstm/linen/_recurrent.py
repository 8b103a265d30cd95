"""What the LSTM and GRU layers for Linen share: everything but their attributes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import convert
from jaxlstm._layers import quantized, stack
from jaxlstm._runtime import arguments
from jaxlstm.convert import _converted
from jaxlstm.linen._chain import Chain


class _Direction(nn.Module):
    """The parameters of one layer and direction."""

    @nn.compact
    def __call__(self, initializers: Mapping[str, stack.Initializer]) -> dict[str, Any]:
        saved = self.variables.get("params", {})
        return {
            name: quantized.matrix_in(saved, name) or self.param(name, init)
            for name, init in initializers.items()
        }


class Recurrent(nn.Module):
    _stack_type: ClassVar[type[stack.Stack]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "activations", self._settings().activations)  # checks the rest too
        super().__post_init__()

    @classmethod
    def from_converted(
        cls, converted: convert.Converted, **settings: Any
    ) -> tuple[Any, dict[str, Any]]:
        """A module and its variables, with the weights that a reader in `jaxlstm.convert` found.

        `settings` are attributes of the module. They replace the reader's. A model that this class
        cannot describe gives a module of another class with the same methods.
        """
        settings = _converted.layer_settings(converted, cls._stack_type, settings)
        if _converted.is_chain(converted):
            own = {key: settings.pop(key) for key in settings.keys() & {"deterministic", "name"}}
            chain, params = _converted.chain_parts(converted, settings)
            return Chain(chain, **own), {"params": params}
        construct: Any = cls
        module = construct(converted.hidden_features, **settings)
        return module, {"params": _converted.layer_params(converted, module._settings())}

    @classmethod
    def from_torch(
        cls, state_dict: Any, prefix: str = "", **settings: Any
    ) -> tuple[Self, dict[str, Any]]:
        """`from_converted` of `jaxlstm.convert.from_torch(state_dict, prefix)`.

        A PyTorch module says whether it is `batch_first`. A state dictionary does not, so its
        module is batch-major unless `time_major=True` is passed.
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
        return_sequences: bool = True,
    ) -> Any:
        """Runs whole sequences. Returns y, or (carry, y) if `return_carry`."""
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        weights, dropout = self._parts(x, deterministic)
        carry, y = self._settings().run(
            weights, dropout, x, initial_carry, return_sequences, **masking
        )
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
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t). One direction only.

        `reset` and `mask` are as in `jaxlstm.lstm_step`.
        """
        return self._settings().step(
            *self._parts(x_t, deterministic), x_t, carry, mask=mask, reset=reset
        )

    @nn.nowrap
    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> tuple[Any, ...]:
        """A zero carry, as from `jaxlstm.nnx.LSTM`. It needs no parameters, and so no `apply`."""
        return self._settings().initialize_carry(batch_shape, dtype)

    @nn.nowrap
    def _settings(self) -> stack.Stack:
        units = arguments.count("features", self.features)
        return self._stack_type.from_settings(vars(self) | {"hidden_features": units})

    @nn.nowrap
    def _as_converted(self) -> convert.Converted:
        """What `jaxlstm.convert.to_torch` reads."""
        if self.scope is None or not self.has_variable("params", "layer_0"):
            raise ValueError("This Linen module has no weights. Pass `module.bind(variables)`.")
        params = nn.unbox(self.variables["params"])
        weights = {name: self._stack_type.container(**own) for name, own in params.items()}
        return _converted.of_layer(self._settings(), weights)

    @nn.compact
    def _parts(self, x: Any, deterministic: bool | None) -> tuple[stack.Weights, stack.Dropout]:
        x, settings = arguments.floats("x", x), self._settings()
        if x.ndim == 0:
            raise ValueError("`x` must have an axis of features, but is a scalar.")
        saved = self.variables.get("params", {}).get("layer_0")
        # The kernel's own width, so that a mismatch is reported as one between it and x.
        kernel: Any = saved and (quantized.matrix_in(saved, "kernel") or nn.unbox(saved["kernel"]))
        width = kernel.shape[0] if saved else x.shape[-1]
        weights = {
            name: settings.container(**_Direction(name=name)(inits))
            for name, inits in settings.parameters(width).items()
        }
        off = self.deterministic if deterministic is None else deterministic
        return weights, nn.Dropout(self.dropout_rate, deterministic=off)
