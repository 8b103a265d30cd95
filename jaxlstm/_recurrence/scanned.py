"""Runs the definition of a layer: in `jaxlstm.scan`, or for `xla` and float64 in `lax.scan`."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxlstm._loops import api, explaining
from jaxlstm._recurrence import reference
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Values
from jaxlstm._runtime.dispatch import Explanation

Result = TypeVar("Result")


def is_wanted(options: Options) -> bool:
    return options.implementation in ("auto", "simd") and options.dtype != jnp.float64


def run(options: Options, call: Operands, inspect: bool = False) -> Values:
    """What `reference.run` returns."""
    if not is_wanted(options):
        return reference.run(options, call, reference.Looping(), inspect=inspect)
    implementation: api.Implementation = "simd" if options.implementation == "simd" else "auto"
    loop = functools.partial(api.scan, implementation=implementation)
    looping = reference.Looping(loop, multiplies_x_in_step=True)
    return reference.run(options, call, looping, inspect=inspect)


def fused(options: Options, function: Callable[[], Result]) -> Result:
    """Calls a function of plain JAX, with its loops fused wherever that is faster."""
    return api.call("auto" if is_wanted(options) else "xla", function)


def explain(options: Options, operands: Arrays, platform: str) -> Explanation:
    def program(operands: Arrays) -> Arrays:
        return axes.over_mapped_axes(
            lambda values: run(options, Operands(**values)), operands, options.axes_of
        )

    (loop,) = explaining.explain(jax.make_jaxpr(program)(operands), platform)
    extras = " or ".join(f"`{option}`" for option in options.cell.extras)
    reason = f"no kernel has {extras}, so it runs in `jaxlstm.scan`, where {loop.reason}"
    return Explanation(loop.implementation, reason)
