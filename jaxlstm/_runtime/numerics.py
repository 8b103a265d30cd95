"""Plain-JAX arithmetic that several ops share.

XLA may evaluate one value several times, fused with different neighbours and so rounded in
different ways. Nothing here may go wrong when two evaluations of a value differ in the last place.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def accumulator(*dtypes: DTypeLike) -> np.dtype:
    """The type of sums over values of these types."""
    return jnp.dtype(jnp.float64 if jnp.float64 in dtypes else jnp.float32)


def end_fusion(reduced: jax.Array) -> jax.Array:
    """The same values, behind an operation that YNNPACK, XLA's CPU library, cannot take.

    The operation is its own derivative and its own transpose, so it ends a fusion there too.
    """
    info = jnp.finfo(reduced.dtype)
    return jax.lax.reduce_precision(reduced, info.nexp, info.nmant)


def row_sum(x: jax.Array, axis: int) -> jax.Array:
    """The sum along an axis, which stays with size 1.

    In jaxlib 0.10.2, YNNPACK gets `t - (p[None] * t).sum(-1, keepdims=True)` wrong when the sum and
    the subtraction are in one fusion. Jacobians of a softmax have that form.
    """
    return end_fusion(x.sum(axis, keepdims=True))


def row_largest(x: jax.Array, axis: int) -> jax.Array:
    """The largest entry along an axis, as a constant: no softmax depends on it."""
    return jax.lax.stop_gradient(x).max(axis, keepdims=True)


@jax.custom_jvp
def minus_largest(x: jax.Array, largest: jax.Array) -> jax.Array:
    """x less `row_largest(x)`, which is never above 0."""
    # The minimum changes nothing, but x has to be rounded for it. Without it, XLA would fuse a
    # product that makes x into the subtraction, and the largest entry would not become 0.
    shifted = jnp.minimum(x, largest) - largest
    # A minimum halves the slope at a tie, and this 0 has the other half. The rule below is not
    # enough: differentiating a `lax.scan` once drops such rules from it.
    return shifted + (jnp.maximum(x, largest) - jnp.maximum(jax.lax.stop_gradient(x), largest))


@minus_largest.defjvp
def _differentiate_minus_largest(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """This saves nothing for the backward pass, where the function's own would save two masks."""
    return minus_largest(*primals), tangents[0] - tangents[1]


def log_sum_exp(shifted: jax.Array, axis: int) -> jax.Array:
    """log(sum(exp(shifted))) for rows whose largest entry is 0, accurate even when it is tiny.

    When one entry dominates, the sum is 1 plus terms that adding to 1 would round away. So a second
    sum leaves that 1 out: the floor of a term is 1 at that entry, and 0 at the others. XLA fuses a
    floor into the sum, as it would not a selection, and so holds only one array of x's size.
    """
    powers = jnp.exp(shifted)
    total, others = row_sum(powers, axis), row_sum(powers - jnp.floor(powers), axis)
    # Putting back what was rounded away is cheaper than `log1p`. If several entries tie for the
    # largest, the sums differ by a whole number instead, and the total needs no help.
    lost = others - (total - 1)
    # With the division last XLA makes one kernel of all this, and with an addition last, three.
    return (jnp.log(total) * total + jnp.where(jnp.abs(lost) < 0.5, lost, 0)) / total
