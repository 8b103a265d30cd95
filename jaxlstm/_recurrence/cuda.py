"""The passes on CUDA: an FFI call for the recurrence, and XLA for the large products around it.

gradient.py says what each takes and returns, and ffi/cuda/recurrence_handlers.cc is the other side.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._recurrence import products, reference
from jaxlstm._recurrence.types import Options
from jaxlstm._runtime import axes, cards, extension
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import is_symbolic

forced_kernel: contextvars.ContextVar[str | None] = contextvars.ContextVar("kernel", default=None)


@contextlib.contextmanager
def force(kernel: str) -> Iterator[None]:
    """For tests and benchmarks: calls traced inside use the named kernel, or the "planned" one."""
    token = forced_kernel.set(kernel)
    try:
        yield
    finally:
        forced_kernel.reset(token)


def describe(options: Options, operands: Arrays) -> str:
    """Names the kernel that a call would run."""
    call = _Call(options, operands)
    if 0 in (call.row_count, call.units):
        return "no kernel"
    if (plan := call.plan()) is None:
        return "a kernel that is chosen when the batch's size is known"
    return (
        f"the {plan.kernel} kernel, with {plan.blocks} block(s) for each {plan.rows} rows, "
        f"planned for {cards.planning_device(_module())[0]}"
    )


def planned_kernel(options: Options, operands: Arrays) -> str | None:
    """The name of the kernel that a call would run, or None if that depends on a symbolic size."""
    plan = _Call(options, operands).plan()
    return None if plan is None else plan.kernel


def forward(options: Options, operands: Arrays, results: Types) -> Arrays:
    # Skipped steps need no masking here, since the kernel does not use their product.
    from_x = axes.over_mapped_axes(
        lambda given: {"from_x": reference.input_product(options, **given)},
        axes.select(operands, "x", "kernel", "bias"),
        options.axes_of,
    )
    call = _Call(options, operands | from_x | _separate_bias(options, operands))
    arguments, outputs = ["from_x", "c", "h"], ["y", "final_c", "final_h"]
    if "gates" in results or "old_c" in results:
        return call.run("forward", arguments, [*outputs, "gates", "old_c"])
    return call.run("inference", arguments, outputs)


def backward(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    arguments = ["gates", "old_c", "dy", "final_dc", "final_dh"]
    found = _Call(options, operands).run("backward", arguments, ["dsums", "c", "h"])
    return found | products.gradients(options, operands | axes.select(found, "dsums"), wanted)


def _separate_bias(options: Options, operands: Arrays) -> Arrays:
    """The bias of the sums that only h feeds, if the cell has any. The kernel adds it."""
    if not options.cell.separate_gates:
        return {}
    gates = axes.sizes(operands)["gates"]
    return axes.over_mapped_axes(
        lambda given: {"separate_bias": given["bias"][gates:]},
        axes.select(operands, "bias"),
        options.axes_of,
    )


class _Call:
    """Brings arrays to the handlers' form, which has one axis of models and one of rows.

    A mapped axis along which the kernel's own weights and the direction are shared joins the
    rows, so that it fills the tiles. The other mapped axes become the models.
    """

    def __init__(self, options: Options, operands: Arrays) -> None:
        self.options = options
        self.operands = options.with_flags_and_direction(operands)
        self.units = axes.sizes(operands)["units"]
        self.sizes = axes.sizes(self.operands)
        self.per_model = axes.select(
            self.operands, "recurrent_kernel", "reverse", "peephole", "separate_bias"
        )
        self.models = axes.mapped_axes(self.per_model.values())
        shared = (axis for axis in axes.mapped_axes(operands.values()) if axis not in self.models)
        self.rows = (*shared, *options.batch_axes)
        self.model_count = axes.count(self.models, self.sizes)
        self.row_count = axes.count(self.rows, self.sizes)

    def run(self, name: str, arguments: Sequence[str], results: Sequence[str]) -> Arrays:
        """Calls a handler. All of them start with the flags and what each model has."""
        options, plan = self.options, self.plan()
        types = [
            jax.ShapeDtypeStruct(
                axes.merged_shape(self._groups(n), self.sizes), options.type_of(n, ()).dtype
            )
            for n in results
        ]
        target = f"jaxlstm_cuda_{options.cell.name}_{name}"
        if plan is None or plan.kernel == "cooperative":
            target += "_cooperative"  # which may launch any of the kernels
        *values, _ = jax.ffi.ffi_call(target, [*types, self._workspace(name == "backward")])(
            *(
                axes.merge(self.operands[n], self._groups(n), self.sizes)
                for n in ("flags", *self.per_model, *arguments)
            ),
            tf32=jax.lax.Precision.HIGHEST not in options.precision,
            kernel=np.int32(_forced_index(options)),
            **options.attributes(self.operands),
        )
        pairs = zip(results, values, strict=True)
        return {n: axes.split(value, self._groups(n), self.sizes) for n, value in pairs}

    def plan(self) -> Any:
        """The kernel and its tiles, or None if that depends on a symbolic size."""
        if is_symbolic(self.model_count, self.row_count):
            return None
        options, (card, device) = self.options, cards.planning_device(_module())
        sizes = self.model_count, self.row_count, self.units, options.cell.gates
        plan = _module().plan(*sizes, options.dtype.itemsize, device, _forced_index(options))
        if plan is None:
            raise ValueError(
                f"The {options.cuda_kernel} kernel does not fit H = {self.units} on {card}."
            )
        return plan

    def _groups(self, name: str) -> list[axes.Axes]:
        return [self.models, *self.options.layout(name, self.rows)]

    def _workspace(self, is_backward: bool) -> jax.ShapeDtypeStruct:
        gates, itemsize = self.options.cell.gates, self.options.dtype.itemsize
        space = _module().workspace(self.units, gates, itemsize, is_backward)
        tiles = (self.row_count + space.tile_rows - 1) // space.tile_rows
        size = self.model_count * (space.bytes_per_model + tiles * space.bytes_per_tile)
        return jax.ShapeDtypeStruct((size,), jnp.uint8)


def _module() -> Any:
    return extension.load("cuda").module


def _forced_index(options: Options) -> int:
    is_forced = options.cuda_kernel not in (None, "planned")
    return _module().kernels.index(options.cuda_kernel) if is_forced else -1
