"""The drop-ins' route for a cell that has no kernel: its own step, in a fused scan."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._recurrence import validation
from jaxlstm._runtime import arguments

Tree = TypeVar("Tree")


class Options(NamedTuple):
    """The keywords of a call of a drop-in."""

    seq_lengths: ArrayLike | None
    mask: ArrayLike | None
    reset: ArrayLike | None
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool


class Inputs(NamedTuple):
    """What the steps read, in the order in which they run. The flags are boolean [T, *batch]."""

    x: jax.Array
    is_inside: jax.Array | None  # the row's length
    mask: jax.Array | None
    reset: jax.Array | None


class State(NamedTuple):
    """A cell's carry, like its output, may be any pytree."""

    carry: object
    final: object  # the carry after each row's last step, or None if that need not be kept apart


FlaxCell = Callable[[object, jax.Array], tuple[object, object]]
Scan = Callable[[State, Inputs], tuple[State, object]]  # runs `step` along the first axis


def run(
    scan: Scan, x: jax.Array, carry: object, feature_axes: int, options: Options
) -> tuple[object, object]:
    """The final carry, which is right only with `return_carry`, and y.

    The steps are those of Flax, in its order and past each row's length too. So a cell that draws
    noise, or whose rows interact, gives Flax's results.
    """
    shape = x.shape[: x.ndim - feature_axes]
    axis = 0 if options.time_major else len(shape) - 1
    steps, batch = shape[axis], shape[:axis] + shape[axis + 1 :]
    lengths = is_inside = None
    if options.seq_lengths is not None:
        lengths = arguments.lengths("seq_lengths", options.seq_lengths, steps)
        arguments.check_shape("seq_lengths", lengths, batch, "the batch axes of `inputs`")
        is_inside = jax.lax.broadcasted_iota(jnp.int32, (steps, *batch), 0) < lengths[None]

    def in_order(sequence: jax.Array) -> jax.Array:
        sequence = jnp.moveaxis(sequence, axis, 0)
        return flip_rows(sequence, lengths, 0) if options.reverse else sequence

    def as_output(sequence: jax.Array) -> jax.Array:
        if options.reverse and options.keep_order:
            sequence = flip_rows(sequence, lengths, 0)
        return jnp.moveaxis(sequence, 0, axis)

    mask, reset = (
        None if v is None else in_order(validation.per_step(name, v, shape, options.time_major))
        for name, v in {"mask": options.mask, "reset": options.reset}.items()
    )
    if reset is not None and options.reverse:  # the boundary before a step is then met after it
        reset = jnp.concatenate([jnp.zeros_like(reset[:1]), reset[:-1]])
    keeps_final = lengths is not None and options.return_carry
    start = State(carry, carry if keeps_final else None)
    end, y = scan(start, Inputs(in_order(x), is_inside, mask, reset))
    return end.final if keeps_final else end.carry, jax.tree.map(as_output, y)


def step(cell: FlaxCell, state: State, inputs: Inputs) -> tuple[State, object]:
    (old, final), (x, is_inside, mask, reset) = state, inputs
    is_live = is_inside if mask is None else mask if is_inside is None else is_inside & mask
    if reset is not None:
        old = _where(reset, _zeros(old), old)
    if is_live is not None:
        # NaN would reach the gradients. Other padding stays, since a cell might divide by zeros.
        x = _where(is_live, x, jnp.where(jnp.isfinite(x), x, 1))
    new, y = cell(old, x)
    if mask is not None:
        new = _where(mask, new, old)
    if is_inside is not None and final is not None:
        final = _where(is_inside, new, final)
    return State(new, final), y if is_live is None else _where(is_live, y, _zeros(y))


def flip_rows(sequence: jax.Array, lengths: jax.Array | None, axis: int) -> jax.Array:
    """Reverses the steps within each row's length, and those of its padding, as Flax does."""
    steps = sequence.shape[axis]
    if lengths is None or steps == 0:
        return jnp.flip(sequence, axis)
    lengths = jnp.expand_dims(lengths, (axis, *range(lengths.ndim + 1, sequence.ndim)))
    other_axes = [other for other in range(sequence.ndim) if other != axis]
    time = jnp.expand_dims(jnp.arange(steps, dtype=jnp.int32), other_axes)
    return jnp.take_along_axis(sequence, (lengths - 1 - time) % steps, axis)


def _zeros(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def _where(flags: jax.Array, if_true: Tree, otherwise: Tree) -> Tree:
    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.shape(a)[: flags.ndim] != flags.shape:
            raise ValueError(
                "With `seq_lengths`, `mask` or `reset`, each array of the cell's carry and output "
                f"must start with the batch axes {flags.shape}, but one has shape {jnp.shape(a)}."
            )
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, a.ndim)), a, b)

    return jax.tree.map(select, if_true, otherwise)
