"""The forward and backward passes in plain JAX. gradient.py says what each takes and returns."""

import functools
from typing import Any

import jax

from jaxlstm._lstm import products, reference
from jaxlstm._lstm.reference import if_live, unless_reset
from jaxlstm._lstm.types import Operands, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Types, Values
from jaxlstm._runtime.numerics import accumulator


def forward(options: Options, operands: Arrays, results: Types) -> Arrays:
    return _forward(options, operands, save="gates" in results or "old_c" in results)


def backward(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    operands = with_residuals(options, operands)
    recurrence = functools.partial(_backward_recurrence, options)
    found = axes.over_mapped_axes(recurrence, operands, options.axes_of)
    return found | products.gradients(options, operands, found["dz"], wanted)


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
    """Returns dz for every step, and the gradients of the initial c and h."""
    wide = accumulator(options.dtype)
    peepholes = options.cell.split_peepholes(given["vectors"], given["final_dc"])
    transposed = given["recurrent_kernel"].T

    # A second gradient would otherwise store every factor of every step.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Any, inputs: Values) -> tuple[Any, jax.Array]:
        (dc, dh), flags = carry, inputs.get("flags")
        dz, old_dc = options.cell.pull_back(
            inputs["gates"], inputs["old_c"], peepholes, dc, dh + inputs["dy"].astype(wide)
        )
        dz = if_live(flags, dz).astype(options.dtype)
        dc = if_live(flags, old_dc, dc)
        dh = if_live(flags, reference.product(options, dz, transposed), dh)
        return (unless_reset(flags, dc), unless_reset(flags, dh)), dz

    final = given["final_dc"], given["final_dh"].astype(wide)
    inputs = axes.select(given, "flags", "gates", "old_c", "dy")
    (dc, dh), dz = reference.scan(options, step, final, inputs, given.get("reverse"), backward=True)
    return {"dz": dz, "c": dc, "h": dh}
