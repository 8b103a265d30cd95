"""Runs a loop as one FFI call on each device. ffi/cpu/loop_handlers.cc is the other side."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import mlir

from jaxlstm._loops.buffers import Buffer
from jaxlstm._loops.loop import Loop
from jaxlstm._loops.parts import Part, State
from jaxlstm._loops.program import Program
from jaxlstm._runtime import axes, cache_key, extension, native_function, partitioning
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray

_TIME = ("time",)


def run(program: Program, is_sharded: bool, loop: Loop, core: Part, state: State) -> None:
    """With its first two arguments given, this is the `RunPart` for the core."""
    buffers = program.translation
    inputs = [state.carries[variable] for variable in core.carries]
    for buffer in buffers.arguments:
        inputs.append(
            (state.stacked if buffer.variable in loop.moving else state.fixed)[buffer.variable]
        )
    totals = [*core.totals, *(buffer.variable for buffer in buffers.sums)]
    types: list[Any] = [variable.aval for variable in core.carries]
    types += [variable.aval.update(dtype=np.dtype(np.float32)) for variable in totals]
    types += [unmapped_aval(loop.length, 0, variable.aval) for variable in core.outputs]
    function = functools.partial(_call, program, is_sharded, [aval.dtype for aval in types])
    results = iter(_untyped_p.bind(*inputs, function=function, types=tuple(types)))
    state.carries.update(zip(core.carries, results, strict=False))
    state.totals.update(zip(totals, results, strict=False))
    state.stacked.update(zip(core.outputs, results, strict=False))


def _call(
    program: Program, is_sharded: bool, dtypes: Sequence[np.dtype], *inputs: jax.Array
) -> list[jax.Array]:
    """Returns the carries, the totals, the sums and the outputs, each in its variable's shape."""
    loop, buffers = program.parts.flow.loop, program.translation
    independent, given = buffers.independent, len(program.parts.core.carries)
    everything = independent.models + independent.rows
    zeros = [jnp.zeros(b.variable.aval.shape, jnp.float32) for b in buffers.carries[given:]]
    values = [*inputs[:given], *zeros, *inputs[given:]]

    # The names sort in the handler's order. Each buffer's rows have an axis of their own.
    operands: Arrays = {}
    for index, buffer in enumerate([*buffers.carries, *buffers.arguments]):
        name, value = f"buffer{index:05}", values[index]
        if index < len(buffers.carries):
            leading, rows = everything, independent.rows_of(buffer, value, everything).value
        else:
            leading = _TIME * (buffer.variable in loop.moving) + buffer.among(everything)
            rows = buffer.to_rows(value, leading)
        operands[name] = NamedArray(rows, (*leading, name))
    name = f"buffer{len(operands):05}"
    operands[name] = NamedArray(jnp.array(buffers.writer.words, jnp.int32), (name,))
    results, widths = dict[str, ArrayType](), dict[str, int]()
    for buffer, leading in [
        *((buffer, everything) for buffer in buffers.carries),
        *((buffer, independent.models) for buffer in buffers.sums),
        *((buffer, _TIME + everything) for buffer in buffers.outputs),
    ]:
        name = f"buffer{len(operands) + len(results):05}"
        results[name], widths[name] = ArrayType((*leading, name), buffer.dtype), buffer.memory.width

    returned = [*buffers.carries, *buffers.sums, *buffers.outputs]
    carried = [dataclasses.replace(buffer.memory) for buffer in buffers.carries]
    memories = [*carried, *(b.memory for b in buffers.arguments), buffers.writer.constants]
    module: Any = extension.load("simd").module
    code = program.schedule.encode(
        memories + [b.memory for b in returned], module.loop_operations()
    )
    attributes = {
        **code,
        "output_widths": np.array([buffer.memory.width for buffer in buffers.outputs], np.int64),
        "carries": np.int64(len(carried)),
        "reverse": loop.reverse,
    }
    sizes = {"time": loop.length, **widths}
    device_call = _DeviceCall(independent.models, independent.rows, sizes, results, attributes)
    arrays: Sequence[jax.Array]
    if is_sharded:
        found = partitioning.partitioned(device_call, operands, results)
        description = device_call.describe(), [array.axes for array in operands.values()]
        arrays = cache_key.label([found[name].value for name in results], description)
    else:
        arrays = [array.value for array in device_call(operands).values()]
    shaped = map(_as_variable, returned, arrays, results.values())
    return [value.astype(dtype) for value, dtype in zip(shaped, dtypes, strict=True)]


def _as_variable(buffer: Buffer, rows: jax.Array, layout: ArrayType) -> jax.Array:
    """Along an axis that the variable lacks, a sum has its terms, and any other has copies."""
    value = buffer.from_rows(rows, layout.axes[:-1])
    lacking = [name for name in layout.axes[:-1] if name not in buffer.names]
    for position, name in reversed(list(enumerate(lacking))):
        if name in buffer.summed:
            value = value.sum(position)
        elif name not in _TIME:
            value = jax.lax.index_in_dim(value, 0, position, keepdims=False)
    return value


@dataclasses.dataclass(frozen=True, eq=False)  # JAX hashes it, and its fields have no hash
class _DeviceCall:
    """The FFI call on one device's share of the rows and models."""

    models: axes.Axes
    rows: axes.Axes
    sizes: axes.Sizes  # of the axes that no operand need have
    results: axes.Types
    attributes: dict[str, Any]

    def describe(self) -> object:
        """All of it, for the compilation cache. The `repr` of a long array leaves some out."""
        attributes = {name: np.asarray(value).tolist() for name, value in self.attributes.items()}
        return dataclasses.replace(self, attributes=attributes)

    def __call__(self, operands: Arrays) -> Arrays:
        sizes = {**self.sizes, **axes.sizes(operands)}
        leading = _TIME, self.models, self.rows

        def groups(names: axes.Axes) -> list[axes.Axes]:
            return [
                *(() if set(group).isdisjoint(names) else group for group in leading),
                names[-1:],
            ]

        def type_of(result: ArrayType) -> jax.ShapeDtypeStruct:
            # An output is flat. With other axes of size 1 than its variable has, XLA would copy it.
            is_output = result.axes[:1] == _TIME
            merged = [result.axes] if is_output else groups(result.axes)
            return jax.ShapeDtypeStruct(axes.merged_shape(merged, sizes), result.dtype)

        arguments = [axes.merge(a, groups(a.axes), sizes) for _, a in sorted(operands.items())]
        # The 0 is first, or XLA would walk through all the empty rows as it compiles.
        arguments.append(jnp.zeros((0, *axes.merged_shape(leading, sizes)), jnp.int32))
        types = [*map(type_of, self.results.values())]
        arrays = extension.ffi_call("jaxlstm_simd_loop", types)(*arguments, **self.attributes)
        pairs = zip(self.results.items(), arrays, strict=True)
        return {name: axes.split(value, groups(to.axes), sizes) for (name, to), value in pairs}


def _lower_untyped(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    function: Callable[..., Sequence[jax.Array]],
    **_: Any,
) -> Any:
    return native_function.lower_without_mesh(function, ctx, *args)


# Runs a function that knows of no mesh, in a program whose types may record one.
_untyped_p = Primitive("jaxlstm_untyped")
_untyped_p.multiple_results = True
_untyped_p.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_untyped_p, _lower_untyped)
