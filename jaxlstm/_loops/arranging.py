"""JAX's primitives that rearrange, reduce or look up the elements of a row.

A rule sees each independent axis with size 1, so an equation's own axis numbers still hold. It
never meets one that the equation touches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxlstm._loops import elementwise
from jaxlstm._loops.elementwise import KINDS
from jaxlstm._loops.instructions import Writer
from jaxlstm._loops.types import Equation
from jaxlstm._loops.views import Shape, View

# From a writer, the equation, the shape of its first result, and a view of each operand.
Rule = Callable[..., View | Sequence[View]]

# These say something to JAX or XLA, and leave the values as they are.
_IDENTITIES = (
    *("copy", "stop_gradient", "name", "optimization_barrier", "pvary"),
    *("reshard", "sharding_constraint"),
)


def rule_for(equation: Equation) -> Rule | None:
    """None unless the equation is one of these and has instructions."""
    name, params = equation.primitive.name, equation.params
    kind = KINDS[equation.invars[0].aval.dtype.name]
    if name.startswith(("reduce_", "arg")) and kind != "f":
        return _REDUCTIONS_OF_INTEGERS.get((name, kind))
    if name in ("gather", "dynamic_slice") and np.uint32 in (
        v.aval.dtype for v in equation.invars[1:]
    ):
        return None  # whose largest indices would look negative
    if name in ("gather", "dynamic_slice") and len(_cut_axes(equation)) > 1:
        return None
    if name == "reshape" and params["dimensions"] is not None:
        return None  # definitions.py makes it two operations
    if name == "gather" and params["mode"] not in _GATHER_MODES:
        return None
    return _RULES.get(name)


def _reshape(w: Writer, _: Equation, shape: Shape, x: View) -> View:
    return w.reshape(x, shape)


def _slice(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    steps = equation.params["strides"] or (1,) * len(shape)
    for axis, start in enumerate(equation.params["start_indices"]):
        x = x.sliced(axis, start, shape[axis], steps[axis])
    return x


def _split(w: Writer, equation: Equation, shape: Shape, x: View) -> list[View]:
    sizes = [int(size) for size in equation.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [x.sliced(equation.params["axis"], *piece) for piece in zip(starts, sizes, strict=False)]


def _unstack(w: Writer, equation: Equation, shape: Shape, x: View) -> list[View]:
    axis = equation.params["axis"]
    return [w.reshape(x.sliced(axis, index, 1), shape) for index in range(x.shape[axis])]


def _stack(w: Writer, equation: Equation, shape: Shape, *pieces: View) -> View:
    axis = equation.params["axis"]
    return w.concatenate([w.reshape(x, _with_size(shape, axis, 1)) for x in pieces], axis)


def _rev(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    for axis in equation.params["dimensions"]:
        x = x.sliced(axis, shape[axis] - 1, shape[axis], -1)
    return x


def _pad(w: Writer, equation: Equation, shape: Shape, x: View, filling: View) -> View:
    for axis, widths in enumerate(equation.params["padding_config"]):
        low, high, between = map(int, widths)
        if between:  # each element is followed by its gap, along a new axis
            size, pairs = (
                x.shape[axis],
                w.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])),
            )
            gaps = filling.broadcast(_with_size(pairs.shape, axis + 1, between))
            spread = w.concatenate([pairs, gaps], axis + 1)
            spread = w.reshape(spread, _with_size(x.shape, axis, size * (between + 1)))
            x = spread.sliced(axis, 0, size * (between + 1) - between)
        if low > 0 or high > 0:
            before, after = (filling.broadcast(_with_size(x.shape, axis, n)) for n in (low, high))
            x = w.concatenate([before] * (low > 0) + [x] + [after] * (high > 0), axis)
        x = x.sliced(axis, max(-low, 0), shape[axis])
    return x


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _reduce_sum(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    axes = equation.params["axes"]
    if math.prod(shape) == math.prod(x.shape):
        return w.reshape(x, shape)
    return w.reduce("dot", axes, x, w.constant(1.0).broadcast(x.shape))


def _largest(operation: str, sign: float) -> Rule:
    """The largest of x or, with a sign of -1, the smallest."""

    def rule(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
        found = w.reduce(
            operation, equation.params["axes"], x if sign > 0 else w.map("mul", x, sign)
        )
        return w.map("mul", found, sign) if sign < 0 and operation == "max" else found

    return rule


def _sum_of_integers(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    total = w.reduce("int_sum", equation.params["axes"], x)
    return elementwise.wrapped(w, total, equation.outvars[0].aval.dtype)


def _largest_integer(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    ordered = functools.partial(elementwise.in_signed_order, w, equation)
    return ordered(w.reduce("int_max", equation.params["axes"], ordered(x)))


def _smallest_integer(w: Writer, equation: Equation, shape: Shape, x: View) -> View:
    return w.map("bit_xor", _largest_integer(w, equation, shape, w.map("bit_xor", x, -1)), -1)


def _cut_axes(equation: Equation) -> list[int]:
    """Those of a table along which an index has any choice."""
    numbers, table = equation.params.get("dimension_numbers"), equation.invars[0].aval
    indexed = numbers.start_index_map if numbers else range(table.ndim)
    return [axis for axis in indexed if equation.params["slice_sizes"][axis] != table.shape[axis]]


def _window(equation: Equation, table: View) -> View:
    """The slice of a table that indices of 0 would pick."""
    batched = getattr(equation.params.get("dimension_numbers"), "operand_batching_dims", ())
    for axis, size in enumerate(equation.params["slice_sizes"]):
        if size != equation.invars[0].aval.shape[axis] and axis not in batched:
            table = table.sliced(axis, 0, size)
    return table


def _dynamic_slice(w: Writer, equation: Equation, shape: Shape, table: View, *starts: View) -> View:
    window = _window(equation, table)
    for axis in _cut_axes(equation):
        entries = table.shape[axis] - shape[axis] + 1
        window = w.look_up(window, starts[axis].broadcast(shape), entries, table.strides[axis])
    return window


def _gather(w: Writer, equation: Equation, shape: Shape, table: View, indices: View) -> View:
    numbers, first = equation.params["dimension_numbers"], _window(equation, table)
    of_indices = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]

    # The result's axis for each of the table's. A collapsed one has size 1, and needs none.
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    targets = {axis: of_indices[axis_of_indices] for axis, axis_of_indices in pairs}
    dropped = *numbers.collapsed_slice_dims, *targets
    kept = (axis for axis in range(len(table.shape)) if axis not in dropped)
    targets |= zip(kept, numbers.offset_dims, strict=True)
    result = first.transposed(list(targets)).broadcast(shape, list(targets.values()))

    checks = []
    for position, axis in enumerate(numbers.start_index_map):
        index = indices.sliced(len(of_indices), position, 1).transposed(range(len(of_indices)))
        index = index.broadcast(shape, of_indices)
        entries = table.shape[axis] - first.shape[axis] + 1
        checks.append((index, entries))
        if entries > 1:
            result = w.look_up(result, index, entries, table.strides[axis])
    if equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        dtype = equation.outvars[0].aval.dtype
        filling = (
            np.asarray(equation.params["fill_value"], dtype)
            .astype(elementwise.word_type(dtype))
            .item()
        )
        for index, entries in checks:
            is_inside = w.map(
                "bit_and", w.map("int_lt", -1, index), w.map("int_lt", index, entries)
            )
            result = w.map("select", is_inside, filling, result)
    return result


_REDUCTIONS_OF_INTEGERS: dict[tuple[str, str], Rule] = {
    ("reduce_sum", "i"): _sum_of_integers,
    **dict.fromkeys([("reduce_max", "i"), ("reduce_or", "b")], _largest_integer),
    **dict.fromkeys([("reduce_min", "i"), ("reduce_and", "b")], _smallest_integer),
}
_GATHER_MODES = [
    jax.lax.GatherScatterMode.CLIP,
    jax.lax.GatherScatterMode.FILL_OR_DROP,
    jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS,
]
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda w, e, shape, *operands: operands),
    "broadcast_in_dim": lambda w, e, shape, x: x.broadcast(shape, e.params["broadcast_dimensions"]),
    "transpose": lambda w, e, shape, x: x.transposed(e.params["permutation"]),
    "concatenate": lambda w, e, shape, *pieces: w.concatenate(pieces, e.params["dimension"]),
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "rev": _rev,
    "pad": _pad,
    "reduce_sum": _reduce_sum,
    "reduce_max": _largest("max", 1.0),
    "reduce_min": _largest("max", -1.0),
    "argmax": _largest("argmax", 1.0),
    "argmin": _largest("argmax", -1.0),
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
}
