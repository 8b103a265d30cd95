"""The stand-in for `flax.nnx.RNN`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._layers import drop_in, flax_cells
from jaxlstm._runtime import arguments


class RNN(nnx.RNN):
    """`flax.nnx.RNN` around an `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, on our kernels.

    The arguments, the state and the results are Flax's, except that y is 0 past a row's length and
    that a row of length 0 keeps its carry. A zero initial carry draws no random keys, so the layer
    may be closed over by `jax.jit` or `lax.scan`.

    Args:
        cell: The cell. One that cannot be fused raises an error that says why.
        time_major: As in Flax.
        return_carry: As in Flax.
        reverse: As in Flax.
        keep_order: As in Flax.
        unroll: Has no effect, since the loop is inside the kernel.
        state_axes: As in Flax, but no state may be scanned over.
        broadcast_rngs: Has no effect, since a step draws no random numbers.
        rngs: As in Flax.
        implementation: As in `jaxlstm.lstm`.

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
        implementation: str = "auto",
    ) -> None:
        flax_cells.nnx_linears(cell)  # checks the cell
        if state_axes and any(axis not in (None, nnx.Carry) for _, axis in state_axes.items()):
            raise ValueError(
                "`state_axes` must map to None or nnx.Carry only, since every step uses the same "
                f"weights, but is {state_axes!r}."
            )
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
        on_input, on_h = flax_cells.nnx_linears(self.cell)  # again, since a module can be edited
        options = drop_in.options(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        shape = drop_in.step_shape(inputs, options["time_major"])
        if initial_carry is None:
            initial_carry = self._initial_carry(shape, rngs)
        is_gru = isinstance(self.cell, nnx.GRUCell)
        parts = (GRUWeights if is_gru else LSTMWeights)(
            [linear.kernel[...] for linear in on_input],
            [linear.kernel[...] for linear in on_h],
            [linear.bias[...] for linear in (*on_input, *on_h) if linear.use_bias],
        )
        return drop_in.run(
            self.cell,
            parts,
            inputs,
            drop_in.check_carry(initial_carry, is_gru),
            seq_lengths,
            mask=mask,
            reset=reset,
            dtype=on_h[0].dtype,
            precision=on_h[0].precision,
            implementation=self.implementation,
            **options,
        )

    def _initial_carry(self, shape: tuple[int, ...], rngs: Any) -> Any:
        cell: Any = self.cell
        is_own = drop_in.overrides(cell, flax_cells.nnx_base(cell), "initialize_carry")
        if not is_own and cell.carry_init in (None, jax.nn.initializers.zeros):
            # Flax would draw keys for these zeros, and a closed-over module cannot count them.
            zero = jnp.zeros((*shape[:-1], cell.hidden_features), cell.param_dtype)
            return zero if isinstance(cell, nnx.GRUCell) else (zero, zero)
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs.carry.fork()
        return cell.initialize_carry(shape, self.rngs if rngs is None else rngs)
