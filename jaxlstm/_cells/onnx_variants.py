"""ONNX's `clip` and `input_forget`, as ONNX Runtime runs them. These cells have no kernels."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlstm._cells import gru, lstm
from jaxlstm._recurrence.activations import Activation
from jaxlstm._recurrence.cell import Blocks, Cell
from jaxlstm._runtime.axes import Values


@dataclasses.dataclass(frozen=True)
class _Clipped:
    """An activation whose input is bounded first."""

    activation: Activation
    bound: float

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activation(jnp.clip(x, -self.bound, self.bound))


class _ClippedLSTM(lstm.GeneralLSTM):
    name: ClassVar[Any] = None


class _ClippedGRU(gru.GeneralGRU):
    name: ClassVar[Any] = None


class _CoupledLSTM(_ClippedLSTM):
    """The forget gate is 1 - i, so its own weights are never read."""

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate, output = self.activations
        i, _, g, o = gates
        i = gate(i + peepholes[0] * old_c if peepholes else i)
        f, g = 1 - i, candidate(g)
        c = f * old_c + i * g
        o = gate(o + peepholes[2] * c if peepholes else o)
        return {"i": i, "f": f, "g": g, "o": o, "c": c, "h": o * output(c)}


def variant_of(cell: Cell, clip: float | None, input_forget: bool) -> Cell:
    """An LSTM's or a GRU's cell, with these two attributes."""
    is_lstm = cell.gates == lstm.GATES
    standard = map(Activation, lstm.STANDARD if is_lstm else gru.STANDARD)
    activations: list[Any] = list(cell.activations or standard)
    if clip is not None:  # ONNX Runtime does not bound c on its way to the output's activation
        activations[:2] = [_Clipped(activation, clip) for activation in activations[:2]]
    kind: type[Cell] = _CoupledLSTM if input_forget else _ClippedLSTM
    if not is_lstm:
        kind = gru.ResetBeforeGRU if isinstance(cell, gru.ResetBeforeGRU) else _ClippedGRU
    extras = ("clip",) * (clip is not None) + ("input_forget",) * input_forget
    return kind(tuple(activations), extras=extras)
