"""The forward and backward passes in plain JAX. gradient.py says what each takes and returns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._recurrence import products, reference
from jaxlstm._recurrence.cell import as_blocks
from jaxlstm._recurrence.reference import if_live, unless_reset
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Types, Values
from jaxlstm._runtime.numerics import accumulator


def forward(options: Options, operands: Arrays, results: Types) -> Arrays:
    return _forward(options, operands, save="gates" in results or "old_c" in results)


def backward(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    operands = with_residuals(options, operands)
    recurrence = functools.partial(_backward_recurrence, options)
    found = axes.over_mapped_axes(recurrence, operands, options.axes_of)
    cotangents = axes.select(found, "dsums", "d_projected")
    return found | products.gradients(options, operands | cotangents, wanted)


def with_residuals(options: Options, saved: Arrays) -> Arrays:
    """Runs the forward pass again after oneDNN's, which saves only the operands."""
    return saved if "gates" in saved else saved | _forward(options, saved, save=True)


def _forward(options: Options, operands: Arrays, save: bool) -> Arrays:
    return axes.over_mapped_axes(
        lambda given: reference.run(options, Operands(**given), save),
        axes.select(operands, *Operands._fields),
        options.axes_of,
    )


def _backward_recurrence(options: Options, given: Values) -> Values:
    """Returns every step's dsums and any d_projected, and the gradients of the initial c and h."""
    cell, wide = options.cell, accumulator(options.dtype)
    peepholes = as_blocks(given.get("peephole"), given["final_dc"].ndim)
    transposed = {n: w.T for n, w in axes.select(given, "recurrent_kernel", "projection").items()}

    # A second gradient would otherwise store every factor of every step.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Any, inputs: Values) -> tuple[Any, Values]:
        (dc, dh), flags, outputs = carry, inputs.get("flags"), {}
        d_output = dh + inputs["dy"].astype(wide)
        if options.projected:
            outputs["d_projected"] = if_live(flags, d_output).astype(options.dtype)
            d_output = reference.product(options, outputs["d_projected"], transposed["projection"])
        gates = cell.split(inputs["gates"])
        dsums, old_dc = cell.pull_back(gates, inputs["old_c"], peepholes, dc, d_output)
        outputs["dsums"] = if_live(flags, jnp.concatenate(dsums, -1)).astype(options.dtype)
        d_from_h = cell.recurrent_part(outputs["dsums"])
        old_dh = reference.product(options, d_from_h, transposed["recurrent_kernel"])
        dc, dh = if_live(flags, old_dc, dc), if_live(flags, old_dh, dh)
        return (unless_reset(flags, dc), unless_reset(flags, dh)), outputs

    final = given["final_dc"], given["final_dh"].astype(wide)
    inputs = axes.select(given, "flags", "gates", "old_c", "dy")
    reverse = given.get("reverse")
    (dc, dh), sequences = reference.scan(options, step, final, inputs, reverse, backward=True)
    return {"c": dc, "h": dh, **sequences}
