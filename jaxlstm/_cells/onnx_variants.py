"""The cells of ONNX's `clip` and `input_forget`, as ONNX Runtime runs them. They are plain JAX."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxlstm._cells import gru, lstm
from jaxlstm._recurrence.activations import Activation
from jaxlstm._recurrence.cell import Blocks
from jaxlstm._recurrence.run import run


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

    def forward(
        self, gates: Blocks, old_c: jax.Array, peepholes: Blocks
    ) -> tuple[jax.Array, jax.Array]:
        gate, candidate, output = self.activations
        i, _, g, o = gates
        i = gate(i + peepholes[0] * old_c if peepholes else i)
        c = (1 - i) * old_c + i * candidate(g)
        return c, gate(o + peepholes[2] * c if peepholes else o) * output(c)


def run_variant(
    x: jax.Array, weights: Any, carry: Any, clip: float | None, input_forget: bool, **options: Any
) -> tuple[Any, jax.Array]:
    """`lstm` or `gru`, whichever suits the weights, with these two attributes."""
    is_lstm = isinstance(weights, lstm.LSTMWeights)
    checked, call = (lstm.prepare if is_lstm else gru.prepare)(x, weights, carry, **options)
    standard = map(Activation, lstm.STANDARD if is_lstm else gru.STANDARD)
    activations: list[Any] = list(checked.cell.activations or standard)
    if clip is not None:  # ONNX Runtime does not bound c on its way to the output's activation
        activations[:2] = [_Clipped(activation, clip) for activation in activations[:2]]
    kind: Any = _CoupledLSTM if input_forget else _ClippedLSTM
    if not is_lstm:
        kind = _ClippedGRU if options["reset_after"] else gru.ResetBeforeGRU
    extras = ("clip",) * (clip is not None) + ("input_forget",) * input_forget
    results = run(dataclasses.replace(checked, cell=kind(tuple(activations), extras=extras)), call)
    c, h = results["final_c"], results["final_h"]
    return lstm.Carry(c, h) if is_lstm else c, results["y"]
