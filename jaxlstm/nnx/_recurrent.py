"""What the LSTM and GRU layers for NNX share: everything but their constructors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypedDict, Unpack, overload

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import convert
from jaxlstm._cells.any_cell import Weights
from jaxlstm._layers import explaining, mistakes, running, stack, structure
from jaxlstm._layers.initializers import Initializer
from jaxlstm._layers.stack import CarryLike, GivenCarry, StackCarry
from jaxlstm._runtime import arguments
from jaxlstm._runtime.dispatch import Explanation
from jaxlstm.convert import _converted

_DROPOUT_RATES = "dropout_rate", "weight_dropout_rate"


class _CallOptions(TypedDict, total=False):
    """The keywords of a call that leave the type of its result alone."""

    deterministic: bool | None
    rngs: nnx.Rngs | None
    return_sequences: bool


class _Direction(nnx.Module):
    """The parameters of one layer and direction. A field that the layer does not use is None."""

    def __init__(
        self, fields: Sequence[str], inits: Mapping[str, Initializer], rngs: nnx.Rngs
    ) -> None:
        values = {name: nnx.Param(init(rngs.params())) for name, init in inits.items()}
        for name in dict.fromkeys([*fields, *values]):
            setattr(self, name, values.get(name))


class Recurrent(nnx.Module):
    _stack_type: ClassVar[type[stack.Stack]]

    if TYPE_CHECKING:  # `layer_0` and the like are named at run time

        def __getattr__(self, name: str) -> Any: ...

    def _build(self, settings: Mapping[str, Any]) -> None:
        """`settings` holds the constructor's arguments."""
        self.in_features = arguments.count("in_features", settings["in_features"])
        checked = self._stack_type.from_settings(settings, "hidden_features")
        self._settings = checked.without_initializers()
        self.hidden_features = structure.frozen(settings["hidden_features"])
        rngs = settings["rngs"]
        for name, inits in checked.parameters(self.in_features).items():
            setattr(self, name, _Direction(checked.container._fields, inits, rngs))
        rate, shared_axes = checked.dropout_rate, checked.dropout_broadcast_dims
        has_dropout = rate > 0 and len(checked.structure.layers) > 1
        self.dropout = (
            nnx.Dropout(rate, broadcast_dims=shared_axes, rngs=rngs) if has_dropout else None
        )
        rate = checked.weight_dropout_rate
        self.weight_dropout = nnx.Dropout(rate, rngs=rngs) if rate else None

    @classmethod
    def from_converted(
        cls, converted: convert.Converted, *, rngs: nnx.Rngs | None = None, **settings: object
    ) -> Self:
        """A layer with the weights that a reader in `jaxlstm.convert` found.

        Args:
            converted: What the reader returned.
            rngs: The source of `dropout` keys. Only dropout in `settings` requires it.
            **settings: Keyword arguments of the constructor. They replace the reader's.
        """
        needs_rngs = rngs is None and not settings.keys().isdisjoint(_DROPOUT_RATES)
        settings = _converted.layer_settings(converted, cls._stack_type, settings)
        rngs = nnx.Rngs(0) if rngs is None else rngs
        deterministic = arguments.flag("deterministic", settings.pop("deterministic", False))
        # An orthogonal matrix is slow to draw, and would be thrown away.
        settings.setdefault("recurrent_kernel_init", jax.nn.initializers.zeros)
        construct: Callable[..., Self] = cls
        layer = construct(converted.in_features, converted.hidden_features, **settings, rngs=rngs)
        for name, fields in _converted.layer_params(converted, layer._settings).items():
            direction = getattr(layer, name)
            for field, value in fields.items():
                # A new variable, which is sharded as its initialiser's metadata says.
                metadata = getattr(direction, field).get_metadata()
                setattr(direction, field, nnx.Param(value, **metadata))
        if needs_rngs and (layer.dropout is not None or layer.weight_dropout is not None):
            raise ValueError("A layer with dropout needs `rngs`, such as `nnx.Rngs(0)`.")
        if deterministic:
            layer.eval()
        return layer

    @classmethod
    def from_torch(cls, state_dict: object, prefix: str = "", **settings: Any) -> Self:
        """`from_converted` of `jaxlstm.convert.from_torch(state_dict, prefix)`.

        A module says whether it is `batch_first`. A state dictionary does not, so it needs
        `time_major`.
        """
        return cls.from_converted(convert.from_torch(state_dict, prefix), **settings)

    # With `merge="separate"` y is a pair of arrays. It unpacks and is indexed as one array is.
    @overload
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: Literal[False] = False,
        *,
        return_layers: Literal[False] = False,
        **options: Unpack[_CallOptions],
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        *,
        return_carry: Literal[True],
        return_layers: Literal[False] = False,
        **options: Unpack[_CallOptions],
    ) -> tuple[StackCarry, jax.Array]: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: GivenCarry,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        *,
        return_carry: Literal[True],
        return_layers: Literal[False] = False,
        **options: Unpack[_CallOptions],
    ) -> tuple[GivenCarry, jax.Array]: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: Literal[False] = False,
        *,
        return_layers: Literal[True],
        **options: Unpack[_CallOptions],
    ) -> tuple[jax.Array, ...]: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: bool = False,
        *,
        return_layers: bool = False,
        **options: Unpack[_CallOptions],
    ) -> Any: ...
    @mistakes.refusing_flax_options
    def __call__(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: bool = False,
        *,
        return_sequences: bool = True,
        return_layers: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Any:
        """Runs whole sequences.

        Args:
            x: [*batch, T, D], or [T, *batch, D] if `time_major`.
            initial_carry: In the form that `initialize_carry` returns. A model of one layer also
                takes that layer's entry alone. The default is zero, or the learned state.
            seq_lengths: As in `jaxlstm.lstm`.
            mask: As in `jaxlstm.lstm`.
            reset: As in `jaxlstm.lstm`.
            return_carry: Whether to return (carry, y) and not just y.
            return_sequences: If False, y is only each direction's last output, as in
                `jaxlstm.lstm`.
            return_layers: If True, y is a tuple with the output of each layer, before dropout.
            deterministic: True turns dropout off for this call, and False turns it on.
            rngs: A source of `dropout` keys to use in place of the layer's own.

        Returns:
            y, which has the shape of `x` with H or P in place of D, joined as `merge` says.
        """
        what_to_return = return_carry, return_sequences, return_layers
        return self._runner(deterministic, rngs)(
            x, initial_carry, seq_lengths, mask, reset, *what_to_return
        )

    def step(
        self,
        carry: GivenCarry | None,
        x_t: ArrayLike,
        reset: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[GivenCarry, jax.Array]:
        """Runs one step on `x_t`, [*batch, D], and returns (carry, y_t). One direction only.

        `reset` and `mask` are as in `jaxlstm.lstm_step`, except that a reset returns to the learned
        state if there is one. Each call draws its own dropout masks.
        """
        return self._runner(deterministic, rngs).step(carry, x_t, mask=mask, reset=reset)

    def gates_and_states(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> dict[str, dict[str, jax.Array]]:
        """What `jaxlstm.gates_and_states` returns, for each layer and direction, without dropout.

        The keys are those of the parameter tree, such as "layer_0" and "layer_0_reverse".
        """
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        return self._runner(deterministic=True).gates_and_states(x, initial_carry, **masking)

    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> StackCarry:
        """The carry that a call starts from by default: zeros, or the learned state.

        It has an entry for each layer: its cell's carry, or a (forward, backward) pair of them.

        Args:
            batch_shape: The batch axes.
            dtype: The input's type. It matters only if the layer has no `dtype` and this is wider
                than `param_dtype`.
        """
        return self._settings.initialize_carry(batch_shape, dtype, self._params())

    def _params(self) -> stack.Params:
        return {
            name: {field: getattr(getattr(self, name), field).get_value() for field in fields}
            for name, fields in self._settings.parameters(self.in_features).items()
        }

    def _weights(self) -> dict[str, Weights]:
        """Those of each layer and direction, in the cell's container."""
        return {name: self._settings.weights(fields) for name, fields in self._params().items()}

    def _as_converted(self) -> convert.Converted:
        """What the writers in `jaxlstm.convert` read."""
        return _converted.of_layer(self._settings, self._params())

    def _explain(self, x: jax.Array, platform: str, **options: object) -> Explanation:
        """What `jaxlstm.explain` returns."""
        return explaining.explain(self._settings, self._params(), x, platform, **options)

    def _runner(self, deterministic: bool | None, rngs: nnx.Rngs | None = None) -> running.Runner:
        def bound(dropout: nnx.Dropout | None) -> running.Dropout:
            if dropout is None:
                return running.no_dropout
            return functools.partial(dropout, deterministic=deterministic, rngs=rngs)

        dropouts = bound(self.dropout), bound(self.weight_dropout)
        return running.Runner(self._settings, self._params(), *dropouts)
