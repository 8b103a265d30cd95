"""The forward and backward passes in plain JAX. passes.py says what each takes and returns.

`lean` changes no result. It selects the loop of `_runtime/lean_loop.py`, which suits an accelerator
and code that JAX will not differentiate.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxlstm._recurrence import products, reference
from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.reference import if_live, unless_reset
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes, lean_loop
from jaxlstm._runtime.axes import Arrays, Types, Values
from jaxlstm._runtime.numerics import accumulator


def forward(options: Options, operands: Arrays, results: Types, lean: bool) -> Arrays:
    save = "gates" in results or "old_memory" in results
    if lean and (save or options.return_sequences):  # the final carry alone needs no copy of x
        options, operands = _time_major(options, operands)
    return _forward(options, operands, save, lean)


def backward(options: Options, operands: Arrays, wanted: Types, lean: bool) -> Arrays:
    operands = with_residuals(options, operands)
    recurrence = functools.partial(_backward_recurrence, options, lean)
    found = axes.over_mapped_axes(recurrence, operands, options.axes_of)
    cotangents = axes.select(found, "dsums", "d_projected")
    return found | products.gradients(*_time_major(options, operands | cotangents), wanted)


def with_residuals(options: Options, saved: Arrays) -> Arrays:
    """Runs the forward pass again after oneDNN's, which saves only the operands."""
    return saved if "gates" in saved else saved | _forward(options, saved, save=True)


def _time_major(options: Options, operands: Arrays) -> tuple[Options, Arrays]:
    """A loop has its gates with time first. Moving the narrower arrays to match is cheaper."""
    options = dataclasses.replace(options, time_major=True)

    def moved(name: str, array: axes.NamedArray) -> axes.NamedArray:
        order = axes.mapped_axes([array]) + options.axes_of(name)
        return axes.to_type(array, axes.ArrayType(order, array.value.dtype))

    return options, {name: moved(name, array) for name, array in operands.items()}


def _forward(options: Options, operands: Arrays, save: bool, lean: bool = False) -> Arrays:
    looping = reference.Looping(_loop(lean, "y"), is_differentiated=not lean)
    return axes.over_mapped_axes(
        lambda given: reference.run(options, Operands(**given), looping, save=save),
        axes.select(operands, *Operands._fields),
        options.axes_of,
    )


def _loop(lean: bool, at_hand: str | None) -> reference.Loop:
    """The lean loop writes the residuals as one array, and the backward pass reads that array.

    `at_hand` names an output that a step can leave in memory without a launch of its own.
    """

    def label(path: KeyPath) -> str | None:
        return "residuals" if getattr(path[0], "key", None) in ("gates", "old_memory") else None

    packed: reference.Loop = functools.partial(
        lean_loop.scan, label_inputs=label, label_outputs=label
    )

    def loop(step: reference.Loop, *args: object, **options: object) -> tuple[object, object]:
        def keeping_it(carry: object, inputs: object) -> tuple[object, Values | None]:
            carry, outputs = step(carry, inputs)
            # To store a turn's outputs, XLA would repeat its steps, which is slow to compile.
            if outputs and at_hand:
                outputs[at_hand] = jax.lax.optimization_barrier(outputs[at_hand])
            return carry, outputs

        return packed(keeping_it, *args, **options)

    return loop if lean else jax.lax.scan


def _backward_recurrence(options: Options, lean: bool, given: Values) -> Values:
    """Returns every step's dsums and any d_projected, and the gradients of the initial carry."""
    cell, wide = options.cell, accumulator(options.dtype)
    peepholes = as_blocks(given.get("peephole"), given["final_dmemory"].ndim)

    def times_transposed(rows: jax.Array, name: str) -> jax.Array:
        """With no transpose of its own, which XLA would copy the whole matrix for."""
        return jax.lax.dot_general(
            rows, given[name], (([rows.ndim - 1], [1]), ([], [])), options.precision, wide
        )

    # A second gradient would otherwise store every factor of every step.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: reference.Carry, inputs: Any) -> tuple[reference.Carry, Values]:
        (dmemory, dh), flags, outputs = carry, inputs.get("flags"), {}
        d_output = dh + inputs["dy"].astype(wide)
        if options.projected:
            outputs["d_projected"] = if_live(flags, d_output).astype(options.dtype)
            d_output = times_transposed(outputs["d_projected"], "projection")
        gates = cell.split(inputs["gates"]) if lean else inputs["gates"]
        dsums, old_dmemory = cell.pull_back(
            gates, inputs["old_memory"], peepholes, dmemory, d_output
        )
        # The blocks are joined last, so that XLA can form the recurrent part straight from them.
        blocks = [if_live(flags, block).astype(options.dtype) for block in dsums]
        outputs["dsums"] = jnp.concatenate(blocks, -1)
        d_from_h = cell.recurrent_part(outputs["dsums"])
        old_dh = times_transposed(d_from_h, "recurrent_kernel")
        dmemory, dh = if_live(flags, old_dmemory, dmemory), if_live(flags, old_dh, dh)
        return (unless_reset(flags, dmemory), unless_reset(flags, dh)), outputs

    final = given["final_dmemory"], given["final_dh"].astype(wide)
    # Each loop takes the gates as its forward pass stored them, so that XLA need not copy them.
    gates = given["gates"] if lean else cell.split(given["gates"])
    inputs = axes.select(given, "flags", "old_memory", "dy") | {"gates": gates}
    loop = _loop(lean, None if cell.has_separate_gate else "dsums")  # which the product then reads
    (dmemory, dh), sequences = reference.scan(
        options, step, final, inputs, given.get("reverse"), backward=True, loop=loop
    )
    return {"memory": dmemory, "h": dh, **sequences}
