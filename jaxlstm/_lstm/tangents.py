"""Forward-mode derivatives in plain JAX, from the residuals of any implementation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._lstm import products, reference
from jaxlstm._lstm.reference import if_live, unless_reset
from jaxlstm._lstm.types import Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Values


def push_forward(options: Options, given: Arrays) -> Arrays:
    """The tangents of y, final_c and final_h.

    `given` has the operands, the residuals, y, and some operands' tangents: dx, dkernel and so on.
    """
    return axes.over_mapped_axes(functools.partial(_push_forward, options), given, options.axes_of)


def _push_forward(options: Options, given: Values) -> Values:
    c, h, vectors = given["c"], given["h"], given["vectors"]
    dvectors = given.get("dvectors", jnp.zeros_like(vectors))
    peepholes, dpeepholes = (options.cell.split_peepholes(v, c) for v in (vectors, dvectors))
    dbias = jnp.expand_dims(dvectors[: 4 * c.shape[-1]].astype(c.dtype), range(c.ndim - 1))

    def step(carry: Any, inputs: Values) -> tuple[Any, jax.Array]:
        flags = inputs.get("flags")
        kept_dc, kept_dh = (unless_reset(flags, state) for state in carry)
        dz = reference.product(options, kept_dh, given["recurrent_kernel"]) + dbias
        dz += inputs.get("projected", 0)
        if "old_h" in inputs:  # one product for all the steps would be another array of 4H
            dz += reference.product(options, inputs["old_h"], given["drecurrent_kernel"])
        dc, dh = options.cell.push_forward(
            inputs["gates"], inputs["old_c"], peepholes, dz, kept_dc, dpeepholes
        )
        dh = dh.astype(options.dtype)
        return (if_live(flags, dc, kept_dc), if_live(flags, dh, kept_dh)), if_live(flags, dh)

    initial = given.get("dc", jnp.zeros_like(c)), given.get("dh", jnp.zeros_like(h))
    inputs = axes.select(given, "flags", "gates", "old_c") | _projected(options, given)
    if "drecurrent_kernel" in given:
        inputs |= products.old_h(options, given)
    (dc, dh), dy = reference.scan(options, step, initial, inputs, given.get("reverse"))
    return {"y": dy, "final_c": dc, "final_h": dh}


def _projected(options: Options, given: Values) -> Values:
    """The input's part of every step's dz, if there is any."""

    def product(sequence: jax.Array, matrix: jax.Array) -> jax.Array:
        # The loop needs time first. Moving it here is cheaper, since the product is wider.
        rows = jnp.moveaxis(if_live(given.get("flags"), sequence), options.time_axis, 0)
        return jnp.moveaxis(reference.product(options, rows, matrix), 0, options.time_axis)

    terms = []
    if "dx" in given:
        terms.append(product(given["dx"], given["kernel"]))
    if "dkernel" in given:
        terms.append(product(given["x"], given["dkernel"]))
    return {"projected": functools.reduce(jnp.add, terms)} if terms else {}
