"""A recurrent layer in plain JAX: its definition, and the `xla` implementation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime import axes, int8
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.numerics import accumulator

State = TypeVar("State")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Carry = tuple[jax.Array, jax.Array]  # the memory and h
StepInputs = tuple[jax.Array | None, jax.Array]  # one step's flags, and x or its part of the sums
Loop = Callable[..., tuple[Any, Any]]  # a function with the meaning of `lax.scan`


class Looping(NamedTuple):
    """How the steps are run. It changes no result.

    Attributes:
        loop: What runs them.
        is_differentiated: Whether JAX may yet take a derivative of this code.
        multiplies_x_in_step: Suits a loop that batches that product itself, and never stores it.
    """

    loop: Loop = jax.lax.scan
    is_differentiated: bool = True
    multiplies_x_in_step: bool = False


def run(
    options: Options, call: Operands, looping: Looping, *, save: bool = False, inspect: bool = False
) -> Values:
    """Returns `options.outputs`.

    With `save` it also returns y and the residuals, gates and old_memory. With `inspect` it also
    returns what `Cell.step` does. All of those are 0 at skipped steps.
    """
    whole = functools.partial(_run_sequence, options, looping, save, inspect)
    if options.return_sequences or save:
        return whole(call)
    # A derivative saves sequences anyway, and is faster if x is a sequence of the loop.
    return differentiated_as(whole, functools.partial(_final_carry, options, looping), call)


def differentiated_as(
    whole: Callable[[Operands], Values], final_carry: Callable[[Operands], Values], call: Operands
) -> Values:
    """`final_carry(call)`, with the derivatives of `whole`, which also gives y."""

    def differentiate(primals: tuple[Operands], tangents: tuple[Operands]) -> tuple[Values, Values]:
        (call,), (dcall,) = primals, tangents
        moving = {n: t for n, t in dcall.present().items() if not isinstance(t, SymbolicZero)}

        def of_moving(values: Values) -> Values:
            return axes.select(whole(call._replace(**values)), "final_memory", "final_h")

        return jax.jvp(of_moving, [axes.select(call.present(), *moving)], [moving])

    function = jax.custom_jvp(final_carry)
    function.defjvp(differentiate, symbolic_zeros=True)
    return function(call)


def _run_sequence(
    options: Options, looping: Looping, save: bool, inspect: bool, call: Operands
) -> Values:
    step = _Step(options, call, looping.is_differentiated, save, inspect)
    if looping.multiplies_x_in_step:
        body, inputs = step.from_x, (call.flags, call.x)
    else:
        body, inputs = step.from_product, (call.flags, step.input_part(call.flags, call.x))
    initial = call.memory, call.h
    (memory, h), outputs = scan(options, body, initial, inputs, call.reverse, loop=looping.loop)
    if save:
        # Outside the loop, so that XLA can cancel this against the backward pass's split.
        outputs["gates"] = jnp.concatenate(outputs["gates"], -1)
    return {"final_memory": memory, "final_h": h, **outputs}


def _final_carry(options: Options, looping: Looping, call: Operands) -> Values:
    """Reads each step where it lies, where `scan` would copy x to put time first."""
    step, steps = _Step(options, call, looping.is_differentiated), call.x.shape[options.time_axis]
    reverse = bool(options.reverse) if call.reverse is None else call.reverse

    def body(state: tuple[jax.Array, Carry], _: None) -> tuple[tuple[jax.Array, Carry], None]:
        done, carry = state
        time = jnp.where(reverse, steps - 1 - done, done)
        inputs = jax.tree.map(
            lambda a: jax.lax.dynamic_index_in_dim(a, time, options.time_axis, keepdims=False),
            (call.flags, call.x),
        )
        return (done + 1, step.from_x(carry, inputs)[0]), None

    initial = jnp.int32(0), (call.memory, call.h)
    (_, (memory, h)), _ = looping.loop(body, initial, None, length=steps)
    return {"final_memory": memory, "final_h": h}


class _Step:
    """One step of a call. Its outputs are those that `run` describes."""

    def __init__(
        self,
        options: Options,
        call: Operands,
        is_differentiated: bool,
        save: bool = False,
        inspect: bool = False,
    ) -> None:
        self.cell, self.dtype, self.save, self.inspect = options.cell, options.dtype, save, inspect
        self.bias, self.peepholes = call.bias, as_blocks(call.peephole, call.memory.ndim)
        multiplier = functools.partial(_multiplier, options, call, is_differentiated)
        self.times_kernel = multiplier("kernel")
        self.sums = self.cell.make_sums(
            functools.partial(multiplier, "recurrent_kernel"), self.bias
        )
        self.project = (lambda h: h) if call.projection is None else multiplier("projection")

    def input_part(self, flags: jax.Array | None, x: jax.Array) -> jax.Array:
        """x's part of the sums, with its bias, in the accumulator's type."""
        bias = jnp.expand_dims(self.cell.input_part(self.bias), range(x.ndim - 1))
        return self.times_kernel(if_live(flags, x)) + bias

    def from_x(self, carry: Carry, inputs: StepInputs) -> tuple[Carry, dict[str, Any]]:
        flags, x = inputs
        return self.from_product(carry, (flags, self.input_part(flags, x)))

    def from_product(self, carry: Carry, inputs: StepInputs) -> tuple[Carry, dict[str, Any]]:
        cell, (flags, from_x) = self.cell, inputs
        kept_memory, kept_h = (unless_reset(flags, state) for state in carry)
        old_memory, old_h = if_live(flags, kept_memory), if_live(flags, kept_h)
        gates = cell.activate(self.sums(from_x, old_h))
        memory, h = cell.forward(gates, old_memory, self.peepholes)
        h = self.project(h).astype(self.dtype)
        outputs: dict[str, Any] = {"y": if_live(flags, h)}
        if self.save:
            outputs |= {"gates": [if_live(flags, gate) for gate in gates], "old_memory": old_memory}
        if self.inspect:
            values = cell.step(gates, old_memory, self.peepholes) | {"h": h}
            outputs |= {name: if_live(flags, value) for name, value in values.items()}
        return (if_live(flags, memory, kept_memory), if_live(flags, h, kept_h)), outputs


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
        left = {"kernel": call.x, "recurrent_kernel": call.h, "projection": call.memory}[name]
        scales = getattr(call, f"{name}_scales")
        integers = int8.unpack(matrix, left.shape[-1], len(scales))[:, columns]
        return lambda rows: int8.product(rows.astype(dtype), integers, scales[columns])
    # Narrowed inside the loop, so that its gradient is summed over the steps in the wide type.
    wide = matrix[:, columns].astype(accumulator(dtype) if is_differentiated else dtype)
    return lambda rows: product(options, rows.astype(dtype), wide.astype(dtype))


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
