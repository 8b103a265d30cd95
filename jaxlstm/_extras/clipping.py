"""Gradient clipping by average norm."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._runtime import arguments, numerics

if TYPE_CHECKING:
    import optax  # type: ignore[import-untyped]


def clip_by_average_norm(max_norm: ArrayLike) -> "optax.GradientTransformation":
    """An Optax transformation that scales each array down to an average norm of `max_norm`.

    An array's average norm is its L2 norm divided by its number of elements. An array within the
    bound is unchanged, and so is one that holds a NaN or an infinity. Each keeps its type.

    Args:
        max_norm: A positive scalar. It may be traced, as under `optax.inject_hyperparams`.

    Examples:
        >>> optimizer = optax.chain(jaxlstm.clip_by_average_norm(0.5), optax.adam(1e-3))
    """
    import optax  # here, so that importing jaxlstm does not

    with jax.ensure_compile_time_eval():
        bound = arguments.array("max_norm", max_norm)
        arguments.check_shape("max_norm", bound, (), "that of a scalar")
        if not isinstance(bound, jax.core.Tracer) and not bound > 0:
            raise ValueError(f"`max_norm` must be positive, but is {max_norm}.")

    def clip(updates: "optax.Updates", params: object) -> "optax.Updates":
        return jax.tree.map(lambda update: _clip(update, max_norm), updates)

    return optax.stateless(clip)


def _clip(update: ArrayLike, max_norm: ArrayLike) -> jax.Array:
    update = arguments.floats("updates", update)
    wide = update.astype(numerics.accumulator(update.dtype))
    bound = jnp.asarray(max_norm, wide.dtype) * float(wide.size)
    # Exploding gradients are scaled first, since their squares could overflow. XLA multiplies by
    # the scale's reciprocal, which must not be so small that it is flushed to 0.
    largest = jax.lax.stop_gradient(jnp.abs(wide).max(initial=1))
    scale = jnp.minimum(largest, 1 / jnp.finfo(wide.dtype).tiny)
    scaled = wide / scale
    squares = jnp.square(scaled).sum()
    is_over = jnp.isfinite(squares) & (jnp.sqrt(squares) * scale > bound)
    # The branch that is not taken gets harmless operands, or its gradient at 0 would be NaN.
    factor = jnp.where(is_over, bound, 0) / jnp.sqrt(jnp.where(is_over, squares, 1))
    return jnp.where(is_over, (scaled * factor).astype(update.dtype), update)
