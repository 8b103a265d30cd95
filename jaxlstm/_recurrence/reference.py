"""A recurrent layer in plain JAX: its definition, and the `xla` implementation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.numerics import accumulator


def run(options: Options, call: Operands, save: bool = False) -> Values:
    """Returns y, final_c and final_h.

    With `save` it also returns the residuals, gates and old_c. Those of a skipped step are zero.
    """
    cell = options.cell
    from_x = _input_product(options, if_live(call.flags, call.x), call.kernel, call.bias)
    peepholes = as_blocks(call.peephole, call.c.ndim)

    def multiplier(matrix: jax.Array) -> Callable[[jax.Array], jax.Array]:
        # Narrowed inside the loop, so that its gradient is summed over the steps in the wide type.
        wide = matrix.astype(accumulator(options.dtype))
        return lambda h: product(options, h.astype(options.dtype), wide.astype(options.dtype))

    sums_of = cell.make_sums(multiplier, call.recurrent_kernel, call.bias)
    project = (lambda h: h) if call.projection is None else multiplier(call.projection)

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        flags, from_x = inputs
        kept_c, kept_h = (unless_reset(flags, state) for state in carry)
        old_c, old_h = if_live(flags, kept_c), if_live(flags, kept_h)
        gates = cell.activate(sums_of(from_x, old_h))
        c, h = cell.forward(gates, old_c, peepholes)
        h = project(h).astype(options.dtype)
        outputs: dict[str, Any] = {"y": if_live(flags, h)}
        if save:
            outputs |= {"gates": [if_live(flags, gate) for gate in gates], "old_c": old_c}
        return (if_live(flags, c, kept_c), if_live(flags, h, kept_h)), outputs

    (c, h), outputs = scan(options, step, (call.c, call.h), (call.flags, from_x), call.reverse)
    if save:
        # Outside the loop, so that XLA can cancel this against the backward pass's split.
        outputs["gates"] = jnp.concatenate(outputs["gates"], -1)
    return {"final_c": c, "final_h": h, **outputs}


def _input_product(options: Options, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """x's part of every step's sums, with its bias, in the accumulator's type."""
    own_bias = jnp.expand_dims(options.cell.input_part(bias), range(x.ndim - 1))
    return product(options, x, kernel) + own_bias


def scan(
    options: Options,
    step: Callable[..., Any],
    carry: Any,
    inputs: Any,
    traced_reverse: jax.Array | None,
    backward: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` along the time axis, in the call's direction or, if `backward`, against it."""

    def orient(a: jax.Array) -> jax.Array:
        return a if traced_reverse is None else jnp.where(traced_reverse, jnp.flip(a, 0), a)

    inputs = jax.tree.map(lambda a: orient(jnp.moveaxis(a, options.time_axis, 0)), inputs)
    carry, outputs = jax.lax.scan(step, carry, inputs, reverse=bool(options.reverse) != backward)
    return carry, jax.tree.map(lambda a: jnp.moveaxis(orient(a), 0, options.time_axis), outputs)


def product(options: Options, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = accumulator(options.dtype)
    return jnp.matmul(a, b, precision=options.precision, preferred_element_type=wide)


# These select rather than multiply, so that a NaN on the other side has no effect.
def if_live(flags: jax.Array | None, value: jax.Array, otherwise: Any = 0) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & LIVE != 0, value, otherwise)


def unless_reset(flags: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & RESET != 0, 0, value)
