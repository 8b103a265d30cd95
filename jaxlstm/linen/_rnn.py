"""The stand-in for `flax.linen.RNN`."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax.core import lift
from flax.linen.transforms import lift_transform
from jax.typing import ArrayLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._layers import drop_in, standard_cells
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._loops import api
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation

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
    """`flax.linen.RNN`, fused, around any cell.

    A cell that computes just a standard LSTM or GRU runs on their kernels. Any other runs its own
    step in `jaxlstm.scan`. The attributes, the parameters and the results are Flax's, except that y
    is 0 past a row's length and that a row of length 0 keeps its carry.

    Attributes:
        implementation: As in `jaxlstm.lstm`, or for another cell as in `jaxlstm.scan`.

    Example:
        >>> module, x = jaxlstm.linen.RNN(nn.OptimizedLSTMCell(8)), jnp.ones((2, 10, 3))
        >>> y = module.apply(module.init(jax.random.key(0), x), x)
    """

    _: dataclasses.KW_ONLY
    implementation: Implementation = "auto"

    def __post_init__(self) -> None:
        arguments.implementation(self.implementation)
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
        options = drop_in.options(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        key = jax.random.key(0) if init_key is None else init_key
        cell = drop_in.Cell(
            self.cell,
            drop_in.plain_kind(self.cell, [nn.LSTMCell, nn.OptimizedLSTMCell], nn.GRUCell),
            functools.partial(self.cell.initialize_carry, key),
            functools.partial(_seeming, self.cell),
            None if self.variable_axes else functools.partial(_probe, self),
            lambda implementation: functools.partial(_scan, self, implementation),
        )
        return drop_in.run(cell, inputs, initial_carry, self.implementation, **options, **masking)


def _seeming(cell: Any) -> StandardCell | None:
    if not isinstance(cell, nn.LSTMCell | nn.OptimizedLSTMCell | nn.GRUCell):
        return None
    paths = _GRU_PATHS if isinstance(cell, nn.GRUCell) else _LSTM_PATHS
    saved = cell.variables.get("params", {})
    if any(leaf not in saved.get(layer, {}) for part in paths for layer, leaf in part or ()):
        return None
    parts = (part and [nn.unbox(saved[layer][leaf]) for layer, leaf in part] for part in paths)
    return StandardCell(type(paths)(*parts), cell.gate_fn, cell.activation_fn, cell.dtype)


# A module can be called inside a new trace only through one of Flax's lifted transforms.
def _scan(rnn: RNN, implementation: str, step: Callable[..., Any], carry: Any, xs: Any) -> Any:
    def fused(function: Callable[..., Any]) -> Callable[..., Any]:
        def inner(make_scope: Any, repack: Any, variables: Any, rngs: Any) -> Any:
            def run() -> tuple[Any, Any]:
                scope = make_scope(variables, rngs)
                return function(scope), repack(scope)

            return api.call(implementation, run)

        return lift.pack(inner, (True,), (True,), (True,))

    scan = nn.scan(
        step,
        unroll=rnn.unroll,
        variable_axes=rnn.variable_axes,
        variable_broadcast=rnn.variable_broadcast,
        variable_carry=rnn.variable_carry,
        split_rngs=rnn.split_rngs,
    )
    return lift_transform(fused, lambda cell: scan(cell, carry, xs))(rnn.cell)


def _probe(rnn: RNN, carry: Any, x: jax.ShapeDtypeStruct) -> Probe:
    """The cell sees the variables and the keys that it would in a step, and changes none."""

    def step(cell: Any, carry: Any, x: jax.Array) -> tuple[Any, StandardCell | None]:
        before = jax.tree.leaves(cell.variables)
        results = cell(carry, x)
        is_same = list(map(id, before)) == list(map(id, jax.tree.leaves(cell.variables)))
        return results, _seeming(cell) if is_same or cell.is_initializing() else None

    def probed(function: Callable[..., Any]) -> Callable[..., Any]:
        def inner(make_scope: Any, _: Any, variables: Any, rngs: Any) -> tuple[Probe, Any]:
            def run(state: Any, carry: Any, x: jax.Array) -> Any:
                scopes = make_scope(*state)
                for scope in jax.tree.leaves(scopes):
                    scope.rng_counters = copy.deepcopy(scope.rng_counters)
                return function(scopes, carry, x)

            return standard_cells.probe(run, (variables, rngs), carry, x), ()

        collections = rnn.variable_broadcast, rnn.variable_carry
        return lift.pack(inner, collections, collections, tuple(rnn.split_rngs))

    return lift_transform(probed, step)(rnn.cell)
