"""The drop-ins' route for a cell that has no kernel: its own step, in a fused scan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences

from jaxlstm._recurrence import validation
from jaxlstm._runtime import arguments

# Runs `step(cell, carry, inputs)` along the first axis, from a first carry and the sequences.
Scan = Callable[[Callable[[Any, Any, Any], tuple[Any, Any]], Any, Any], tuple[Any, Any]]


class Flags(NamedTuple):
    """Each is None, or boolean [T, *batch] in the order in which the steps run."""

    inside: jax.Array | None
    mask: jax.Array | None
    reset: jax.Array | None


def run(
    scan: Scan,
    inputs: jax.Array,
    carry: Any,
    feature_axes: int,
    *,
    seq_lengths: Any,
    mask: Any,
    reset: Any,
    return_carry: bool,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
) -> Any:
    """What Flax's `RNN` returns.

    The steps are those of Flax, in its order and past each row's length too. So a cell that draws
    noise, or whose rows interact, gives Flax's results.
    """
    shape = inputs.shape[: inputs.ndim - feature_axes]
    axis, rank = 0 if time_major else len(shape) - 1, len(shape) - 1
    steps, batch = shape[axis], shape[:axis] + shape[axis + 1 :]
    inside = None
    if seq_lengths is not None:
        seq_lengths = arguments.lengths("seq_lengths", seq_lengths, steps)
        arguments.check_shape("seq_lengths", seq_lengths, batch, "the batch axes of `inputs`")
        inside = jax.lax.broadcasted_iota(jnp.int32, (steps, *batch), 0) < seq_lengths[None]

    def flipped(sequence: jax.Array) -> jax.Array:
        return flip_sequences(sequence, seq_lengths, rank, time_major=True) if steps else sequence

    def in_order(sequence: jax.Array) -> jax.Array:
        sequence = jnp.moveaxis(sequence, axis, 0)
        return flipped(sequence) if reverse else sequence

    mask, reset = (
        None if value is None else in_order(validation.per_step(name, value, shape, time_major))
        for name, value in {"mask": mask, "reset": reset}.items()
    )
    if reset is not None and reverse:  # the boundary before a step is then met after it
        reset = jnp.concatenate([jnp.zeros_like(reset[:1]), reset[:-1]])
    is_kept_apart = inside is not None and return_carry
    xs = in_order(inputs), Flags(inside, mask, reset)
    (carry, final), y = scan(_step, (carry, carry if is_kept_apart else None), xs)
    y = jax.tree.map(flipped, y) if reverse and keep_order else y
    y = jax.tree.map(lambda sequence: jnp.moveaxis(sequence, 0, axis), y)
    return (final if is_kept_apart else carry, y) if return_carry else y


def _step(cell: Any, state: tuple[Any, Any], inputs: tuple[jax.Array, Flags]) -> tuple[Any, Any]:
    """The state is the carry and, if it is wanted, the carry after each row's last step."""
    (old, final), (x, (inside, mask, reset)) = state, inputs
    live = inside if mask is None else mask if inside is None else inside & mask
    old = _where(reset, _zeros(old), old) if reset is not None else old
    if live is not None:
        # NaN would reach the gradients. Other padding stays, since a cell might divide by zeros.
        x = _where(live, x, jnp.where(jnp.isfinite(x), x, 1))
    new, y = cell(old, x)
    new = new if mask is None else _where(mask, new, old)
    final = final if final is None else _where(inside, new, final)
    return (new, final), y if live is None else _where(live, y, _zeros(y))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _where(flags: Any, if_true: Any, otherwise: Any) -> Any:
    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.shape(a)[: flags.ndim] != flags.shape:
            raise ValueError(
                "With `seq_lengths`, `mask` or `reset`, each array of the cell's carry and output "
                f"must start with the batch axes {flags.shape}, but one has shape {jnp.shape(a)}."
            )
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, a.ndim)), a, b)

    return jax.tree.map(select, if_true, otherwise)
