"""`checkpoint_every`: a sequence in segments, of which the backward pass keeps only the carries."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._recurrence import passes, reference, scanned
from jaxlstm._recurrence.types import LIVE, WEIGHTS, Operands, Options, Route
from jaxlstm._runtime import axes, sharding
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.op import Op

State = TypeVar("State")
_Progress = tuple[Arrays, NamedArray]  # the carry, and y as far as it is written


def run_passes(options: Options, call: Operands) -> Values:
    """Runs the passes on each segment, where it lies."""
    return _run(_run_in_place, passes.run_forward, options, call)


def run_scans(options: Options, call: Operands) -> Values:
    """For a call without passes: scans over a stack of the segments, which copies the sequences."""
    return _run(_run_stacked, scanned.run, options, call)


def first(options: Options, operands: Arrays) -> Arrays:
    """The operands of the first segment."""
    steps = axes.sizes(operands)["time"]
    length = _Division.of(options, steps).length
    return operands if is_symbolic(steps) else _window(operands, 0, length)


def _run(in_segments: Route, at_once: Route, options: Options, call: Operands) -> Values:
    def whole(call: Operands) -> Values:
        with_y = dataclasses.replace(options, return_sequences=True)
        call = Operands(**axes.values(options.widened(options.named(call.present()))))
        return _in_static_order(functools.partial(_padded, in_segments), with_y, call)

    if options.return_sequences:
        return whole(call)
    # Inference then stores no sequence at all, so only a derivative needs the segments.
    return reference.differentiated_as(whole, functools.partial(at_once, options), call)


def _in_static_order(route: Route, options: Options, call: Operands) -> Values:
    """The order of the segments has to be static, so a traced `reverse` flips the sequences."""
    if (reverse := call.reverse) is None:
        return route(options, call)

    def orient(a: jax.Array) -> jax.Array:
        return jnp.where(reverse, jnp.flip(a, options.time_axis), a)

    x, flags = jax.tree.map(orient, (call.x, call.flags))  # flags are the same in either direction
    in_order = call._replace(x=x, flags=flags, reverse=None)
    results = route(dataclasses.replace(options, reverse=False), in_order)
    return results | {"y": orient(results["y"])}


class _Division(NamedTuple):
    """`whole` segments of `length` steps, and then a short one of `rest` steps, if any."""

    length: int
    whole: int
    rest: int

    @classmethod
    def of(cls, options: Options, steps: int) -> "_Division":
        length = options.checkpoint_every
        assert length is not None
        length = length if is_symbolic(steps) else min(length, steps)
        return cls(length, *divmod(steps, length))


def _padded(route: Route, options: Options, call: Operands) -> Values:
    """A symbolic T may or may not leave a short segment, so skipped steps fill it up."""
    axis, steps = options.time_axis, call.x.shape[options.time_axis]
    length, _, rest = _Division.of(options, steps)
    if not is_symbolic(rest):
        return route(options, call)
    if options.implementation == "onednn":
        raise ValueError(
            "`implementation='onednn'` cannot run: it does not support `checkpoint_every` with a "
            "symbolic number of steps."
        )
    added = (steps + length - 1) // length * length - steps

    def pad(a: jax.Array, count: int = added) -> jax.Array:
        widths = [(0, count if i == axis else 0, 0) for i in range(a.ndim)]
        return jax.lax.pad(a, jnp.zeros((), a.dtype), widths)

    flags = jnp.full_like(call.x[..., 0], LIVE, jnp.uint8) if call.flags is None else call.flags
    results = route(options, call._replace(x=pad(call.x), flags=pad(flags)))
    return results | {"y": pad(results["y"], -added)}


def _run_stacked(options: Options, call: Operands) -> Values:
    axis = options.time_axis
    length, whole, rest = _Division.of(options, call.x.shape[axis])
    sequences = axes.select(call.present(), "x", "flags")
    # Narrowed inside the loop, so that their gradients are summed in the wide type.
    weights = axes.select(call.present(), *WEIGHTS)
    wide = {name: weight.astype(call.memory.dtype) for name, weight in weights.items()}

    def segment(carry: Values, part: Values) -> tuple[Values, jax.Array]:
        narrow = {name: weight.astype(weights[name].dtype) for name, weight in wide.items()}
        results = scanned.run(options, Operands(**narrow, **carry, **part))
        return _next_carry(results), results["y"]

    def whole_segments(carry: Values) -> tuple[Values, jax.Array]:
        def stack(a: jax.Array) -> jax.Array:
            a = jax.lax.slice_in_dim(a, 0, whole * length, axis=axis)
            a = a.reshape(*a.shape[:axis], whole, length, *a.shape[axis + 1 :])
            return jnp.moveaxis(a, axis, 0)

        step, parts = jax.checkpoint(segment, prevent_cse=False), jax.tree.map(stack, sequences)
        carry, y = jax.lax.scan(step, carry, parts, reverse=bool(options.reverse))
        return carry, jax.lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)

    def short_segment(carry: Values) -> tuple[Values, jax.Array]:
        tail = functools.partial(
            jax.lax.slice_in_dim, start_index=-rest, limit_index=None, axis=axis
        )
        return jax.checkpoint(segment)(carry, jax.tree.map(tail, sequences))

    parts = [whole_segments, short_segment] if rest else [whole_segments]
    carry, outputs = {"memory": call.memory, "h": call.h}, {}
    for part in reversed(parts) if options.reverse else parts:
        carry, outputs[part] = part(carry)
    y = jnp.concatenate([outputs[part] for part in parts], axis)
    return {"y": y, "final_memory": carry["memory"], "final_h": carry["h"]}


class _PerSegment(NamedTuple):
    """A value for each segment: a stack for the whole ones, and the short one's."""

    whole: Arrays | None = None
    short: Arrays | None = None


def _run_in_place(options: Options, call: Operands) -> Values:
    return axes.values(_IN_PLACE(options, options.named(call.present())))


_Saved = tuple[Arrays, _PerSegment]  # the operands, and the carry that each segment starts from


def _forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, _Saved]:
    """Reads and writes each segment where it lies, and saves the carry that it starts from."""

    def segment(
        state: _Progress, start: ArrayLike, size: int, _: object
    ) -> tuple[_Progress, Arrays]:
        carry, y = state
        results, _ = passes.forward(options, _window(operands, start, size) | carry, wanted={})
        return (_next_carry(results), _write(y, results["y"], start)), carry

    state = _initial_state(options, operands, operands)
    (final, y), carries = _sweep(options, operands, segment, state, _PerSegment())
    return {"y": y, "final_memory": final["memory"], "final_h": final["h"]}, (operands, carries)


def _backward(options: Options, saved: _Saved, cotangents: Arrays, wanted: Types) -> Arrays:
    """Runs both passes of each segment. JAX's own would add up a whole dx for every segment."""
    operands, carries = saved
    mapped = axes.mapped_axes(operands.values())
    per_segment = {name: options.type_of(name, mapped) for name in ("memory", "h")}
    per_segment |= axes.select(wanted, "x")
    for name, weight in axes.select(wanted, *WEIGHTS).items():  # summed in the wide type
        per_segment[name] = options.type_of(name, axes.mapped_axes([weight]))

    def segment(totals: Arrays, start: ArrayLike, size: int, carry: Arrays) -> tuple[Arrays, None]:
        _, residuals = passes.forward(options, _window(operands, start, size) | carry, per_segment)
        of_carry = {"final_memory": totals["memory"], "final_h": totals["h"]}
        of_segment = _window(cotangents, start, size) | of_carry
        found = passes.backward(options, residuals, of_segment, per_segment)
        for name in axes.select(found, *WEIGHTS):
            found[name] = jax.tree.map(jnp.add, totals[name], found[name])
        if "x" in found:
            found["x"] = _write(totals["x"], found["x"], start)
        return found, None

    # A second gradient would otherwise store every segment's residuals.
    segment = jax.checkpoint(segment, prevent_cse=False, static_argnums=2)
    totals = sharding.zeros(operands, per_segment) | _next_carry(cotangents)
    totals, _ = _sweep(options, operands, segment, totals, carries, backward=True)
    return {name: axes.to_type(totals[name], result) for name, result in wanted.items()}


def _push_forward(options: Options, saved: _Saved, tangents: Arrays) -> Arrays:
    """Runs the forward pass of each segment again, and takes the tangents through it."""
    operands, carries = saved
    wanted = {name: tangent.type for name, tangent in tangents.items()}

    def segment(
        state: _Progress, start: ArrayLike, size: int, carry: Arrays
    ) -> tuple[_Progress, None]:
        dcarry, dy = state
        _, residuals = passes.forward(options, _window(operands, start, size) | carry, wanted)
        found = passes.push_forward(options, residuals, _window(tangents, start, size) | dcarry)
        return (_next_carry(found), _write(dy, found["y"], start)), None

    state = _initial_state(options, operands, tangents)
    (final, dy), _ = _sweep(options, operands, segment, state, carries)
    return {"y": dy, "final_memory": final["memory"], "final_h": final["h"]}


_IN_PLACE = Op("recurrence_in_segments", _forward, _backward, _push_forward)


def _initial_state(options: Options, operands: Arrays, given: Arrays) -> _Progress:
    """The given carry, or zeros, and a y to fill. A loop's state needs every mapped axis."""
    mapped = axes.mapped_axes(operands.values())
    state = sharding.zeros(operands, {n: options.type_of(n, mapped) for n in ("y", "memory", "h")})
    for name, start in axes.select(given, "memory", "h").items():
        full = state[name]
        lacking = [i for i, axis in enumerate(full.axes) if axis not in start.axes]
        state[name] = NamedArray(full.value + jnp.expand_dims(start.value, lacking), full.axes)
    return axes.select(state, "memory", "h"), state["y"]


def _sweep(
    options: Options,
    operands: Arrays,
    segment: Callable[[State, ArrayLike, int, Any], tuple[State, Arrays | None]],
    state: State,
    inputs: _PerSegment,
    backward: bool = False,
) -> tuple[State, _PerSegment]:
    """A scan of `segment(state, start, size, input)`, in the call's direction or against it."""
    length, whole, rest = _Division.of(options, axes.sizes(operands)["time"])
    reverse = bool(options.reverse) != backward
    short: Arrays | None = None

    def whole_segment(
        state: State, current: tuple[jax.Array, Arrays | None]
    ) -> tuple[State, Arrays | None]:
        start, given = current
        return segment(state, start, length, given)

    if rest and reverse:
        state, short = segment(state, whole * length, rest, inputs.short)
    starts = jnp.arange(whole) * length
    state, stack = jax.lax.scan(whole_segment, state, (starts, inputs.whole), reverse=reverse)
    if rest and not reverse:
        state, short = segment(state, whole * length, rest, inputs.short)
    return state, _PerSegment(stack, short)


def _next_carry(results: Mapping[str, axes.Item]) -> dict[str, axes.Item]:
    return {"memory": results["final_memory"], "h": results["final_h"]}


def _window(arrays: Arrays, start: ArrayLike, size: int) -> Arrays:
    """The arrays, with each sequence cut down to `size` steps."""

    def cut(array: NamedArray) -> NamedArray:
        time = array.axes.index("time")
        return NamedArray(jax.lax.dynamic_slice_in_dim(array.value, start, size, time), array.axes)

    return {name: cut(array) if "time" in array.axes else array for name, array in arrays.items()}


def _write(sequence: NamedArray, part: NamedArray, start: ArrayLike) -> NamedArray:
    time = sequence.axes.index("time")
    updated = jax.lax.dynamic_update_slice_in_dim(sequence.value, part.value, start, time)
    return NamedArray(updated, sequence.axes)
