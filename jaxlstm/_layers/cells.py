"""What the LSTM layers and the GRU layers each add to a `Stack`."""

import dataclasses
from types import ModuleType
from typing import ClassVar

import jax

from jaxlstm._cells import gru, lstm
from jaxlstm._layers.initializers import Initializer, Shape
from jaxlstm._layers.stack import Stack
from jaxlstm._layers.structure import Direction
from jaxlstm._runtime import arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMStack(Stack):
    cell = "lstm"
    module: ClassVar[ModuleType] = lstm
    container = lstm.LSTMWeights
    carry_fields = "ch"
    model_settings = "use_peepholes", "projection_features", "cell_clip"

    use_peepholes: bool = False
    projection_features: int | None = None
    cell_clip: float | None = None
    peephole_init: Initializer = jax.nn.initializers.zeros
    projection_init: Initializer = jax.nn.initializers.zeros

    def check_cell(self, direction: Direction) -> None:
        if self.projection_features is not None:
            arguments.count("projection_features", self.projection_features)
        has_peepholes = arguments.flag("use_peepholes", self.use_peepholes)
        lstm.choose_cell(direction.activations, self.cell_clip, has_peepholes)

    def output_features(self, direction: Direction) -> int:
        return self.projection_features or direction.hidden_features

    def cell_parameters(self, direction: Direction) -> dict[str, tuple[Initializer, Shape]]:
        units = direction.hidden_features
        fields: dict[str, tuple[Initializer, Shape]] = {}
        if self.use_peepholes:
            fields["peephole"] = self.peephole_init, (3, units)
        if self.projection_features:
            fields["projection"] = self.projection_init, (units, self.projection_features)
        return fields

    def cell_options(self, direction: Direction) -> dict[str, object]:
        return {"cell_clip": self.cell_clip}

    def make_carry(self, memory: jax.Array, h: jax.Array) -> lstm.Carry:
        return lstm.Carry(memory, h)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRUStack(Stack):
    cell = "gru"
    module: ClassVar[ModuleType] = gru
    container = gru.GRUWeights
    carry_fields = "h"
    model_settings = ()

    def check_cell(self, direction: Direction) -> None:
        gru.choose_cell(direction.activations, direction.reset_after)

    def cell_parameters(self, direction: Direction) -> dict[str, tuple[Initializer, Shape]]:
        if self.use_bias and direction.reset_after:  # in the older form the two would just add
            return {"recurrent_bias": (self.bias_init, (3 * direction.hidden_features,))}
        return {}

    def cell_options(self, direction: Direction) -> dict[str, object]:
        return {"reset_after": direction.reset_after}

    def make_carry(self, memory: jax.Array, h: jax.Array) -> jax.Array:
        return memory  # which in a GRU is h, before that is rounded to the input's type
