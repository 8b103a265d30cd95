"""The stand-in for `flax.linen.RNN`."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core.scope import in_filter
from flax.linen.module import _global_interceptor_stack
from jax.typing import ArrayLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._layers import drop_in, flax_cells
from jaxlstm._runtime import arguments

# The layer and the parameter in which a cell keeps each block of our weights.
_LSTM_PATHS = LSTMWeights(
    kernel=[(f"i{gate}", "kernel") for gate in "ifgo"],
    recurrent_kernel=[(f"h{gate}", "kernel") for gate in "ifgo"],
    bias=[(f"h{gate}", "bias") for gate in "ifgo"],
)
_GRU_PATHS = GRUWeights(
    kernel=[(f"i{gate}", "kernel") for gate in "rzn"],
    recurrent_kernel=[(f"h{gate}", "kernel") for gate in "rzn"],
    bias=[(f"i{gate}", "bias") for gate in "rzn"],
    recurrent_bias=[("hn", "bias")],  # r and z have none
)


class RNN(nn.RNN):
    """`flax.linen.RNN` around an `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, on our kernels.

    The attributes, the parameters and the results are Flax's, except that y is 0 past a row's
    length and that a row of length 0 keeps its carry.

    Attributes:
        cell: The cell. One that cannot be fused raises an error that says why.
        unroll: Has no effect, since the loop is inside the kernel.
        variable_axes: Must be empty: nothing is kept for each step.
        variable_broadcast: Must include "params".
        variable_carry: Has no effect, since these cells have no other variables.
        split_rngs: Must not split "params".
        implementation: As in `jaxlstm.lstm`.

    Example:
        >>> module, x = jaxlstm.linen.RNN(nn.OptimizedLSTMCell(8)), jnp.ones((2, 10, 3))
        >>> y = module.apply(module.init(jax.random.key(0), x), x)
    """

    _: dataclasses.KW_ONLY
    implementation: str = "auto"

    def __post_init__(self) -> None:
        drop_in.check_cell(self.cell, flax_cells.LINEN_CELLS)
        arguments.implementation(self.implementation)
        splits = any(split and in_filter(key, "params") for key, split in self.split_rngs.items())
        for name, rule, is_broken in [
            ("variable_axes", "be empty", bool(self.variable_axes)),
            (
                "variable_broadcast",
                "hold 'params'",
                not in_filter(self.variable_broadcast, "params"),
            ),
            ("split_rngs", "not split 'params'", splits),
        ]:
            if is_broken:
                raise ValueError(
                    f"`{name}` must {rule}, since all steps share their variables, "
                    f"but is {getattr(self, name)!r}."
                )
        super().__post_init__()

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Any = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> Any:
        """Returns y, or (carry, y) if `return_carry`.

        `mask` and `reset`, which Flax lacks, are as in `jaxlstm.lstm`. They are in the order of
        `inputs`, and a reset sets the carry to zero.
        """
        cell: Any = self.cell
        if _global_interceptor_stack:  # Flax has no public way to ask
            warnings.warn(
                "`nn.intercept_methods` is active, but jaxlstm.linen.RNN never calls its cell or "
                "the cell's Dense layers, so an interceptor cannot change them. If it should, use "
                "Flax's RNN.",
                stacklevel=1,  # one place, so that Python shows it once
            )
        options = drop_in.options(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        shape = drop_in.step_shape(inputs, options["time_major"])
        if initial_carry is None:
            key = jax.random.key(0) if init_key is None else init_key
            initial_carry = cell.initialize_carry(key, shape)
        carry = drop_in.check_carry(initial_carry, isinstance(cell, nn.GRUCell))
        return drop_in.run(
            cell,
            _parameters(cell, shape[-1], carry[-1].shape[-1:]),
            inputs,
            carry,
            seq_lengths,
            mask=mask,
            reset=reset,
            dtype=cell.dtype,
            implementation=self.implementation,
            **options,
        )


def _parameters(cell: Any, width: int, state_shape: tuple[int, ...]) -> LSTMWeights | GRUWeights:
    """The cell's parameters, in blocks. New ones take H from the carry, as in Flax."""
    is_gru = isinstance(cell, nn.GRUCell)
    paths, saved = _GRU_PATHS if is_gru else _LSTM_PATHS, cell.variables.get("params", {})
    if any(leaf not in saved.get(layer, {}) for part in paths for layer, leaf in part or ()):
        # One step makes them just as Flax's RNN would, or raises Flax's error for what is missing.
        state = jnp.zeros(state_shape, cell.param_dtype)
        with jax.numpy_dtype_promotion("standard"):
            cell(state if is_gru else (state, state), jnp.zeros(width, cell.param_dtype))
        saved = cell.variables["params"]
    parts = type(paths)(
        *(part and [nn.unbox(saved[layer][leaf]) for layer, leaf in part] for part in paths)
    )
    if isinstance(parts, GRUWeights):
        (of_n,) = parts.recurrent_bias
        return parts._replace(recurrent_bias=[jnp.zeros_like(of_n), jnp.zeros_like(of_n), of_n])
    return parts
