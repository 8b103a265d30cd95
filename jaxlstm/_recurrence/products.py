"""The gradients of x and the weights, from the cotangents of every step's sums.

Each is one large product or sum over all steps, which XLA does for CUDA and for plain JAX alike.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.reference import if_live
from jaxlstm._recurrence.types import LIVE, RESET, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values


def gradients(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    """Those that are wanted. `operands` are those of the backward pass, with the residuals, any
    d_projected, and either dsums or what CUDA gives in its place: d_from_x, row_dbias and, for a
    GRU, d_from_h."""
    found, contract = {}, functools.partial(axes.contract, precision=options.precision)

    def derive(function: Callable[[Options, Values], Values], *names: str) -> NamedArray:
        given = axes.select(operands, *names)
        mapped = axes.over_mapped_axes(functools.partial(function, options), given, options.axes_of)
        (result,) = mapped.values()
        return result

    if "dsums" in operands:
        d_from_x, d_from_h = derive(_d_from_x, "dsums"), derive(_d_from_h, "dsums")
    else:
        d_from_x, d_from_h = operands["d_from_x"], operands.get("d_from_h", operands["d_from_x"])
    if "x" in wanted:
        found["x"] = contract(d_from_x, operands["kernel"], wanted["x"])
    if "kernel" in wanted:
        found["kernel"] = contract(derive(_live_x, "x", "flags"), d_from_x, wanted["kernel"])
    if "recurrent_kernel" in wanted:
        read = derive(old_h, "y", "h", "flags", "reverse")
        found["recurrent_kernel"] = contract(read, d_from_h, wanted["recurrent_kernel"])
    if "bias" in wanted:
        found["bias"] = axes.to_type(operands.get("row_dbias") or operands["dsums"], wanted["bias"])
    if "peephole" in wanted:
        terms = derive(_peephole_terms, "dsums", "d_from_x", "gates", "old_memory", "peephole")
        found["peephole"] = axes.to_type(terms, wanted["peephole"])
    if "projection" in wanted:
        read = derive(unprojected, "gates", "old_memory", "peephole")
        found["projection"] = contract(read, operands["d_projected"], wanted["projection"])
    return found


def _d_from_x(options: Options, given: Values) -> Values:
    return {"d_from_x": options.cell.input_part(given["dsums"])}


def _d_from_h(options: Options, given: Values) -> Values:
    return {"d_from_h": options.cell.recurrent_part(given["dsums"])}


def _live_x(options: Options, given: Values) -> Values:
    return {"x": if_live(given.get("flags"), given["x"])}


def _peephole_terms(options: Options, given: Values) -> Values:
    cell, old_memory = options.cell, given["old_memory"]
    joined = given["dsums"] if "dsums" in given else given["d_from_x"]  # the same in an LSTM
    gates, dsums = cell.split(given["gates"]), cell.split(joined.astype(old_memory.dtype))
    terms = cell.peephole_terms(
        gates, old_memory, as_blocks(given["peephole"], old_memory.ndim), dsums
    )
    return {"peephole_terms": jnp.stack(terms, -2)}


def unprojected(options: Options, given: Values) -> Values:
    """The cell's output, again, from the residuals of one step or of all."""
    cell, old_memory = options.cell, given["old_memory"]
    peepholes = as_blocks(given.get("peephole"), old_memory.ndim)
    _, h = cell.forward(cell.split(given["gates"]), old_memory, peepholes)
    return {"unprojected": h.astype(options.dtype)}


def old_h(options: Options, given: Values) -> Values:
    """The h that each live step read: the y of the last one, the initial h, or 0 after a reset."""
    axis, y = options.time_axis, given["y"]
    reverse, steps = given.get("reverse", bool(options.reverse)), y.shape[axis]
    initial = jnp.expand_dims(given["h"], axis)
    if "flags" not in given:
        earlier = jnp.concatenate([initial, jax.lax.slice_in_dim(y, 0, steps - 1, axis=axis)], axis)
        later = jnp.concatenate([jax.lax.slice_in_dim(y, 1, steps, axis=axis), initial], axis)
        return {"old_h": jnp.where(reverse, later, earlier)}

    def orient(a: jax.Array) -> jax.Array:
        """To the order in which the steps ran, and back."""
        return jnp.where(reverse, jnp.flip(a, axis), a)

    flags = orient(given["flags"])[..., None]
    turn = jax.lax.broadcasted_iota(jnp.int32, flags.shape, axis)

    def latest(bit: int) -> jax.Array:
        """The last turn so far that had this flag, or -1."""
        return jax.lax.cummax(jnp.where(flags & bit != 0, turn, -1), axis)

    previous = jnp.where(turn == 0, -1, jnp.roll(latest(LIVE), 1, axis))
    source = orient(jnp.where(reverse, steps - 1 - previous, previous))
    h = jnp.where(orient(previous < 0), initial, jnp.take_along_axis(y, source, axis, mode="clip"))
    return {"old_h": if_live(given["flags"], jnp.where(orient(latest(RESET) > previous), 0, h))}
