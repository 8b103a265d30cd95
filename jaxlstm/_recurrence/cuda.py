"""The passes on CUDA: an FFI call for the recurrence, and XLA for the large products around it.

passes.py says what each takes and returns, and ffi/cuda/recurrence_handlers.cc is the other side.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._recurrence import products
from jaxlstm._recurrence.cell import SUMS
from jaxlstm._recurrence.types import Options
from jaxlstm._runtime import axes, cards, extension
from jaxlstm._runtime.axes import Arrays, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import TYPICAL_SIZE, is_symbolic

_COOPERATIVE = "cooperative", "fast-staged"  # the kernels that need a cooperative launch

LEAN_LOOP = "lean-loop"  # what `force` takes in place of a kernel

forced_kernel: contextvars.ContextVar[str | None] = contextvars.ContextVar("kernel", default=None)


@contextlib.contextmanager
def force(kernel: str) -> Iterator[None]:
    """For tests, trials and benchmarks: calls traced inside use the named kernel, or the "planned"
    one. With `LEAN_LOOP`, `auto` runs on any platform as it does on a GPU that gets no kernel."""
    token = forced_kernel.set(kernel)
    try:
        yield
    finally:
        forced_kernel.reset(token)


def describe(options: Options, operands: Arrays) -> str:
    """Names the kernel that a call would run."""
    if (plan := plan_of(options, operands)) is None:
        return "a kernel that is chosen when the batch's size is known"
    return (
        f"the {plan.kernel} kernel, with {plan.blocks} block(s) for each {plan.rows} rows and "
        f"{plan.launches} launch(es), planned for {cards.planning_device(_module())[0]}"
    )


class Plan(Protocol):
    """ffi/cuda/recurrent/plan.h explains the sizes, and model.h the times."""

    kernel: str
    blocks: int
    rows: int
    launches: int
    microseconds: float
    lean_loop_microseconds: float


def plan_of(options: Options, operands: Arrays) -> Plan | None:
    """How a call would run, or None if that depends on a symbolic size."""
    return _Call(options, operands).plan()


def forward(options: Options, operands: Arrays, results: Types) -> Arrays:
    stored = _StoredTypes.of(options)

    def multiply(given: Values) -> Values:
        # Skipped steps need no masking here, since the kernel does not use their product.
        x, kernel, precision = given["x"], given["kernel"], options.precision
        from_x = jnp.matmul(x, kernel, precision=precision, preferred_element_type=stored.from_x)
        return {"from_x": from_x}

    from_x = axes.over_mapped_axes(multiply, axes.select(operands, "x", "kernel"), options.axes_of)
    call, outputs = _Call(options, operands), ["y", "final_memory", "final_h"]
    arguments = [call.merged(name, operands | from_x) for name in ("bias", "from_x", "memory", "h")]
    types = [call.result_type(name) for name in outputs]
    if "gates" not in results and "old_memory" not in results:
        return call.named(outputs, call.run("inference", arguments, types))

    types += [call.result_type("old_memory", dtype) for dtype in (*stored.gates, stored.old_memory)]
    y, memory, h, *gates, old_memory = call.run("forward", arguments, types)
    # Every implementation's residuals have one form, since the other pass may be another's. Where
    # the passes are in one program, XLA cancels this against the `backward` below.
    *wide_gates, wide_memory = (
        call.split("old_memory", a.astype(jnp.float32)) for a in (*gates, old_memory)
    )
    joined = jnp.concatenate([gate.value for gate in wide_gates], -1)
    saved = {
        "gates": NamedArray(joined, (*wide_memory.axes[:-1], "sums")),
        "old_memory": wide_memory,
    }
    return call.named(outputs, [y, memory, h]) | saved


def backward(options: Options, operands: Arrays, wanted: Types) -> Arrays:
    stored, call, gates = _StoredTypes.of(options), _Call(options, operands), operands["gates"]
    blocks = [
        NamedArray(block, (*gates.axes[:-1], "units")) for block in options.cell.split(gates.value)
    ]
    pairs = zip([*blocks, operands["old_memory"]], [*stored.gates, stored.old_memory], strict=True)
    arguments = [
        call.merged("old_memory", {"old_memory": array}).astype(dtype) for array, dtype in pairs
    ]
    arguments += [call.merged(name, operands) for name in ("dy", "final_dmemory", "final_dh")]

    cotangents = ["d_from_x", "d_from_h"] if options.cell.has_separate_gate else ["d_from_x"]
    names = [*cotangents, "row_dbias", "memory", "h"]
    found = call.named(names, call.run("backward", arguments, [*map(call.result_type, names)]))
    sums = axes.select(found, *cotangents, "row_dbias")
    return axes.select(found, "memory", "h") | products.gradients(options, operands | sums, wanted)


class _StoredTypes(NamedTuple):
    """As in ffi/cuda/recurrent/call.h, which gives the reasons."""

    from_x: DTypeLike
    gates: list[DTypeLike]
    old_memory: DTypeLike

    @classmethod
    def of(cls, options: Options) -> "_StoredTypes":
        cell, wide = options.cell, jnp.dtype(jnp.float32)
        narrow = wide if cell.memory_gate is None else options.dtype
        gates: list[DTypeLike] = [wide if i == cell.memory_gate else narrow for i in range(SUMS)]
        return cls(narrow, gates, narrow if narrow == jnp.bfloat16 else wide)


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
        self.weights = axes.select(self.operands, "recurrent_kernel", "reverse", "peephole")
        # The backward pass does not read the bias, but both passes are to have the same plan.
        self.models = axes.mapped_axes([*self.weights.values(), operands["bias"]])
        shared = (axis for axis in axes.mapped_axes(operands.values()) if axis not in self.models)
        self.rows = (*shared, *options.batch_axes)
        self.model_count = axes.count(self.models, self.sizes)
        self.row_count = axes.count(self.rows, self.sizes)
        self.tf32 = not options.has_highest_precision

    def merged(self, name: str, arrays: Arrays) -> jax.Array:
        return axes.merge(arrays[name], self._groups(name), self.sizes)

    def split(self, name: str, value: jax.Array) -> NamedArray:
        return axes.split(value, self._groups(name), self.sizes)

    def named(self, names: Sequence[str], values: Sequence[jax.Array]) -> Arrays:
        return {name: self.split(name, value) for name, value in zip(names, values, strict=True)}

    def result_type(self, name: str, dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
        shape = axes.merged_shape(self._groups(name), self.sizes)
        usual = self.options.type_of(name, ()).dtype
        return jax.ShapeDtypeStruct(shape, usual if dtype is None else dtype)

    def run(
        self, name: str, arguments: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        """Calls a handler. All of them start with the flags and the recurrence's weights."""
        options, plan = self.options, self.plan()
        target = f"jaxlstm_cuda_{options.cell.name}_{name}"
        if plan is None or plan.kernel in _COOPERATIVE:
            target += "_cooperative"  # which may launch any of the kernels
        *values, _ = extension.ffi_call(target, [*results, self._workspace(name == "backward")])(
            *(self.merged(operand, self.operands) for operand in ("flags", *self.weights)),
            *arguments,
            tf32=self.tf32,
            kernel=np.int32(_forced_index(options)),
            **options.attributes(self.operands),
        )
        return values

    def plan(self) -> Plan | None:
        """The kernel and its tiles, or None if that depends on a symbolic size."""
        models, batch, steps = self.model_count, self.row_count, self.sizes["time"]
        if is_symbolic(models, batch):
            return None
        card, device = cards.planning_device(_module())
        # The handler plans again with the true number, among the kernels that its target allows.
        steps = TYPICAL_SIZE if is_symbolic(steps) else steps
        is_exact = self.options.dtype.itemsize == 4 and not self.tf32
        plan = _module().plan(
            models, batch, steps, device=device, is_exact=is_exact, **self._kind()
        )
        if plan is None:
            raise ValueError(
                f"The {self.options.cuda_kernel} kernel does not fit this cell and precision, with "
                f"H = {self.units} in {self.options.dtype}, on {card}."
            )
        return plan

    def _groups(self, name: str) -> list[axes.Axes]:
        return [self.models, *self.options.layout(name, self.rows)]

    def _kind(self) -> dict[str, int]:
        """What both the plan and the workspace depend on."""
        cell, itemsize = self.options.cell, self.options.dtype.itemsize
        return {
            "units": self.units,
            "gates": cell.gates,
            "itemsize": itemsize,
            "may_be_fast": cell.memory_gate is not None and (itemsize == 2 or self.tf32),
            "forced": _forced_index(self.options),
        }

    def _workspace(self, is_backward: bool) -> jax.ShapeDtypeStruct:
        space = _module().workspace(is_backward=is_backward, **self._kind())
        tiles = (self.row_count + space.tile_rows - 1) // space.tile_rows
        of_models = self.model_count * (space.bytes_per_model + tiles * space.bytes_per_tile)
        return jax.ShapeDtypeStruct((space.fixed_bytes + of_models,), jnp.uint8)


def _module() -> Any:
    return extension.load("cuda").module


def _forced_index(options: Options) -> int:
    is_forced = options.cuda_kernel not in (None, "planned", LEAN_LOOP)
    return _module().kernels.index(options.cuda_kernel) if is_forced else -1
