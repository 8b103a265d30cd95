"""Forward-mode derivatives in plain JAX, from the residuals of any implementation."""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._recurrence import products, reference
from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.reference import if_live, unless_reset
from jaxlstm._recurrence.types import Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Values


def push_forward(options: Options, given: Arrays) -> Arrays:
    """The tangents of y, final_memory and final_h.

    `given` has the operands, the residuals, y, and some operands' tangents: dx, dkernel and so on.
    """
    return axes.over_mapped_axes(functools.partial(_push_forward, options), given, options.axes_of)


def _push_forward(options: Options, given: Values) -> Values:
    cell, memory, h = options.cell, given["memory"], given["h"]
    product = functools.partial(reference.product, options)
    dbias = given.get("dbias", jnp.zeros_like(given["bias"]))
    dbias_of_x = jnp.expand_dims(cell.input_part(dbias), range(memory.ndim - 1))
    peephole = given.get("peephole")
    dpeephole = given.get("dpeephole", jax.tree.map(jnp.zeros_like, peephole))
    peepholes, dpeepholes = as_blocks(peephole, memory.ndim), as_blocks(dpeephole, memory.ndim)

    def through_projection(inputs: Values, dh: jax.Array) -> jax.Array:
        dh = product(dh.astype(options.dtype), given["projection"])
        if "dprojection" in given:
            (output,) = products.unprojected(options, given | inputs).values()
            dh += product(output, given["dprojection"])
        return dh

    def step(carry: reference.Carry, inputs: Values) -> tuple[reference.Carry, jax.Array]:
        flags = inputs.get("flags")
        kept_dmemory, kept_dh = (unless_reset(flags, state) for state in carry)
        from_h = product(kept_dh, given["recurrent_kernel"])
        if "old_h" in inputs:  # one product for all the steps would be another array of gates
            from_h += product(inputs["old_h"], given["drecurrent_kernel"])
        from_x = jnp.broadcast_to(inputs.get("from_x", 0) + dbias_of_x, from_h.shape)
        dsums = cell.add_products(from_x, from_h, dbias)
        dmemory, dh = cell.push_forward(
            cell.split(inputs["gates"]),
            inputs["old_memory"],
            peepholes,
            dsums,
            kept_dmemory,
            dpeepholes,
        )
        dh = (through_projection(inputs, dh) if options.projected else dh).astype(options.dtype)
        return (if_live(flags, dmemory, kept_dmemory), if_live(flags, dh, kept_dh)), if_live(
            flags, dh
        )

    initial = given.get("dmemory", jnp.zeros_like(memory)), given.get("dh", jnp.zeros_like(h))
    inputs = axes.select(given, "flags", "gates", "old_memory") | _from_x(options, given)
    if "drecurrent_kernel" in given:
        inputs |= products.old_h(options, given)
    reverse = given.get("reverse")
    (dmemory, dh), dy = reference.scan(options, step, initial, inputs, reverse, flatten=True)
    return {"y": dy, "final_memory": dmemory, "final_h": dh}


def _from_x(options: Options, given: Values) -> Values:
    """x's part of the tangent of every step's sums, if there is any."""

    def product(sequence: jax.Array, matrix: jax.Array) -> jax.Array:
        # The loop needs time first. Moving it here is cheaper, since the product is wider.
        rows = jnp.moveaxis(if_live(given.get("flags"), sequence), options.time_axis, 0)
        return jnp.moveaxis(reference.product(options, rows, matrix), 0, options.time_axis)

    terms = []
    if "dx" in given:
        terms.append(product(given["dx"], given["kernel"]))
    if "dkernel" in given:
        terms.append(product(given["x"], given["dkernel"]))
    return {"from_x": functools.reduce(jnp.add, terms)} if terms else {}
