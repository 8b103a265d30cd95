"""What the NNX and Linen stand-ins for Flax's `RNN` have in common."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.errors import FlaxError
from flax.linen.recurrent import flip_sequences

from jaxlstm._cells.gru import GRUWeights, gru
from jaxlstm._cells.lstm import lstm
from jaxlstm._layers import stepping
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._loops.types import structure_of
from jaxlstm._recurrence import validation
from jaxlstm._runtime import arguments


@dataclasses.dataclass(frozen=True)
class Cell:
    """A Flax cell, as each library's drop-in reaches it.

    Attributes:
        plain_kind: Which of Flax's cells its class has the `__call__` of, if any.
        first_carry: From the shape of one step's input.
        seeming: What the cell would be if it were standard, or None if it is plainly not.
        probe: From a carry and one step's input. It is None if the variables differ in each step.
        scan: From an `implementation` of `jaxlstm.scan`.
    """

    module: Any
    plain_kind: Literal["lstm", "gru"] | None
    first_carry: Callable[[tuple[int, ...]], Any]
    seeming: Callable[[], StandardCell | None]
    probe: Callable[[Any, jax.ShapeDtypeStruct], Probe] | None
    scan: Callable[[str], stepping.Scan]


def plain_kind(cell: object, lstms: Iterable[type], gru: type) -> Literal["lstm", "gru"] | None:
    if any(type(cell).__call__ is lstm.__call__ for lstm in lstms):
        return "lstm"
    return "gru" if type(cell).__call__ is gru.__call__ else None


def options(rnn: Any, **given: bool | None) -> dict[str, bool]:
    """A call's flags. Where one is None, the module's attribute stands in."""
    return {name: bool(getattr(rnn, name) if v is None else v) for name, v in given.items()}


def run(cell: Cell, inputs: Any, carry: Any, implementation: str, **settings: Any) -> Any:
    """What Flax's `RNN` returns. `settings` are the keywords of `stepping.run`."""
    inputs, feature_axes = arguments.array("inputs", inputs), cell.module.num_feature_axes
    if inputs.ndim <= feature_axes:
        layout = "[T, *batch, D]" if settings["time_major"] else "[*batch, T, D]"
        raise ValueError(f"`inputs` must have shape {layout}, but has {inputs.shape}.")
    time_axis = 0 if settings["time_major"] else inputs.ndim - 1 - feature_axes
    x = jax.ShapeDtypeStruct(inputs.shape[:time_axis] + inputs.shape[time_axis + 1 :], inputs.dtype)
    carry = cell.first_carry(x.shape) if carry is None else carry
    # Flax's cells rely on JAX's default promotion.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        standard = cell.seeming() if feature_axes == 1 else None
        carry = _checked(carry, cell.plain_kind == "gru") if cell.plain_kind else carry
        try:
            found = cell.probe(carry, x) if cell.probe else None
        except (TypeError, ValueError, FlaxError):
            if standard and cell.plain_kind and all(standard.activations()):
                # The kernels' checks name a wrong shape more clearly than the cell's products do.
                check = functools.partial(_on_kernels, standard, implementation="xla", **settings)
                jax.eval_shape(check, inputs, carry)
            raise
        if standard and found and found.is_standard:
            return _on_kernels(standard, inputs, carry, implementation=implementation, **settings)

        if found and found.is_standard:
            implementation = "xla"  # only Flax's own scan makes the parameters as Flax does
        elif implementation in ("onednn", "cuda"):
            raise ValueError(
                f"`implementation={implementation!r}` has only the standard LSTM and GRU, and this "
                f"{type(cell.module).__name__} computes something else. Use 'auto'."
            )
        if found and structure_of(found.carry) == structure_of(carry):
            carry = jax.tree.map(_widened, carry, found.carry)
        return stepping.run(cell.scan(implementation), inputs, carry, feature_axes, **settings)


def _widened(array: jax.Array, to: jax.ShapeDtypeStruct) -> jax.Array:
    """A carry that is narrower than the step's, or that all the rows share, becomes like it."""
    array = array if isinstance(array, jax.Array) else jnp.asarray(array)
    array = array if array.dtype == to.dtype else array.astype(to.dtype)
    return array if array.shape == to.shape else jnp.broadcast_to(array, to.shape)


def _checked(carry: Any, is_gru: bool) -> jax.Array | tuple[jax.Array, ...]:
    """h for a GRU, and a plain (c, h) for an LSTM."""
    is_sequence = isinstance(carry, tuple | list)
    if is_gru and not is_sequence:
        return arguments.array("initial_carry", carry)
    if is_gru or not is_sequence or len(carry) != 2:
        rule = "one array, h, for a GRU cell" if is_gru else "a pair (c, h)"
        shapes = jax.tree.map(jnp.shape, carry)
        raise TypeError(f"`initial_carry` must be {rule}, but has the shapes {shapes}.")
    validation.check_carry_fields("initial_carry", carry)
    return tuple(arguments.array(f"initial_carry[{i}]", array) for i, array in enumerate(carry))


def _on_kernels(
    cell: StandardCell,
    inputs: jax.Array,
    carry: Any,
    *,
    return_carry: bool,
    keep_order: bool,
    **settings: Any,
) -> Any:
    """`settings` go to `jaxlstm.lstm` or `jaxlstm.gru`."""
    memory, h = (carry, carry) if cell.is_gru else carry
    weights = type(cell.parts)(*(part and jnp.concatenate(part, axis=-1) for part in cell.parts))
    dtype, (gate, squash) = cell.product_type(inputs, h), cell.activations()
    # Flax's cells never narrow their memory, and they compute the output from it.
    result_type = jnp.result_type(dtype, memory)
    x, memory = inputs.astype(dtype), memory.astype(result_type)
    settings["precision"] = cell.precision
    final: Any
    if isinstance(weights, GRUWeights):
        if (of_n := weights.recurrent_bias) is not None:
            weights = weights._replace(recurrent_bias=jnp.pad(of_n, (2 * len(of_n), 0)))
        final, y = gru(x, weights, memory, activations=(gate, squash), **settings)
    else:
        start = memory, h.astype(dtype)
        final, y = lstm(x, weights, start, activations=(gate, squash, squash), **settings)
    if settings["reverse"] and not keep_order and y.size:
        lengths, time_major = settings["seq_lengths"], settings["time_major"]
        if lengths is not None:
            lengths = arguments.lengths("seq_lengths", lengths, y.shape[0 if time_major else -2])
        y = flip_sequences(y, lengths, y.ndim - 2, time_major)
    final, y = jax.tree.map(lambda array: array.astype(result_type), (final, y))
    return (final, y) if return_carry else y
