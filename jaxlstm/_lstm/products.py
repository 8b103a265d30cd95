"""The gradients of x and the weights, from dz, the gradient of the gates' pre-activations.

Each is one large product or sum over all steps, which XLA does for CUDA and for plain JAX alike.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._lstm.reference import if_live
from jaxlstm._lstm.types import LIVE, RESET, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values


def gradients(options: Options, operands: Arrays, dz: NamedArray, wanted: Types) -> Arrays:
    """Those that are wanted. `operands` are those of the backward pass, with the residuals."""
    operands, found = operands | {"dz": dz}, {}
    contract = functools.partial(axes.contract, precision=options.precision)

    def derive(function: Callable[[Options, Values], Values], *names: str) -> NamedArray:
        given = axes.select(operands, *names)
        mapped = axes.over_mapped_axes(functools.partial(function, options), given, options.axes_of)
        (result,) = mapped.values()
        return result

    if "x" in wanted:
        found["x"] = contract(dz, operands["kernel"], wanted["x"])
    if "kernel" in wanted:
        found["kernel"] = contract(derive(_live_x, "x", "flags"), dz, wanted["kernel"])
    if "recurrent_kernel" in wanted:
        read = derive(old_h, "y", "h", "flags", "reverse")
        found["recurrent_kernel"] = contract(read, dz, wanted["recurrent_kernel"])
    if "vectors" in wanted:
        terms = derive(_vector_terms, "dz", "gates", "old_c", "vectors")
        found["vectors"] = axes.to_type(terms, wanted["vectors"])
    return found


def _live_x(options: Options, given: Values) -> Values:
    return {"x": if_live(given.get("flags"), given["x"])}


def _vector_terms(options: Options, given: Values) -> Values:
    dz, old_c = given["dz"], given["old_c"]
    if not options.cell.peepholes:
        return {"vector_terms": dz}
    peepholes = options.cell.split_peepholes(given["vectors"], old_c)
    c, _, _ = options.cell.advance(given["gates"], old_c, peepholes)
    i, f, g, o = jnp.split(dz.astype(c.dtype), 4, axis=-1)
    return {"vector_terms": jnp.concatenate([i, f, g, o, i * old_c, f * old_c, o * c], axis=-1)}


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
