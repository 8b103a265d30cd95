"""A recurrent layer in plain JAX: its definition, and the `xla` implementation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime import int8
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.numerics import accumulator

State = TypeVar("State")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Carry = tuple[jax.Array, jax.Array]  # c and h
StepInputs = tuple[jax.Array | None, jax.Array]  # one step's flags, and x or its part of the sums
Loop = Callable[..., tuple[Any, Any]]  # a function with the meaning of `lax.scan`


def run(
    options: Options,
    call: Operands,
    save: bool = False,
    inspect: bool = False,
    loop: Loop = jax.lax.scan,
    is_differentiated: bool = True,
    multiplies_x_in_step: bool = False,
) -> Values:
    """Returns `options.outputs`.

    With `save` it also returns y and the residuals, gates and old_c, which are 0 at skipped steps.
    With `inspect` it also returns what `Cell.step` does, likewise.
    `is_differentiated` says whether JAX may yet take a derivative of this code.
    `multiplies_x_in_step` suits a loop that batches that product itself, and never stores it whole.
    """
    cell = options.cell
    peepholes = as_blocks(call.peephole, call.c.ndim)
    multiplier = functools.partial(_multiplier, options, call, is_differentiated)
    times_kernel = multiplier("kernel")
    sums_of = cell.make_sums(functools.partial(multiplier, "recurrent_kernel"), call.bias)
    project = (lambda h: h) if call.projection is None else multiplier("projection")

    def input_part(flags: jax.Array | None, x: jax.Array) -> jax.Array:
        """x's part of the sums, with its bias, in the accumulator's type."""
        bias = jnp.expand_dims(cell.input_part(call.bias), range(x.ndim - 1))
        return times_kernel(if_live(flags, x)) + bias

    def step(carry: Carry, inputs: StepInputs) -> tuple[Carry, dict[str, Any]]:
        flags, from_x = inputs
        kept_c, kept_h = (unless_reset(flags, state) for state in carry)
        old_c, old_h = if_live(flags, kept_c), if_live(flags, kept_h)
        gates = cell.activate(sums_of(from_x, old_h))
        c, h = cell.forward(gates, old_c, peepholes)
        h = project(h).astype(options.dtype)
        outputs: dict[str, Any] = {"y": if_live(flags, h)}
        if save:
            outputs |= {"gates": [if_live(flags, gate) for gate in gates], "old_c": old_c}
        if inspect:
            values = cell.step(gates, old_c, peepholes) | {"h": h}
            outputs |= {name: if_live(flags, value) for name, value in values.items()}
        return (if_live(flags, c, kept_c), if_live(flags, h, kept_h)), outputs

    def whole_step(carry: Carry, inputs: StepInputs) -> tuple[Carry, dict[str, Any]]:
        return step(carry, (inputs[0], input_part(*inputs)))

    if not (options.return_sequences or save):
        c, h = _fold(options, call, lambda state, *inputs: whole_step(state, inputs)[0], loop)
        return {"final_c": c, "final_h": h}
    body = whole_step if multiplies_x_in_step else step
    inputs = call.flags, call.x if multiplies_x_in_step else input_part(call.flags, call.x)
    (c, h), outputs = scan(options, body, (call.c, call.h), inputs, call.reverse, loop=loop)
    if save:
        # Outside the loop, so that XLA can cancel this against the backward pass's split.
        outputs["gates"] = jnp.concatenate(outputs["gates"], -1)
    return {"final_c": c, "final_h": h, **outputs}


def _multiplier(
    options: Options,
    call: Operands,
    is_differentiated: bool,
    name: str,
    columns: slice = slice(None),
) -> Callable[[jax.Array], jax.Array]:
    """The function that multiplies rows by some columns of the named matrix."""
    matrix, dtype = getattr(call, name), options.dtype
    if name in options.int8_matrices:
        left = {"kernel": call.x, "recurrent_kernel": call.h, "projection": call.c}[name]
        scales = getattr(call, f"{name}_scales")
        integers = int8.unpack(matrix, left.shape[-1], len(scales))[:, columns]
        return lambda rows: int8.product(rows.astype(dtype), integers, scales[columns])
    # Narrowed inside the loop, so that its gradient is summed over the steps in the wide type.
    wide = matrix[:, columns].astype(accumulator(dtype) if is_differentiated else dtype)
    return lambda rows: product(options, rows.astype(dtype), wide.astype(dtype))


def _fold(options: Options, call: Operands, step: Callable[..., Carry], loop: Loop) -> Carry:
    """The carry after `step(carry, flags, x)` has taken each step in turn.

    It reads each step where it lies, where `scan` would copy x to put time first.
    """
    steps = call.x.shape[options.time_axis]
    reverse = bool(options.reverse) if call.reverse is None else call.reverse

    def body(state: tuple[jax.Array, Carry], _: None) -> tuple[tuple[jax.Array, Carry], None]:
        done, carry = state
        time = jnp.where(reverse, steps - 1 - done, done)
        flags, x = jax.tree.map(
            lambda a: jax.lax.dynamic_index_in_dim(a, time, options.time_axis, keepdims=False),
            (call.flags, call.x),
        )
        return (done + 1, step(carry, flags, x)), None

    (_, carry), _ = loop(body, (jnp.int32(0), (call.c, call.h)), None, length=steps)
    return carry


def scan(
    options: Options,
    step: Callable[[State, Inputs], tuple[State, Outputs]],
    carry: State,
    inputs: Inputs,
    traced_reverse: jax.Array | None,
    backward: bool = False,
    flatten: bool = False,
    loop: Loop = jax.lax.scan,
) -> tuple[State, Outputs]:
    """`lax.scan` along the time axis, in the call's direction or, if `backward`, against it.

    `flatten` changes no result. It suits inputs that come from a custom call: to put their time
    axis first, jaxlib 0.12 copies them twice, unless they are reshaped too.
    """

    def orient(a: jax.Array) -> jax.Array:
        return a if traced_reverse is None else jnp.where(traced_reverse, jnp.flip(a, 0), a)

    inputs = jax.tree.map(lambda a: orient(jnp.moveaxis(a, options.time_axis, 0)), inputs)
    held = jax.tree.map(lambda a: jax.lax.collapse(a, 1), inputs) if flatten else inputs

    def body(carry: State, current: Inputs) -> tuple[State, Outputs]:
        return step(carry, jax.tree.map(lambda a, like: a.reshape(like.shape[1:]), current, inputs))

    carry, outputs = loop(body, carry, held, reverse=bool(options.reverse) != backward)
    return carry, jax.tree.map(lambda a: jnp.moveaxis(orient(a), 0, options.time_axis), outputs)


def product(options: Options, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = accumulator(options.dtype)
    return jnp.matmul(a, b, precision=options.precision, preferred_element_type=wide)


# These select rather than multiply, so that a NaN on the other side has no effect.
def if_live(flags: jax.Array | None, value: jax.Array, otherwise: ArrayLike = 0) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & LIVE != 0, value, otherwise)


def unless_reset(flags: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if flags is None else jnp.where(flags[..., None] & RESET != 0, 0, value)
