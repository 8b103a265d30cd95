"""The stand-in for `flax.linen.RNN`."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import core
from flax import linen as nn
from jax.typing import ArrayLike

from jaxlstm._layers import drop_in, flax_names, standard_cells, stepping
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._layers.stepping import Inputs, State
from jaxlstm._loops import api
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation

_LSTMS = nn.LSTMCell, nn.OptimizedLSTMCell

Result = TypeVar("Result")
# What a lifted transform is given: variables or keys, in one group for each filter, and functions
# that make scopes of such groups and take the variables out again.
Groups = tuple[object, ...]
Scopes = list[core.Scope]
MakeScopes = Callable[[Groups, Groups], Scopes]
Repack = Callable[[Scopes], Groups]


class RNN(nn.RNN):
    """`flax.linen.RNN`, fused, around any cell.

    A cell that computes just a standard LSTM or GRU runs on their kernels. Any other runs its own
    step in `jaxlstm.scan`. The attributes, the parameters and the results are Flax's, except that y
    is 0 past a row's length and that a row of length 0 keeps its carry.

    Attributes:
        implementation: As in `jaxlstm.lstm`, or for another cell as in `jaxlstm.scan`.

    Examples:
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
        initial_carry: object = None,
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
        flags = drop_in.flags(
            self,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        key = jax.random.key(0) if init_key is None else init_key
        cell = drop_in.Cell(
            name=type(self.cell).__name__,
            feature_axes=self.cell.num_feature_axes,
            plain_kind=drop_in.plain_kind(self.cell, _LSTMS, nn.GRUCell),
            first_carry=functools.partial(self.cell.initialize_carry, key),
            as_standard=functools.partial(_as_standard, self.cell),
            probe=None if self.variable_axes else functools.partial(_probe, self),
            scan=functools.partial(_scan, self),
        )
        options = stepping.Options(seq_lengths, mask, reset, **flags)
        return drop_in.run(cell, inputs, initial_carry, options, self.implementation)


def _as_standard(cell: nn.RNNCellBase) -> StandardCell | None:
    if not isinstance(cell, (*_LSTMS, nn.GRUCell)):
        return None
    is_gru = isinstance(cell, nn.GRUCell)
    names = flax_names.LINEN_GRU if is_gru else flax_names.LINEN_LSTM
    saved = nn.unbox(cell.variables.get("params", {}))
    try:
        return StandardCell(
            is_gru,
            kernels=[saved[name]["kernel"] for name in names.on_input],
            recurrent_kernels=[saved[name]["kernel"] for name in names.on_h],
            biases=[saved[name]["bias"] for name in names.with_bias(is_gru)],
            gate_fn=cell.gate_fn,
            activation_fn=cell.activation_fn,
            dtype=cell.dtype,
            candidate_bias=saved["hn"]["bias"] if is_gru else None,
        )
    except KeyError:  # the cell is not initialised yet, or a subclass has other layers
        return None


def _scan(rnn: RNN, implementation: str, start: State, inputs: Inputs) -> tuple[State, object]:
    scan = nn.scan(
        stepping.step,
        unroll=rnn.unroll,
        variable_axes=rnn.variable_axes,
        variable_broadcast=rnn.variable_broadcast,
        variable_carry=rnn.variable_carry,
        split_rngs=rnn.split_rngs,
    )

    def fused(function: Callable[[Scopes], Result]) -> Callable[[Scopes], Result]:
        def inner(
            make_scopes: MakeScopes, repack: Repack, variables: Groups, keys: Groups
        ) -> tuple[Result, Groups]:
            def run() -> tuple[Result, Groups]:
                scopes = make_scopes(variables, keys)
                return function(scopes), repack(scopes)

            return api.call(implementation, run)

        return core.lift.pack(inner, (True,), (True,), (True,))

    # A module can be called inside a new trace only through one of Flax's lifted transforms.
    return nn.transforms.lift_transform(fused, lambda cell: scan(cell, start, inputs))(rnn.cell)


def _probe(rnn: RNN, carry: object, x: jax.ShapeDtypeStruct) -> Probe:
    """The cell sees the variables and the keys that it would in a step, and changes none."""

    def step(cell: nn.RNNCellBase, carry: object, x: jax.Array) -> tuple[object, object]:
        before = jax.tree.leaves(cell.variables)
        results = cell(carry, x)
        is_same = list(map(id, before)) == list(map(id, jax.tree.leaves(cell.variables)))
        return results, _as_standard(cell) if is_same or cell.is_initializing() else None

    def probed(
        function: Callable[[Scopes, object, jax.Array], tuple[object, StandardCell | None]],
    ) -> Callable[[Scopes], Probe]:
        def inner(
            make_scopes: MakeScopes, _: Repack, variables: Groups, keys: Groups
        ) -> tuple[Probe, Groups]:
            def run(
                groups: tuple[Groups, Groups], carry: object, x: jax.Array
            ) -> tuple[object, StandardCell | None]:
                scopes = make_scopes(*groups)
                for scope in jax.tree.leaves(scopes):  # so that the keys drawn are not counted
                    scope.rng_counters = copy.deepcopy(scope.rng_counters)
                return function(scopes, carry, x)

            return standard_cells.probe(run, (variables, keys), carry, x), ()

        collections = rnn.variable_broadcast, rnn.variable_carry
        return core.lift.pack(inner, collections, collections, tuple(rnn.split_rngs))

    return nn.transforms.lift_transform(probed, step)(rnn.cell)
