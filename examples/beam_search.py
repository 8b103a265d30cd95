"""Beam search for one sequence, in one compiled loop. `jax.vmap` runs it on a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# From (carry, tokens [beams]) to (carry, log-probabilities [beams, vocabulary]).
Step = Callable[[Any, jax.Array], tuple[Any, jax.Array]]


def search(
    step: Step, carry: Any, *, start: int, end: int, beams: int, longest: int
) -> tuple[jax.Array, jax.Array]:
    """The likeliest sequences that it finds, [beams, longest], and their log-probabilities.

    The best comes first, and each is padded with `end`. `carry` has no batch axis.
    """

    def extend(state: tuple, position: jax.Array) -> tuple:
        carry, last, sequences, scores = state
        carry, log_probabilities = step(carry, last)
        vocabulary = log_probabilities.shape[1]
        # A finished sequence has one way to go on, at no cost, and so keeps its place and score.
        only_end = jnp.where(jnp.arange(vocabulary) == end, 0.0, -jnp.inf)
        is_finished = (last == end) & (position > 0)
        totals = scores[:, None] + jnp.where(is_finished[:, None], only_end, log_probabilities)
        scores, best = jax.lax.top_k(totals.ravel(), beams)
        parents, last = jnp.divmod(best, vocabulary)
        carry = jax.tree.map(lambda array: array[parents], carry)
        return (carry, last, sequences[parents].at[:, position].set(last), scores), None

    # The beams start out the same, so only one may count, or all would choose alike.
    scores = jnp.full(beams, -jnp.inf).at[0].set(0.0)
    carry = jax.tree.map(lambda array: jnp.broadcast_to(array, (beams, *array.shape)), carry)
    state = carry, jnp.full(beams, start), jnp.full((beams, longest), end), scores
    (_, _, sequences, scores), _ = jax.lax.scan(extend, state, jnp.arange(longest))
    return sequences, scores
