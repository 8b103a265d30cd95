"""What the LSTM and GRU layers for Linen share: everything but their cells' attributes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import convert
from jaxlstm._layers import explaining, mistakes, quantized, running, stack, structure
from jaxlstm._layers.initializers import Initializer, lecun_normal, orthogonal
from jaxlstm._layers.stack import CarryLike, GivenCarry, StackCarry
from jaxlstm._layers.structure import Merge, Structure
from jaxlstm._recurrence.activations import with_names
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.dispatch import Explanation
from jaxlstm.convert import _converted


class _CallOptions(TypedDict, total=False):
    """The keywords of a call that leave the type of its result alone."""

    deterministic: bool | None
    return_sequences: bool


class _Direction(nn.Module):
    """The parameters of one layer and direction."""

    initializers: Mapping[str, Initializer]

    @nn.compact
    def parameters(self) -> stack.Fields:
        saved = self.variables.get("params", {})
        return {
            name: quantized.matrix_in(saved, name) or self.param(name, init)
            for name, init in self.initializers.items()
        }


class Recurrent(nn.Module):
    _stack_type: ClassVar[type[stack.Stack]]

    features: int | Sequence[int]
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool | Sequence[bool] = False
    merge: Merge = "concat"
    reverse: bool | Sequence[bool] = False
    # The cell
    use_bias: bool = True
    learn_initial_state: bool = False
    # Dropout
    dropout_rate: float = 0.0
    locked_dropout: bool = False
    weight_dropout_rate: float = 0.0
    deterministic: bool = False
    # What a call takes
    time_major: bool = False
    requires: tuple[str, ...] = ()
    # Types and rounding
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    # Initial values
    kernel_init: Initializer = lecun_normal
    recurrent_kernel_init: Initializer = orthogonal
    bias_init: Initializer = jax.nn.initializers.zeros
    per_gate_init: bool = False
    forget_bias: float = 0.0
    # How it runs
    checkpoint_every: int | None = None
    implementation: Implementation = "auto"
    _structure: Structure | None = None  # see `_layers/structure.py`

    def __post_init__(self) -> None:
        self._settings()  # checks them
        # `jit` hashes a module, and `pickle` stores it.
        for name in ("features", "bidirectional", "reverse", "requires"):
            object.__setattr__(self, name, structure.frozen(getattr(self, name)))
        object.__setattr__(self, "activations", with_names(self.activations))
        super().__post_init__()

    @classmethod
    def from_converted(
        cls, converted: convert.Converted, **settings: object
    ) -> tuple[Self, dict[str, Any]]:
        """A module and its variables, with the weights that a reader in `jaxlstm.convert` found.

        `settings` are attributes of the module. They replace the reader's.
        """
        settings = _converted.layer_settings(converted, cls._stack_type, settings)
        construct: Callable[..., Self] = cls
        module = construct(converted.hidden_features, **settings)
        params = _converted.layer_params(converted, module._settings().without_initializers())
        # An initialiser may put its parameter in a box, which says how it is sharded.
        boxes = module._abstract_params(converted.in_features)
        return module, {"params": nn.meta.replace_boxed(boxes, params)}

    @classmethod
    def from_torch(
        cls, state_dict: object, prefix: str = "", **settings: object
    ) -> tuple[Self, dict[str, Any]]:
        """`from_converted` of `jaxlstm.convert.from_torch(state_dict, prefix)`.

        A PyTorch module says whether it is `batch_first`. A state dictionary does not, so it needs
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
    ) -> Any:
        """Runs whole sequences, as a call of `jaxlstm.nnx.LSTM` does."""
        what_to_return = return_carry, return_sequences, return_layers
        return self._runner(x, deterministic)(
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
    ) -> tuple[GivenCarry, jax.Array]:
        """Runs one step and returns (carry, y_t), as in `jaxlstm.nnx.LSTM`."""
        return self._runner(x_t, deterministic).step(carry, x_t, mask=mask, reset=reset)

    def gates_and_states(
        self,
        x: ArrayLike,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> dict[str, dict[str, jax.Array]]:
        """Those of each layer and direction, as from `jaxlstm.nnx.LSTM`."""
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        return self._runner(x, deterministic=True).gates_and_states(x, initial_carry, **masking)

    @nn.nowrap
    def initialize_carry(
        self, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
    ) -> StackCarry:
        """The carry that a call starts from by default, as from `jaxlstm.nnx.LSTM`.

        Zeros need no parameters. A learned state needs `apply` or `bind`.
        """
        # While the model is initialised the state may not exist yet, and it will be zero.
        is_new = self.scope is not None and self.is_initializing() and not self._has_params()
        params = self._params() if self.learn_initial_state and not is_new else None
        return self._settings().initialize_carry(batch_shape, dtype, params)

    @nn.nowrap
    def _settings(self) -> stack.Stack:
        return self._stack_type.from_settings(vars(self), "features")

    @nn.nowrap
    def _has_params(self) -> bool:
        return self.scope is not None and self.has_variable("params", "layer_0")

    @nn.nowrap
    def _params(self) -> stack.Params:
        if not self._has_params():
            raise ValueError("This Linen module has no weights. Use `module.bind(variables)`.")
        return nn.unbox(self.variables["params"])

    @nn.nowrap
    def _as_converted(self) -> convert.Converted:
        """What the writers in `jaxlstm.convert` read."""
        return _converted.of_layer(self._settings(), self._params())

    @nn.nowrap
    def _abstract_params(self, in_features: int) -> stack.Params:
        inits = self._settings().parameters(in_features)
        return jax.tree.map(lambda init: jax.eval_shape(init, jax.random.key(0)), inits)

    @nn.nowrap
    def _explain(self, x: jax.Array, platform: str, **options: object) -> Explanation:
        """What `jaxlstm.explain` returns. Without weights, it is that of float ones."""
        if self._has_params():
            params = self._params()
        else:
            shapes = nn.unbox(self._abstract_params(self._in_features(x)))
            params = jax.tree.map(jnp.zeros_like, shapes)
        return explaining.explain(self._settings(), params, x, platform, **options)

    @nn.nowrap
    def _in_features(self, x: ArrayLike) -> int:
        """The kernel's, if there is one, so that a mismatch is reported as one between it and x."""
        if self._has_params():
            saved = self._params()["layer_0"]
            return (quantized.matrix_in(saved, "kernel") or saved["kernel"]).shape[0]
        x = arguments.floats("x", x)
        if x.ndim == 0:
            raise ValueError("`x` must have an axis of features, but is a scalar.")
        return x.shape[-1]

    @nn.compact
    def _runner(self, x: ArrayLike, deterministic: bool | None) -> running.Runner:
        settings = self._settings()
        tree = settings.parameters(self._in_features(x))
        params = {name: _Direction(inits, name=name).parameters() for name, inits in tree.items()}
        off = self.deterministic if deterministic is None else deterministic
        dropout = nn.Dropout(self.dropout_rate, settings.dropout_broadcast_dims, deterministic=off)
        weight_dropout = nn.Dropout(self.weight_dropout_rate, deterministic=off)
        return running.Runner(settings, params, dropout, weight_dropout)
