"""`checkpoint_every`: a sequence in segments, of which the backward pass keeps only carries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxlstm._lstm import symbolic
from jaxlstm._lstm.types import Operands

Arrays = Sequence[jax.Array]
Lstm = Callable[[Operands], Arrays]
Segment = Callable[..., tuple[Arrays, jax.Array]]  # (weights, carry, x, flags) -> (carry, y)
_WEIGHTS = "kernel", "recurrent_kernel", "vectors", "projection"


def run(lstm: Lstm, inference: Lstm | None, call: Operands, axis: int, length: int) -> Arrays:
    """`lstm(call)`, `length` steps at a time along `axis`.

    A native `lstm` comes with `inference`, which is the same without its `custom_vjp`.
    """
    if not isinstance(reverse := call.reverse, bool):
        # The order of the segments has to be static. Flags are the same in either direction.
        def orient(a: jax.Array) -> jax.Array:
            return jnp.where(call.reverse, jnp.flip(a, axis), a)

        x, flags = jax.tree.map(orient, (call.x, call.flags))
        y, c, h = run(lstm, inference, call._replace(x=x, flags=flags, reverse=False), axis, length)
        return orient(y), c, h

    def segment(lstm: Lstm, weights: Any, carry: Arrays, x: jax.Array, flags: Any) -> Any:
        narrow = jax.tree.map(lambda w: w.astype(x.dtype), weights)
        y, c, h = lstm(Operands(x, c=carry[0], h=carry[1], flags=flags, reverse=reverse, **narrow))
        return (c, h), y

    # Narrowed inside the loop, so that their gradients are summed in the wide type.
    wide = jax.tree.map(lambda w: w.astype(call.c.dtype), {n: getattr(call, n) for n in _WEIGHTS})
    args = axis, length, reverse, wide, (call.c, call.h), call.x, call.flags
    if inference is None:
        carry, y = _stacked(partial(segment, lstm), *args)
    else:
        carry, y = _in_place(partial(segment, lstm), partial(segment, inference), *args)
    return y, *carry


def _stacked(
    segment: Segment, axis: int, length: int, reverse: bool, *args: Any
) -> tuple[Arrays, jax.Array]:
    """Scans over a stack of the segments. That copies the sequences, but allows `jax.jvp`."""
    weights, carry, x, flags = args
    count, rest = divmod(x.shape[axis], length)

    def whole_segments(carry: Arrays) -> tuple[Arrays, jax.Array]:
        def split(a: jax.Array) -> jax.Array:
            a = jax.lax.slice_in_dim(a, 0, count * length, axis=axis)
            a = a.reshape(*a.shape[:axis], count, length, *a.shape[axis + 1 :])
            return jnp.moveaxis(a, axis, 0)

        step = jax.checkpoint(lambda carry, part: segment(weights, carry, *part), prevent_cse=False)
        carry, y = jax.lax.scan(step, carry, jax.tree.map(split, (x, flags)), reverse=reverse)
        return carry, jax.lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)

    def short_segment(carry: Arrays) -> tuple[Arrays, jax.Array]:
        part = _slices((x, flags), count * length, rest, axis)
        return jax.checkpoint(segment)(weights, carry, *part)

    order = -1 if reverse else 1
    outputs = []
    for part in [whole_segments, short_segment][: 1 + (rest > 0)][::order]:
        carry, y = part(carry)
        outputs.append(y)
    return carry, jnp.concatenate(outputs[::order], axis)


def _in_place(
    segment: Segment, inference: Segment, axis: int, length: int, reverse: bool, *args: Any
) -> tuple[Arrays, jax.Array]:
    """Reads and writes each segment where it lies.

    It has a backward pass of its own, since JAX's would add up a whole dx for every segment.
    """
    steps = args[2].shape[axis]

    def advance(weights: Any, carry: Arrays, *inputs: Any) -> Any:
        def body(state: Any, start: Any, size: int, _: None) -> tuple[Any, Arrays]:
            carry, y = inference(weights, state[0], *_slices(inputs, start, size, axis))
            return (carry, jax.lax.dynamic_update_slice_in_dim(state[1], y, start, axis)), state[0]

        y = jnp.repeat(jnp.expand_dims(jnp.zeros_like(carry[1]), axis), steps, axis)
        return _sweep(body, (carry, y), [None, None], steps, length, reverse)

    @jax.custom_vjp
    def loop(*args: Any) -> tuple[Arrays, jax.Array]:
        return advance(*args)[0]

    def save(*primals: Any) -> Any:
        weights, carry, x, flags = custom_vjp_primal_tree_values(primals)
        outputs, carries = advance(weights, carry, x, flags)
        return outputs, (symbolic.mark(primals[2]), weights, carries, x, flags)

    def pull_back(kept: Any, cotangents: Any) -> Any:
        marker, weights, carries, x, flags = kept
        input_gradient = symbolic.is_wanted(marker)
        dcarry, dy = jax.tree.map(symbolic.instantiate, cotangents)

        def body(state: Any, start: Any, size: int, carry: Arrays) -> tuple[Any, None]:
            own_x, own_flags, own_dy = _slices((x, flags, dy), start, size, axis)

            def own(weights: Any, carry: Arrays, x: jax.Array = own_x) -> Any:
                return segment(weights, carry, x, own_flags)

            total, dcarry, dx = state
            vjp = jax.vjp(own, weights, carry, *[own_x] * input_gradient)[1]
            dweights, dcarry, *own_dx = vjp((dcarry, own_dy))
            if input_gradient:
                dx = jax.lax.dynamic_update_slice_in_dim(dx, own_dx[0], start, axis)
            return (jax.tree.map(jnp.add, total, dweights), dcarry, dx), None

        total, dx = jax.tree.map(jnp.zeros_like, (weights, x if input_gradient else None))
        return *_sweep(body, (total, dcarry, dx), carries, steps, length, not reverse)[0], None

    loop.defvjp(save, pull_back, symbolic_zeros=True)
    return loop(*args)


def _sweep(
    body: Callable[..., Any], state: Any, given: Any, steps: int, length: int, reverse: bool
) -> tuple[Any, Any]:
    """A scan of `body(state, start, size, given)` over the segments.

    What is given and returned for them is a pair: a stack for the whole ones, and the short one's.
    """
    count, rest = divmod(steps, length)
    returned = [None, None]
    if rest and reverse:
        state, returned[1] = body(state, count * length, rest, given[1])
    each = jnp.arange(count) * length, given[0]
    state, returned[0] = jax.lax.scan(
        lambda state, own: body(state, own[0], length, own[1]), state, each, reverse=reverse
    )
    if rest and not reverse:
        state, returned[1] = body(state, count * length, rest, given[1])
    return state, returned


def _slices(arrays: Any, start: Any, size: int, axis: int) -> Any:
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, axis), arrays)
