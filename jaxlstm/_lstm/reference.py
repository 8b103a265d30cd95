"""The LSTM in plain JAX: the definition, the `xla` implementation, and the native calls' twins."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._lstm.types import LIVE, RESET, Operands, Options
from jaxlstm._numerics import accumulator

Arrays = Sequence[jax.Array]


def inference(options: Options, *operands: Any) -> Arrays:
    """Returns y and the final c and h."""
    return _forward(options, Operands(*operands), save=False)


def forward(options: Options, *operands: Any) -> Arrays:
    """Returns y, c and h, then the residuals: each step's gates, and the c and h that it read.

    The residuals of a skipped step are zero.
    """
    return _forward(options, Operands(*operands), save=True)


def backward(options: Options, *args: Any) -> Arrays:
    """Takes operands, residuals and the cotangents of y, c and h. Returns those of six operands."""
    *operands, gates, old_c, old_h, dy, dc, dh = args
    call, wide = Operands(*operands), accumulator(options.dtype)

    def step(carry: Arrays, inputs: Arrays) -> tuple[Arrays, jax.Array]:
        dc, dh = carry
        flags, gates, old_c, dy = inputs
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        squashed = jnp.tanh(f * old_c + i * g)
        at_h = dh + dy.astype(wide)
        at_c = dc + at_h * o * (1 - squashed * squashed)
        parts = g * i * (1 - i), old_c * f * (1 - f), i * (1 - g * g)
        dz = jnp.concatenate([*(at_c * p for p in parts), at_h * squashed * o * (1 - o)], axis=-1)
        dz = _if_live(flags, dz).astype(options.dtype)
        dc = _if_live(flags, at_c * f, dc)
        dh = _if_live(flags, _product(options, dz, call.recurrent_kernel.T), dh)
        return (_unless_reset(flags, dc), _unless_reset(flags, dh)), dz

    inputs = call.flags, gates, old_c, dy
    (dc, dh), dz = _scan(options, step, (dc, dh.astype(wide)), inputs, call.reverse, backward=True)
    return *product_gradients(options, call, old_h, dz), dc, dh.astype(options.dtype)


def project(options: Options, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """The input's part of every step's pre-activations, in the accumulator's type."""
    product = _product(options, x, kernel)
    return product + _like(bias.astype(product.dtype), product)


def product_gradients(options: Options, call: Operands, old_h: jax.Array, dz: jax.Array) -> Arrays:
    """The gradients of x and the three weights, from those of the gates' pre-activations."""

    def gates(x: jax.Array, kernel: jax.Array, recurrent: jax.Array, bias: jax.Array) -> Arrays:
        wide_bias = bias.astype(accumulator(bias.dtype))
        return (
            jnp.matmul(_if_live(call.flags, x), kernel, precision=options.precision),
            jnp.matmul(old_h, recurrent, precision=options.precision),
            (jnp.zeros_like(dz, wide_bias.dtype) + _like(wide_bias, dz)).astype(dz.dtype),
        )

    # Transposing the products gets the shardings right on an explicit mesh, where einsum refuses.
    return jax.vjp(gates, *call[:4])[1]((dz, dz, dz))


def _forward(options: Options, call: Operands, save: bool) -> Arrays:
    wide = accumulator(options.dtype)
    projected = project(options, _if_live(call.flags, call.x), call.kernel, call.bias)
    # Narrowed inside the loop, so that its gradient is summed over the steps in the wide type.
    recurrent_kernel = call.recurrent_kernel.astype(wide)

    def step(carry: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        flags, projected = inputs
        kept_c, kept_h = (_unless_reset(flags, state) for state in carry)
        old_c, old_h = _if_live(flags, kept_c), _if_live(flags, kept_h)
        z = projected + _product(options, old_h, recurrent_kernel.astype(options.dtype))
        i, f, g, o = jnp.split(z, 4, axis=-1)
        i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
        c = f * old_c + i * g
        h = (o * jnp.tanh(c)).astype(options.dtype)
        outputs = [_if_live(flags, h)]
        if save:
            outputs += [_if_live(flags, jnp.concatenate([i, f, g, o], axis=-1)), old_c, old_h]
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
