"""The CPU's FFI calls. Each takes one device's arrays, with any leading mapped axes.

Their arguments and results are those of the functions of the same name in `reference`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._lstm.types import Operands, Options
from jaxlstm._runtime.dispatch import check_size

Arrays = Sequence[jax.Array]


class Call:
    """The shapes of one call. Handlers take a single batch axis, so this merges and splits them."""

    def __init__(self, implementation: str, options: Options, args: Arrays) -> None:
        self.implementation = implementation
        self.options = options
        self.operands = Operands.split(args)[0]
        self.depth = self.operands.reverse.ndim
        self.mapped = jnp.broadcast_shapes(*(a.shape[: self.depth] for a in args))
        self.batch = self.operands.c.shape[self.depth : -1]
        inputs, gates = self.operands.kernel.shape[-2:]
        slots = math.prod(self.operands.flags.shape[self.depth :])
        check_size(implementation, max(slots * inputs, max(slots, inputs, gates // 4) * gates))

    def like(self, array: Any, dtype: Any = None, width: int | None = None) -> Any:
        """The type of a result that has the shape of `array`, and every mapped axis in full."""
        *inner, last = array.shape[self.depth :]
        shape = (*self.mapped, *inner, last if width is None else width)
        return jax.ShapeDtypeStruct(shape, dtype or array.dtype)

    def outputs(self, save: bool) -> tuple[list[Any], list[Any]]:
        """The types of the forward results: the sequences, and the final carry."""
        x, c, h = self.operands.x, self.operands.c, self.operands.h
        units = c.shape[-1]
        sequences = [self.like(x, width=units)]
        if save:
            sequences += [self.like(x, c.dtype, 4 * units), self.like(x, c.dtype, units)]
        return sequences, [self.like(c), self.like(h)]

    def run(self, name: str, args: Arrays, results: Sequence[Any], kinds: str) -> Arrays:
        """Calls a handler.

        `kinds` has a letter for each argument and, after a space, for each result: "s" for a
        sequence, "c" for a state, and "-" for an array without batch axes.
        """

        def merged(array: Any, kind: str) -> tuple[int, ...]:
            if kind == "-":
                return array.shape
            at = self.depth + (kind == "s" and self.options.time_major)
            return (*array.shape[:at], math.prod(self.batch), *array.shape[at + len(self.batch) :])

        arg_kinds, result_kinds = kinds.split()
        types = [
            jax.ShapeDtypeStruct(merged(r, kind), r.dtype)
            for r, kind in zip(results, result_kinds, strict=True)
        ]
        flat = (a.reshape(merged(a, kind)) for a, kind in zip(args, arg_kinds, strict=True))
        values = jax.ffi.ffi_call(f"jaxlstm_{self.implementation}_lstm_{name}", types)(
            *flat, time_major=self.options.time_major, cell=self.options.cell.attribute()
        )
        return [v.reshape(r.shape) for v, r in zip(values, results, strict=True)]


_OPERANDS = "s---ccs-"


def inference(implementation: str, options: Options, *args: jax.Array) -> Arrays:
    call = Call(implementation, options, args)
    (y,), carry = call.outputs(save=False)
    return call.run("inference", args, [y, *carry], f"{_OPERANDS} scc")


def forward(implementation: str, options: Options, *args: jax.Array) -> Arrays:
    call = Call(implementation, options, args)
    (y, *residuals), carry = call.outputs(save=True)
    return call.run("forward", args, [y, *carry, *residuals], f"{_OPERANDS} sccss")


def backward(implementation: str, options: Options, *args: jax.Array) -> Sequence[Any]:
    """`args` holds residuals only if the implementation saves any. An unwanted dx is None."""
    call = Call(implementation, options, args)
    x, *weights, c, h = call.operands[:6]
    results = [*(call.like(w, jnp.float32) for w in weights), call.like(c), call.like(h)]
    kinds = _OPERANDS.ljust(len(args) - 2, "s") + "cc ---cc"
    if options.input_gradient or implementation == "onednn":
        results, kinds = [*results, call.like(x)], kinds + "s"
    values = call.run("backward", args, results, kinds)
    gradients = [g.astype(a.dtype) for g, a in zip(values, (*weights, c, h, x), strict=False)]
    return [gradients[5] if options.input_gradient else None, *gradients[:5]]
