"""The LSTM in plain JAX: the definition, the `xla` implementation, and the native calls' twins."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._lstm.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime.numerics import accumulator

Arrays = Sequence[jax.Array]


def inference(options: Options, *operands: Any) -> Arrays:
    """Returns y and the final c and h."""
    return _forward(options, Operands(*operands), save=False)


def forward(options: Options, *operands: Any) -> Arrays:
    """Returns y, c and h, then the residuals: what `Cell.advance` keeps, and the old c.

    The residuals of a skipped step are zero.
    """
    return _forward(options, Operands(*operands), save=True)


def backward(options: Options, *args: Any) -> Arrays:
    """From operands, residuals, y and the cotangents of y, c and h, gives those of six operands."""
    call, (gates, old_c, y, dy, dc, dh) = Operands.split(args)
    wide, peepholes = accumulator(options.dtype), _peepholes(call, dc)

    def step(carry: Arrays, inputs: Arrays) -> tuple[Arrays, jax.Array]:
        dc, dh = carry
        flags, gates, old_c, dy = inputs
        dz, old_dc = options.cell.retreat(gates, old_c, peepholes, dc, dh + dy.astype(wide))
        dz = _if_live(flags, dz).astype(options.dtype)
        dc = _if_live(flags, old_dc, dc)
        dh = _if_live(flags, _product(options, dz, call.recurrent_kernel.T), dh)
        return (_unless_reset(flags, dc), _unless_reset(flags, dh)), dz

    inputs = call.flags, gates, old_c, dy
    (dc, dh), dz = _scan(options, step, (dc, dh.astype(wide)), inputs, call.reverse, backward=True)
    products = product_gradients(options, call, (gates, old_c, y), dz)
    return *products, dc, dh.astype(options.dtype)


def project(options: Options, x: jax.Array, kernel: jax.Array, vectors: jax.Array) -> jax.Array:
    """The input's part of every step's pre-activations, in the accumulator's type."""
    product = _product(options, x, kernel)
    return product + _like(vectors[: kernel.shape[1]].astype(product.dtype), product)


def product_gradients(options: Options, call: Operands, residuals: Arrays, dz: jax.Array) -> Arrays:
    """The gradients of x and the weights, from those of the gates' pre-activations."""
    z, old_c, y = residuals
    old_h = _old_h(options, call, y)

    def gates(x: jax.Array, kernel: jax.Array, recurrent: jax.Array, vectors: jax.Array) -> Arrays:
        added = jnp.zeros_like(z) + _like(vectors[: z.shape[-1]].astype(z.dtype), z)
        if options.cell.peepholes:
            c = options.cell.advance(z, old_c, _peepholes(call, old_c))[0]
            i, f, o = _peepholes(call._replace(vectors=vectors), c)
            added += jnp.concatenate([i * old_c, f * old_c, jnp.zeros_like(c), o * c], axis=-1)
        return (
            jnp.matmul(_if_live(call.flags, x), kernel, precision=options.precision),
            jnp.matmul(old_h, recurrent, precision=options.precision),
            added.astype(dz.dtype),
        )

    # Transposing the products gets the shardings right on an explicit mesh, where einsum refuses.
    return jax.vjp(gates, *call[:4])[1]((dz, dz, dz))


def _old_h(options: Options, call: Operands, y: jax.Array) -> jax.Array:
    """The h that each live step read: the y of the last one, the initial h, or 0 after a reset."""
    axis, steps = options.time_axis, y.shape[options.time_axis]

    def orient(a: jax.Array) -> jax.Array:
        return jnp.where(call.reverse, jnp.flip(a, axis), a)

    flags = orient(call.flags)[..., None]
    turn = jax.lax.broadcasted_iota(jnp.int32, flags.shape, axis)

    def latest(bit: int) -> jax.Array:
        return jax.lax.cummax(jnp.where(flags & bit != 0, turn, -1), axis)

    previous = jnp.where(turn == 0, -1, jnp.roll(latest(LIVE), 1, axis))
    source = orient(jnp.where(call.reverse, steps - 1 - previous, previous))
    h = jnp.take_along_axis(y, source, axis, mode="clip")
    h = jnp.where(orient(previous < 0), jnp.expand_dims(call.h, axis), h)
    return _if_live(call.flags, jnp.where(orient(latest(RESET) > previous), 0, h))


def _peepholes(call: Operands, c: jax.Array) -> Arrays:
    """The three, or none, ready to multiply `c`."""
    rows = call.vectors.reshape(-1, c.shape[-1])[4:].astype(c.dtype)
    return [_like(row, c) for row in rows]


def _forward(options: Options, call: Operands, save: bool) -> Arrays:
    projected = project(options, _if_live(call.flags, call.x), call.kernel, call.vectors)
    peepholes = _peepholes(call, call.c)

    def multiplier(matrix: jax.Array) -> Callable[[jax.Array], jax.Array]:
        # Narrowed inside the loop, so that its gradient is summed over the steps in the wide type.
        wide = matrix.astype(accumulator(options.dtype))
        return lambda h: _product(options, h, wide.astype(options.dtype))

    recur = multiplier(call.recurrent_kernel)
    output = multiplier(call.projection) if options.projected else lambda h: h

    def step(carry: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        flags, projected = inputs
        kept_c, kept_h = (_unless_reset(flags, state) for state in carry)
        old_c, old_h = _if_live(flags, kept_c), _if_live(flags, kept_h)
        c, h, gates = options.cell.advance(projected + recur(old_h), old_c, peepholes)
        h = output(h.astype(options.dtype)).astype(options.dtype)
        outputs = [_if_live(flags, h)]
        if save:
            outputs += [_if_live(flags, gates), old_c]
        return (_if_live(flags, c, kept_c), _if_live(flags, h, kept_h)), outputs

    inputs = call.flags, projected
    carry, (y, *residuals) = _scan(options, step, (call.c, call.h), inputs, call.reverse)
    return y, *carry, *residuals


def _scan(
    options: Options,
    step: Callable[..., Any],
    carry: Any,
    inputs: Any,
    reverse: Any,
    backward: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` along the time axis, in a direction that may be traced."""
    static = isinstance(reverse, bool)

    def orient(a: jax.Array) -> jax.Array:
        return a if static else jnp.where(reverse, a[::-1], a)

    inputs = jax.tree.map(lambda a: orient(jnp.moveaxis(a, options.time_axis, 0)), inputs)
    carry, outputs = jax.lax.scan(step, carry, inputs, reverse=(static and reverse) != backward)
    return carry, jax.tree.map(lambda a: jnp.moveaxis(orient(a), 0, options.time_axis), outputs)


def _product(options: Options, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = accumulator(options.dtype)
    return jnp.matmul(a, b, precision=options.precision, preferred_element_type=wide)


def _like(vector: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(other.ndim - 1))


# These select rather than multiply, so that a NaN on the other side has no effect.
def _if_live(flags: jax.Array | None, value: jax.Array, otherwise: Any = 0) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & LIVE != 0, value, otherwise)


def _unless_reset(flags: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & RESET != 0, 0, value)
