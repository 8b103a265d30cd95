"""`checkpoint_every`: a sequence in segments, of which the backward pass keeps only carries."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._lstm.types import Operands

Arrays = Sequence[jax.Array]


def run(lstm: Callable[[Operands], Arrays], call: Operands, axis: int, length: int) -> Arrays:
    """`lstm(call)`, `length` steps at a time along `axis`."""
    if not isinstance(call.reverse, bool):
        # The order of the segments has to be static. Flags are the same in either direction.
        def orient(a: jax.Array) -> jax.Array:
            return jnp.where(call.reverse, jnp.flip(a, axis), a)

        x, flags = jax.tree.map(orient, (call.x, call.flags))
        y, c, h = run(lstm, call._replace(x=x, flags=flags, reverse=False), axis, length)
        return orient(y), c, h

    # Narrowed inside the loop, so that their gradients are summed in the wide type.
    names = "kernel", "recurrent_kernel", "vectors", "projection"
    wide = jax.tree.map(lambda w: w.astype(call.c.dtype), {n: getattr(call, n) for n in names})

    def segment(carry: Arrays, inputs: Any) -> tuple[Arrays, jax.Array]:
        weights = jax.tree.map(lambda w: w.astype(call.x.dtype), wide)
        (c, h), (x, flags) = carry, inputs
        y, c, h = lstm(call._replace(x=x, c=c, h=h, flags=flags, **weights))
        return (c, h), y

    count, rest = divmod(call.x.shape[axis], length)

    def whole_segments(carry: Arrays) -> tuple[Arrays, jax.Array]:
        def split(a: jax.Array) -> jax.Array:
            a = jax.lax.slice_in_dim(a, 0, count * length, axis=axis)
            a = a.reshape(*a.shape[:axis], count, length, *a.shape[axis + 1 :])
            return jnp.moveaxis(a, axis, 0)

        inputs = jax.tree.map(split, (call.x, call.flags))
        step = jax.checkpoint(segment, prevent_cse=False)
        carry, y = jax.lax.scan(step, carry, inputs, reverse=call.reverse)
        return carry, jax.lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)

    def short_segment(carry: Arrays) -> tuple[Arrays, jax.Array]:
        def tail(a: jax.Array) -> jax.Array:
            return jax.lax.slice_in_dim(a, count * length, None, axis=axis)

        return jax.checkpoint(segment)(carry, jax.tree.map(tail, (call.x, call.flags)))

    order = -1 if call.reverse else 1
    carry: Arrays = call.c, call.h
    outputs = []
    for part in [whole_segments, short_segment][: 1 + (rest > 0)][::order]:
        carry, y = part(carry)
        outputs.append(y)
    return jnp.concatenate(outputs[::order], axis), *carry
