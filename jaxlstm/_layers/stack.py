"""The settings and parameters of a stack of layers, for NNX and Linen alike."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import zeros
from jax.typing import DTypeLike

from jaxlstm._cells import gru, lstm
from jaxlstm._cells.any_cell import Weights
from jaxlstm._layers import initializers, requirements, structure
from jaxlstm._layers.initializers import Initializer, Shape
from jaxlstm._layers.structure import Direction, Structure
from jaxlstm._recurrence.activations import is_number
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.int8 import Floats
from jaxlstm._runtime.numerics import accumulator

CellCarry = lstm.Carry | jax.Array  # of one direction of an LSTM, or of a GRU
# An entry for each layer: its cell's carry or a pair of them, which only a layer's settings decide.
StackCarry = tuple[Any, ...]
CarryLike = Floats | Sequence[object]  # what a user may give
GivenCarry = TypeVar("GivenCarry", bound=CarryLike)  # its containers come back in the final carry

Fields = Mapping[str, Any]  # the parameters of one direction
Params = Mapping[str, Fields]  # by `structure.names`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """A layer's settings, which `jaxlstm.nnx.LSTM` documents. running.py applies it to an input.

    The defaults do nothing. They serve a GRU, which lacks some settings, a stack that only runs
    given weights, and a pickle from before a setting was added.
    """

    cell: ClassVar[str]  # as in `Converted.cell`
    module: ClassVar[ModuleType]  # the cell's, from `_cells`
    container: ClassVar[Any]  # of one direction's weights
    carry_fields: ClassVar[str]  # a letter for each array of one direction's carry
    model_settings: ClassVar[tuple[str, ...]]  # the cell's own that say what it computes, not how

    structure: Structure
    use_bias: bool
    use_peepholes: bool = False
    projection_features: int | None = None
    cell_clip: float | None = None
    learn_initial_state: bool = False
    dropout_rate: float = 0.0
    locked_dropout: bool = False
    weight_dropout_rate: float = 0.0
    time_major: bool = False
    requires: tuple[str, ...] = ()
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: Initializer = zeros
    recurrent_kernel_init: Initializer = zeros
    bias_init: Initializer = zeros
    peephole_init: Initializer = zeros
    projection_init: Initializer = zeros
    per_gate_init: bool = False
    forget_bias: float = 0.0
    checkpoint_every: int | None = None
    implementation: Implementation = "auto"

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], width_name: str) -> Self:
        """From a layer's arguments or attributes, among which there may be others."""
        settings = {
            **settings,
            "structure": structure.from_settings(settings, width_name),
            "requires": requirements.checked(settings["requires"]),
        }
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names})

    def __setstate__(self, state: dict[str, object]) -> None:
        """Left to the class, a missing initialiser would be a method, which equals no other."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        vars(self).update(defaults | state)

    def __post_init__(self) -> None:
        flags = "use_bias", "time_major", "locked_dropout", "learn_initial_state", "per_gate_init"
        for name in (*flags, "use_peepholes"):
            arguments.flag(name, getattr(self, name))
        for name in ("checkpoint_every", "projection_features"):
            if getattr(self, name) is not None:
                arguments.count(name, getattr(self, name))
        for _, direction in self.structure.directions():
            if self.cell == "lstm":  # each checks the activations and the cell's own settings
                lstm.choose_cell(direction.activations, self.cell_clip, self.use_peepholes)
            else:
                gru.choose_cell(direction.activations, direction.reset_after)
        for name in ("dropout_rate", "weight_dropout_rate"):
            rate = getattr(self, name)
            if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
                raise ValueError(f"`{name}` must be in [0, 1), but is {rate!r}.")
        if not is_number(self.forget_bias) or not math.isfinite(self.forget_bias):
            raise ValueError(f"`forget_bias` must be a finite number, but is {self.forget_bias!r}.")
        if self.forget_bias and not self.use_bias:
            raise ValueError("`forget_bias` needs `use_bias=True`.")
        arguments.float_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else -2

    @property
    def dropout_broadcast_dims(self) -> tuple[int, ...]:
        return (self.time_axis,) if self.locked_dropout else ()

    def output_features(self, direction: Direction) -> int:
        """The width of one direction's h."""
        return self.projection_features or direction.hidden_features

    def make_carry(self, memory: jax.Array, h: jax.Array) -> CellCarry:
        """One direction's. A GRU's memory is its h, before that is rounded to the input's type."""
        return lstm.Carry(memory, h) if self.cell == "lstm" else memory

    def without_initializers(self) -> Self:
        """The same layer, with zeros for every initialiser.

        A user's are closures, which `pickle` refuses and `jit` compares by identity.
        """
        names = [field.name for field in dataclasses.fields(self) if field.type is Initializer]
        inits: dict[str, Any] = dict.fromkeys(names, zeros)
        return dataclasses.replace(self, **inits)

    def parameters(self, in_features: int) -> dict[str, dict[str, Initializer]]:
        """The parameter tree, with a function from a random key to the value at each leaf."""
        tree = {}
        for layer, names in self.structure.named_layers():
            for name, direction in zip(names, layer.directions, strict=True):
                fields = self._direction_parameters(direction, in_features)
                tree[name] = {
                    field: initializers.of_key(init, shape, self.param_dtype)
                    for field, (init, shape) in fields.items()
                }
            in_features = layer.width([*map(self.output_features, layer.directions)])
        return tree

    def weights(self, fields: Fields) -> Weights:
        """One direction's parameters in the cell's container, which has no initial state."""
        return self.container(**{n: fields[n] for n in self.container._fields if n in fields})

    def learned_carry(self, fields: Fields) -> CellCarry:
        """The learned state among one direction's parameters, as a carry without batch axes."""
        return self.make_carry(fields.get("initial_c", fields["initial_h"]), fields["initial_h"])

    def initialize_carry(
        self,
        batch_shape: int | Sequence[int],
        dtype: DTypeLike | None,
        params: Params | None = None,
    ) -> StackCarry:
        """The learned state if there is one and `params` are given, and otherwise zeros."""
        dtype = self.compute_dtype(self.param_dtype if dtype is None else dtype)
        batch = arguments.shape("batch_shape", batch_shape)

        def carry(name: str, direction: Direction) -> CellCarry:
            zero_carry = self.make_carry(
                jnp.zeros((*batch, direction.hidden_features), accumulator(dtype)),
                jnp.zeros((*batch, self.output_features(direction)), dtype),
            )
            if params is None or not self.learn_initial_state:
                return zero_carry
            return jax.tree.map(
                lambda row, zero: jnp.broadcast_to(jnp.asarray(row, zero.dtype), zero.shape),
                self.learned_carry(params[name]),
                zero_carry,
            )

        named = self.structure.named_layers()
        layers = (tuple(map(carry, names, layer.directions)) for layer, names in named)
        return tuple(pair if len(pair) == 2 else pair[0] for pair in layers)

    def compute_dtype(self, input_dtype: DTypeLike) -> np.dtype:
        if self.dtype is not None:
            return jnp.dtype(self.dtype)
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(arguments.float_dtype("dtype", input_dtype), self.param_dtype)

    def _direction_parameters(
        self, direction: Direction, in_features: int
    ) -> dict[str, tuple[Initializer, Shape]]:
        """The parameters of one layer and direction, in the order in which they are drawn."""
        units, outputs = direction.hidden_features, self.output_features(direction)
        gates = self.module.GATES
        on_input, on_h, bias_init = self.kernel_init, self.recurrent_kernel_init, self.bias_init
        if self.per_gate_init:
            on_input, on_h = (initializers.for_each_gate(init, gates) for init in (on_input, on_h))
        if self.forget_bias:
            bias_init = initializers.with_forget_bias(bias_init, gates, float(self.forget_bias))
        fields: dict[str, tuple[Initializer, Shape]] = {
            "kernel": (on_input, (in_features, gates * units)),
            "recurrent_kernel": (on_h, (outputs, gates * units)),
        }
        if self.use_bias:
            fields["bias"] = bias_init, (gates * units,)
        if self.use_bias and self.cell == "gru" and direction.reset_after:  # or the two just add
            fields["recurrent_bias"] = self.bias_init, (gates * units,)
        if self.use_peepholes:
            fields["peephole"] = self.peephole_init, (3, units)
        if self.projection_features:
            fields["projection"] = self.projection_init, (units, outputs)
        if self.learn_initial_state:
            widths = {"c": units, "h": outputs}
            fields |= {f"initial_{s}": (zeros, (widths[s],)) for s in self.carry_fields}
        return fields
