"""The stand-in for `flax.nnx.RNN`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._layers import drop_in, standard_cells
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._loops import api, nnx_state
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation

# The layers in which each cell keeps its weights on the input and on h, in the order of the gates.
_LINEARS = {
    nnx.LSTMCell: (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    nnx.OptimizedLSTMCell: (("dense_i",), ("dense_h",)),
    nnx.GRUCell: (("dense_i",), ("dense_h",)),
}


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, fused, around any cell.

    A cell that computes just a standard LSTM or GRU runs on their kernels. Any other runs its own
    step in `jaxlstm.scan`. The arguments, the state and the results are Flax's, except that y is 0
    past a row's length and that a row of length 0 keeps its carry. The zero initial carry of Flax's
    LSTM and GRU cells draws no random keys, so the layer may be closed over by `jax.jit`.

    Args:
        cell: The cell.
        time_major: As in Flax.
        return_carry: As in Flax.
        reverse: As in Flax.
        keep_order: As in Flax.
        unroll: As in Flax, wherever the loop is left to XLA.
        state_axes: As in Flax.
        broadcast_rngs: As in Flax.
        rngs: As in Flax.
        implementation: As in `jaxlstm.lstm`, or for another cell as in `jaxlstm.scan`.

    Example:
        >>> layer = jaxlstm.nnx.RNN(nnx.OptimizedLSTMCell(3, 8, rngs=nnx.Rngs(0)))
        >>> y = layer(jnp.ones((2, 10, 3)))
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int = 1,
        state_axes: Mapping[Any, Any] | None = None,
        broadcast_rngs: nnx.filterlib.Filter = None,
        rngs: nnx.Rngs | nnx.RngStream | bool = True,
        implementation: Implementation = "auto",
    ) -> None:
        super().__init__(
            cell,
            time_major=time_major,
            return_carry=return_carry,
            reverse=reverse,
            keep_order=keep_order,
            unroll=unroll,
            state_axes=state_axes,
            broadcast_rngs=broadcast_rngs,
            rngs=rngs,
        )
        self.implementation = arguments.implementation(implementation)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Any = None,
        seq_lengths: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> Any:
        """Returns y, or (carry, y) if `return_carry`.

        `mask` and `reset`, which Flax lacks, are as in `jaxlstm.lstm`. They are in the order of
        `inputs`, and a reset sets the carry to zero.
        """
        options = drop_in.options(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        is_scanned = any(axis not in (None, nnx.Carry) for _, axis in self.state_axes.items())
        cell = drop_in.Cell(
            self.cell,
            drop_in.plain_kind(self.cell, [nnx.LSTMCell, nnx.OptimizedLSTMCell], nnx.GRUCell),
            functools.partial(self._initial_carry, rngs=rngs),
            functools.partial(_seeming, self.cell),
            None if is_scanned else functools.partial(_probe, self.cell),
            lambda implementation: functools.partial(self._scan, implementation),
        )
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        return drop_in.run(cell, inputs, initial_carry, self.implementation, **options, **masking)

    def _initial_carry(self, shape: tuple[int, ...], rngs: Any) -> Any:
        cell: Any = self.cell
        function = getattr(cell.initialize_carry, "__func__", None)
        is_flaxs = any(function is kind.initialize_carry for kind in _LINEARS)
        if is_flaxs and cell.carry_init in (None, jax.nn.initializers.zeros):
            # Flax would draw keys for these zeros, and a closed-over module cannot count them.
            zero = jnp.zeros((*shape[:-1], cell.hidden_features), cell.param_dtype)
            return zero if isinstance(cell, nnx.GRUCell) else (zero, zero)
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        return cell.initialize_carry(shape, self.rngs if rngs is None else rngs)

    def _scan(self, implementation: str, step: Callable[..., Any], carry: Any, xs: Any) -> Any:
        """The cell's variables go through the steps as they do in Flax."""
        broadcast = nnx.All(nnx.RngState, self.broadcast_rngs)
        axes = nnx.StateAxes([(broadcast, None), *self.state_axes.items()])
        scan = nnx.scan(
            step, in_axes=(axes, nnx.Carry, 0), unroll=self.unroll, graph=True, graph_updates=True
        )
        with_keys = nnx.split_rngs(splits=1, only=self.broadcast_rngs, squeeze=True)(scan)
        fused = functools.partial(api.call, implementation)
        return nnx_state.call(fused, with_keys, (self.cell, carry, xs), {})


def _seeming(cell: Any) -> StandardCell | None:
    names = next((names for kind, names in _LINEARS.items() if isinstance(cell, kind)), None)
    if names is None or not all(hasattr(cell, name) for side in names for name in side):
        return None
    on_input, on_h = ([getattr(cell, name) for name in side] for side in names)
    is_gru = isinstance(cell, nnx.GRUCell)
    with_bias = on_input if is_gru else on_h
    if not all(isinstance(linear, nnx.Linear) for linear in on_input + on_h):
        return None
    if not all(linear.use_bias for linear in with_bias):
        return None
    parts = (GRUWeights if is_gru else LSTMWeights)(
        [linear.kernel[...] for linear in on_input],
        [linear.kernel[...] for linear in on_h],
        [linear.bias[...] for linear in with_bias],
    )
    return StandardCell(parts, cell.gate_fn, cell.activation_fn, on_h[0].dtype, on_h[0].precision)


def _probe(cell: nnx.RNNCellBase, carry: Any, x: jax.ShapeDtypeStruct) -> Probe:
    definition, state = nnx.split(cell, graph=True)

    def step(state: nnx.State, carry: Any, x: jax.Array) -> tuple[Any, StandardCell | None]:
        copy = nnx.merge(definition, state, copy=True)
        before = nnx_state.arrays_of(copy)
        results = copy(carry, x)
        return results, None if nnx_state.changes(copy, before) else _seeming(copy)

    return standard_cells.probe(step, state, carry, x)
