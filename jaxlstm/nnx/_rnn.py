"""The stand-in for `flax.nnx.RNN`."""

import functools
from collections.abc import Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxlstm._layers import drop_in, flax_names, standard_cells, stepping
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._layers.stepping import Inputs, State
from jaxlstm._loops import api, nnx_state
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation

_KnownCell = nnx.LSTMCell | nnx.OptimizedLSTMCell | nnx.GRUCell
_LINEARS = {
    nnx.LSTMCell: flax_names.NNX_LSTM,
    nnx.OptimizedLSTMCell: flax_names.NNX_JOINED,
    nnx.GRUCell: flax_names.NNX_JOINED,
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

    Examples:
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
        state_axes: Mapping[Any, int | type[nnx.Carry] | None] | None = None,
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
        arguments.implementation(implementation)
        self.implementation = implementation

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: object = None,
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
        flags = drop_in.flags(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        is_scanned = any(axis not in (None, nnx.Carry) for _, axis in self.state_axes.items())
        lstms = nnx.LSTMCell, nnx.OptimizedLSTMCell
        cell = drop_in.Cell(
            name=type(self.cell).__name__,
            feature_axes=self.cell.num_feature_axes,
            plain_kind=drop_in.plain_kind(self.cell, lstms, nnx.GRUCell),
            first_carry=functools.partial(self._initial_carry, rngs=rngs),
            as_standard=functools.partial(_as_standard, self.cell),
            probe=None if is_scanned else functools.partial(_probe, self.cell),
            scan=self._scan,
        )
        options = stepping.Options(seq_lengths, mask, reset, **flags)
        return drop_in.run(cell, inputs, initial_carry, options, self.implementation)

    def _initial_carry(
        self, shape: tuple[int, ...], rngs: nnx.Rngs | nnx.RngStream | None
    ) -> object:
        cell = self.cell
        method = getattr(cell.initialize_carry, "__func__", None)
        if (
            isinstance(cell, _KnownCell)
            and any(method is kind.initialize_carry for kind in get_args(_KnownCell))
            and cell.carry_init in (None, jax.nn.initializers.zeros)
        ):
            # Flax would draw keys for these zeros, and a closed-over module cannot count them.
            zero = jnp.zeros((*shape[:-1], cell.hidden_features), cell.param_dtype)
            return zero if isinstance(cell, nnx.GRUCell) else (zero, zero)
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        return cell.initialize_carry(shape, self.rngs if rngs is None else rngs)

    def _scan(self, implementation: str, start: State, inputs: Inputs) -> tuple[State, object]:
        """The cell's variables go through the steps as they do in Flax."""
        broadcast = nnx.All(nnx.RngState, self.broadcast_rngs)
        axes = nnx.StateAxes([(broadcast, None), *self.state_axes.items()]), nnx.Carry, 0
        scan = nnx.scan(
            stepping.step, in_axes=axes, unroll=self.unroll, graph=True, graph_updates=True
        )
        with_keys = nnx.split_rngs(splits=1, only=self.broadcast_rngs, squeeze=True)(scan)
        fused = functools.partial(api.call, implementation)
        return nnx_state.call(fused, with_keys, (self.cell, start, inputs), {})


def _as_standard(cell: nnx.RNNCellBase) -> StandardCell | None:
    if not isinstance(cell, _KnownCell):
        return None
    names = next(names for kind, names in _LINEARS.items() if isinstance(cell, kind))
    is_gru = isinstance(cell, nnx.GRUCell)
    if not all(hasattr(cell, name) for side in names for name in side):
        return None
    on_input, on_h, with_bias = (
        [getattr(cell, name) for name in side] for side in (*names, names.with_bias(is_gru))
    )
    if not all(isinstance(linear, nnx.Linear) for linear in on_input + on_h):
        return None
    if not all(linear.use_bias for linear in with_bias):
        return None
    return StandardCell(
        is_gru,
        kernels=[linear.kernel[...] for linear in on_input],
        recurrent_kernels=[linear.kernel[...] for linear in on_h],
        biases=[linear.bias[...] for linear in with_bias],
        gate_fn=cell.gate_fn,
        activation_fn=cell.activation_fn,
        dtype=on_h[0].dtype,
        precision=on_h[0].precision,
    )


def _probe(cell: nnx.RNNCellBase, carry: object, x: jax.ShapeDtypeStruct) -> Probe:
    definition, state = nnx.split(cell, graph=True)

    def step(state: nnx.State, carry: object, x: jax.Array) -> tuple[object, StandardCell | None]:
        copy = nnx.merge(definition, state, copy=True)
        before = nnx_state.arrays_of(copy)
        results = copy(carry, x)
        return results, None if nnx_state.changes(copy, before) else _as_standard(copy)

    return standard_cells.probe(step, state, carry, x)
