"""Rewrites the operations of a step that have no instructions, in terms of ones that do."""

import functools
import itertools

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxlstm._loops import equations, keys, translate, windows
from jaxlstm._loops.loop import unrolled
from jaxlstm._loops.types import Equation

MOST_UNROLLED_STEPS = 16  # of a loop inside the step


def definition(equation: Equation) -> Jaxpr | ClosedJaxpr | None:
    """The `Definition` for a native program, which will not be differentiated again."""
    name, params = equation.primitive.name, equation.params
    if name == "jaxlstm_loop":
        name, params = params["held"].primitive.name, params["held"].params
    if name == "scan":
        is_short = params["length"] in range(1, MOST_UNROLLED_STEPS + 1)
        return unrolled(equation, params) if is_short else None
    if name == "jit":  # which may be what a marked equation holds
        return params["jaxpr"]
    if name == "jaxlstm_op":
        return params["program"]
    if name in ("jaxlstm_call", "jaxlstm_tangents"):
        return _of_our_op(equation)
    if (
        rewrite := _rewrite_for(equation)
        or keys.rewrite_for(equation)
        or windows.rewrite_for(equation)
    ):
        return equations.trace(functools.partial(rewrite, equation), equation)
    return equations.body_of_any_call(equation)


def _of_our_op(equation: Equation) -> ClosedJaxpr | None:
    """Its plain JAX, if all of that can run natively. Otherwise it keeps its own kernel."""
    op = equation.params.get("call") or equation.params["derivative"]
    plain = equations.trace(op.definition, equation)
    inside = equations.flatten(plain, definition)
    moving = equations.depending_on(inside.equations, inside.inputs)
    is_native = not any(translate.lack(e) for e in inside.equations if e.outvars[0] in moving)
    return plain if is_native else None


def _rewrite_for(equation: Equation) -> keys.Rewrite | None:
    """For a reshape that transposes, a tile, and empty pieces, such as `jnp.roll` can make."""
    name = equation.primitive.name
    if name == "reshape" and equation.params["dimensions"] is not None:
        return lambda e, x: x.transpose(e.params["dimensions"]).reshape(e.params["new_sizes"])
    if name == "tile":
        return _tile
    if name not in _WITH_EMPTY_PIECES:
        return None
    types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    whole = types[0 if name == "split" else -1]
    has_empty_piece = 0 not in whole.shape and any(0 in piece.shape for piece in types)
    return _WITH_EMPTY_PIECES[name] if has_empty_piece else None


def _tile(equation: Equation, x: jax.Array) -> jax.Array:
    sizes = [size for pair in zip(equation.params["reps"], x.shape, strict=True) for size in pair]
    repeated = jax.lax.broadcast_in_dim(x, sizes, range(1, len(sizes), 2))
    return repeated.reshape(equation.outvars[0].aval.shape)


def _split(equation: Equation, x: jax.Array) -> list[jax.Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(equation.params["sizes"])])
    return [jax.lax.slice_in_dim(x, *pair, axis=equation.params["axis"]) for pair in ends]


_WITH_EMPTY_PIECES: dict[str, keys.Rewrite] = {
    "concatenate": lambda e, *xs: jax.lax.concatenate(
        [x for x in xs if x.size], e.params["dimension"]
    ),
    "pad": lambda e, _, filling: jax.lax.broadcast(filling, e.outvars[0].aval.shape),
    "split": _split,
}
