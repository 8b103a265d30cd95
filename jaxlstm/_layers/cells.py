"""What the LSTM layers and the GRU layers each add to a `Stack`."""

import dataclasses
from typing import Any

import jax

from jaxlstm._cells import gru, lstm
from jaxlstm._layers.stack import Initializer, Shape, Stack
from jaxlstm._runtime import arguments


@dataclasses.dataclass(frozen=True)
class LSTMStack(Stack):
    cell, container, carry_fields = "lstm", lstm.LSTMWeights, "ch"
    model_settings = "use_peepholes", "projection_features", "cell_clip"

    use_peepholes: bool
    projection_features: int | None
    cell_clip: float | None
    peephole_init: Initializer
    projection_init: Initializer

    def check_cell(self) -> None:
        if self.projection_features is not None:
            arguments.count("projection_features", self.projection_features)
        has_peepholes = arguments.flag("use_peepholes", self.use_peepholes)
        lstm.choose_cell(self.activations, self.cell_clip, has_peepholes)

    @property
    def output_features(self) -> int:
        return self.projection_features or self.hidden_features

    def direction_parameters(self, in_features: int) -> dict[str, tuple[Initializer, Shape]]:
        units, outputs = self.hidden_features, self.output_features
        own: dict[str, tuple[Initializer, Shape]] = {
            "kernel": (self.kernel_init, (in_features, 4 * units)),
            "recurrent_kernel": (self.recurrent_kernel_init, (outputs, 4 * units)),
        }
        if self.use_bias:
            own["bias"] = self.bias_init, (4 * units,)
        if self.use_peepholes:
            own["peephole"] = self.peephole_init, (3, units)
        if self.projection_features:
            own["projection"] = self.projection_init, (units, outputs)
        return own

    def run_direction(self, x: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        return lstm.lstm(x, weights, carry, cell_clip=self.cell_clip, **options)

    def step_direction(self, x_t: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        return lstm.lstm_step(x_t, weights, carry, cell_clip=self.cell_clip, **options)


@dataclasses.dataclass(frozen=True)
class GRUStack(Stack):
    cell, container, carry_fields = "gru", gru.GRUWeights, "h"
    model_settings = ("reset_after",)

    reset_after: bool

    def check_cell(self) -> None:
        gru.choose_cell(self.activations, self.reset_after)

    def direction_parameters(self, in_features: int) -> dict[str, tuple[Initializer, Shape]]:
        units = self.hidden_features
        own: dict[str, tuple[Initializer, Shape]] = {
            "kernel": (self.kernel_init, (in_features, 3 * units)),
            "recurrent_kernel": (self.recurrent_kernel_init, (units, 3 * units)),
        }
        if self.use_bias:
            own["bias"] = self.bias_init, (3 * units,)
        if self.use_bias and self.reset_after:  # in the older form the two biases would just add
            own["recurrent_bias"] = self.bias_init, (3 * units,)
        return own

    def run_direction(self, x: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        return gru.gru(x, weights, carry, reset_after=self.reset_after, **options)

    def step_direction(self, x_t: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        return gru.gru_step(x_t, weights, carry, reset_after=self.reset_after, **options)
