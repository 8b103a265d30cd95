"""What the NNX and Linen stand-ins for Flax's `RNN` have in common."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import jax.numpy as jnp
from flax.errors import FlaxError
from jax.typing import ArrayLike

from jaxlstm._cells.gru import GRUWeights, gru
from jaxlstm._cells.lstm import lstm
from jaxlstm._layers import stepping
from jaxlstm._layers.standard_cells import Probe, StandardCell
from jaxlstm._layers.stepping import Inputs, Options, State
from jaxlstm._loops.types import structure_of
from jaxlstm._recurrence import validation
from jaxlstm._runtime import arguments
from jaxlstm._runtime.arguments import Implementation


@dataclasses.dataclass(frozen=True)
class Cell:
    """A Flax cell, as each library's drop-in reaches it.

    Attributes:
        name: That of its class.
        feature_axes: Its `num_feature_axes`.
        plain_kind: Which of Flax's cells its class has the `__call__` of, if any.
        first_carry: From the shape of one step's input.
        as_standard: What the cell would be if it were standard, or None if it is plainly not.
        probe: From a carry and one step's input. It is None if the variables differ in each step.
        scan: A `stepping.Scan`, once it is given an `implementation` of `jaxlstm.scan`.
    """

    name: str
    feature_axes: int
    plain_kind: Literal["lstm", "gru"] | None
    first_carry: Callable[[tuple[int, ...]], object]
    as_standard: Callable[[], StandardCell | None]
    probe: Callable[[object, jax.ShapeDtypeStruct], Probe] | None
    scan: Callable[[str, State, Inputs], tuple[State, object]]


def plain_kind(cell: object, lstms: Iterable[type], gru: type) -> Literal["lstm", "gru"] | None:
    if any(type(cell).__call__ is lstm.__call__ for lstm in lstms):
        return "lstm"
    return "gru" if type(cell).__call__ is gru.__call__ else None


def flags(rnn: object, **given: bool | None) -> dict[str, bool]:
    """A call's flags. Where one is None, the module's attribute stands in."""
    return {name: bool(getattr(rnn, name) if v is None else v) for name, v in given.items()}


def run(
    cell: Cell, inputs: ArrayLike, carry: object, options: Options, implementation: Implementation
) -> object:
    """What Flax's `RNN` returns."""
    x = arguments.array("inputs", inputs)
    if x.ndim <= cell.feature_axes:
        layout = "[T, *batch, D]" if options.time_major else "[*batch, T, D]"
        raise ValueError(f"`inputs` must have shape {layout}, but has {x.shape}.")
    time_axis = 0 if options.time_major else x.ndim - 1 - cell.feature_axes
    x_t = jax.ShapeDtypeStruct(x.shape[:time_axis] + x.shape[time_axis + 1 :], x.dtype)
    carry = cell.first_carry(x_t.shape) if carry is None else carry
    # Flax's cells rely on JAX's default promotion.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        standard = cell.as_standard() if cell.feature_axes == 1 else None
        carry = _checked(carry, cell.plain_kind == "gru") if cell.plain_kind else carry
        try:
            probe = cell.probe(carry, x_t) if cell.probe else None
        except (TypeError, ValueError, FlaxError):
            if standard and cell.plain_kind and standard.activations():
                # The kernels' checks name a wrong shape more clearly than the cell's products do.
                jax.eval_shape(functools.partial(_on_kernels, standard, options, "xla"), x, carry)
            raise
        if standard and probe and probe.is_standard:
            final, y = _on_kernels(standard, options, implementation, x, carry)
        else:
            final, y = _in_a_scan(cell, probe, options, implementation, x, carry)
    return (final, y) if options.return_carry else y


def _checked(carry: object, is_gru: bool) -> jax.Array | tuple[jax.Array, ...]:
    """h for a GRU, and a plain (c, h) for an LSTM."""
    if is_gru and not isinstance(carry, tuple | list):
        return arguments.array("initial_carry", carry)
    if is_gru or not isinstance(carry, tuple | list) or len(carry) != 2:
        rule = "one array, h, for a GRU cell" if is_gru else "a pair (c, h)"
        shapes = jax.tree.map(jnp.shape, carry)
        raise TypeError(f"`initial_carry` must be {rule}, but has the shapes {shapes}.")
    validation.check_carry_fields("initial_carry", carry)
    return tuple(arguments.array(f"initial_carry[{i}]", array) for i, array in enumerate(carry))


def _on_kernels(
    cell: StandardCell,
    options: Options,
    implementation: Implementation,
    x: jax.Array,
    carry: object,
) -> tuple[object, object]:
    (memory, h), weights = cell.memory_and_h(carry), cell.weights()
    dtype = cell.product_type(x, h)
    # Flax's cells never narrow their memory, and they compute the output from it.
    result_type = jnp.result_type(dtype, memory)
    x, memory = x.astype(dtype), memory.astype(result_type)
    layer: Callable[..., tuple[object, jax.Array]]
    if isinstance(weights, GRUWeights):
        layer = functools.partial(gru, x, weights, memory)
    else:
        layer = functools.partial(lstm, x, weights, (memory, h.astype(dtype)))
    final, y = layer(
        seq_lengths=options.seq_lengths,
        mask=options.mask,
        reset=options.reset,
        reverse=options.reverse,
        time_major=options.time_major,
        activations=cell.activations(),
        precision=cell.precision,
        implementation=implementation,
    )
    if options.reverse and not options.keep_order:  # the kernels leave y in input order
        axis, lengths = 0 if options.time_major else y.ndim - 2, None
        if options.seq_lengths is not None:
            lengths = arguments.lengths("seq_lengths", options.seq_lengths, y.shape[axis])
        y = stepping.flip_rows(y, lengths, axis)
    return jax.tree.map(lambda array: array.astype(result_type), (final, y))


def _in_a_scan(
    cell: Cell,
    probe: Probe | None,
    options: Options,
    implementation: Implementation,
    x: jax.Array,
    carry: object,
) -> tuple[object, object]:
    if probe and probe.is_standard:  # a Linen cell that is being initialised
        implementation = "xla"  # only Flax's own scan makes the parameters as Flax does
    elif implementation in ("onednn", "cuda"):
        raise ValueError(
            f"`implementation={implementation!r}` has only the standard LSTM and GRU, and this "
            f"{cell.name} computes something else. Use 'auto'."
        )
    if probe and structure_of(probe.carry) == structure_of(carry):
        carry = jax.tree.map(_widened, carry, probe.carry)
    scan = functools.partial(cell.scan, implementation)
    return stepping.run(scan, x, carry, cell.feature_axes, options)


def _widened(array: jax.Array, to: jax.ShapeDtypeStruct) -> jax.Array:
    """A carry that is narrower than the step's, or that all the rows share, becomes like it."""
    array = array if isinstance(array, jax.Array) else jnp.asarray(array)
    array = array if array.dtype == to.dtype else array.astype(to.dtype)
    return array if array.shape == to.shape else jnp.broadcast_to(array, to.shape)
