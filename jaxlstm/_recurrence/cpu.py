"""The passes as FFI calls of `simd` or `onednn`, on one device's arrays.

passes.py says what each takes and returns, and ffi/xla/recurrence_buffers.h is the other side.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._recurrence.types import MATRICES, SCALES, WEIGHTS, Operands, Options
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Axes, Types
from jaxlstm._runtime.dispatch import check_size, typical_sizes

# In the handlers' order. A call leaves out those that it lacks.
_FORWARD_ARGUMENTS = Operands._fields
_BACKWARD_ARGUMENTS = (
    *_FORWARD_ARGUMENTS,
    "gates",
    "old_memory",
    "y",
    "dy",
    "final_dmemory",
    "final_dh",
)
_TANGENT_ARGUMENTS = (*_FORWARD_ARGUMENTS, "gates", "old_memory", "y", "dbias", "dmemory", "dh")
_OPTIONAL_TANGENTS = ("dx", "dkernel", "drecurrent_kernel", "dpeephole", "dprojection")


def forward(implementation: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    if implementation == "onednn" or not _is_short(operands):
        operands = options.widened(operands)
    call = _Call(implementation, options, operands, results)
    outputs = ["y", "final_memory", "final_h"]
    if "gates" in results or "old_memory" in results:
        return call.run("forward", _FORWARD_ARGUMENTS, [*outputs, "gates", "old_memory"])
    if implementation == "onednn":
        return call.run("inference", _FORWARD_ARGUMENTS, outputs)
    # simd can do without these two, each of which grows with T.
    without = {"flags": "flags" not in operands, "y": "y" not in results}
    if options.quantized:
        without["kernel_scales"] = "kernel_scales" not in operands  # the kernel is then floats
    return call.run(
        "int8" if options.quantized else "inference",
        [name for name in _FORWARD_ARGUMENTS if not without.get(name)],
        [name for name in outputs if not without.get(name)],
        **{f"without_{name}": is_left_out for name, is_left_out in without.items()},
    )


def backward(implementation: str, options: Options, operands: Arrays, wanted: Types) -> Arrays:
    call = _Call(implementation, options, operands, wanted)
    # oneDNN's primitive cannot leave a gradient out.
    present = axes.select(operands, "h", "x", *WEIGHTS)
    wants = {name: name in wanted or implementation == "onednn" for name in present}
    found = call.run(
        "backward",
        _BACKWARD_ARGUMENTS,
        ["memory", *filter(wants.get, wants)],
        **{f"wants_{name}": is_wanted for name, is_wanted in wants.items()},
    )
    if "x" in wanted:
        found["x"] = _add_directions(found["x"], wanted["x"].axes)
    return found


def tangents(implementation: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    small = axes.select(operands, "bias", "memory", "h")
    zeros = {f"d{name}": jax.tree.map(jnp.zeros_like, array) for name, array in small.items()}
    return _Call(implementation, options, zeros | operands, results).run(
        "tangents",
        (*_TANGENT_ARGUMENTS, *_OPTIONAL_TANGENTS),
        ["y", "final_memory", "final_h"],
        **{f"has_{name}": name in operands for name in _OPTIONAL_TANGENTS},
    )


def _add_directions(dx: axes.NamedArray, wanted: Axes) -> axes.NamedArray:
    """Sums over a leading pair that shares x. XLA's own reduction of two arrays is much slower."""
    if dx.axes[0] in wanted or dx.value.shape[0] != 2:
        return dx
    first, second = dx.value.astype(np.float32)
    return axes.NamedArray(first + second, dx.axes[1:])


def model_axes(operands: Arrays, results: Types, weights: Sequence[str] = MATRICES) -> Axes:
    """The mapped axes along which those weights, their gradients or their tangents differ.

    `simd` runs rows that share their matrices together, whatever their biases and peepholes.
    """
    arrays = axes.select(operands, *weights, *SCALES, *(f"d{name}" for name in weights)).values()
    return axes.mapped_axes([*arrays, *axes.select(results, *weights).values()])


def _is_short(operands: Arrays) -> bool:
    """Whether simd would read the matrices in place, where it can also widen them."""
    sizes, models = typical_sizes(operands), model_axes(operands, {})
    rows = axes.count((a for a in sizes if axes.is_batch_or_mapped(a) and a not in models), sizes)
    simd = extension.load("simd").module
    return simd is not None and simd.is_short(sizes["time"], rows)


class _Call:
    """Brings arrays to the handlers' form: some mapped axes, and then a single axis of rows.

    An array has size 1 on each of those mapped axes along which it is shared or summed. `simd`
    keeps them all, so nothing is copied, and joins the calls that share their matrices by itself.
    oneDNN would run those calls one by one, so for it such axes are merged into the rows.
    """

    def __init__(
        self, implementation: str, options: Options, operands: Arrays, results: Types
    ) -> None:
        self.implementation, self.options = implementation, options
        self.operands = options.with_flags_and_direction(operands)
        self.sizes, self.wanted = axes.sizes(operands), results
        self.mapped = self.kept = axes.mapped_axes(operands.values())
        self.models = model_axes(operands, results)
        if implementation == "onednn":
            separate = model_axes(operands, results, WEIGHTS) + self.operands["reverse"].axes
            self.kept = self.models = tuple(axis for axis in self.mapped if axis in separate)
        self.rows = (*(a for a in self.mapped if a not in self.kept), *options.batch_axes)
        sides = (*self.rows, "time"), ("inputs",), ("units",)
        tokens, inputs, units = (axes.count(side, self.sizes) for side in sides)
        gates = self.sizes["gates"]
        check_size(implementation, tokens * inputs, *(gates * n for n in (tokens, inputs, units)))

    def run(
        self, name: str, arguments: Sequence[str], results: Sequence[str], **attributes: object
    ) -> Arrays:
        def merged(name: str) -> jax.Array:
            array = self.operands[name]
            return axes.merge(array, self._groups(name, array.axes), self.sizes)

        groups = {name: self._groups(name, self._result_axes(name)) for name in results}
        types = [
            jax.ShapeDtypeStruct(
                axes.merged_shape(groups[n], self.sizes), self.options.type_of(n, ()).dtype
            )
            for n in results
        ]
        target = f"jaxlstm_{self.implementation}_{self.options.cell.name}_{name}"
        values = extension.ffi_call(target, types)(
            *map(merged, axes.select(self.operands, *arguments)),
            projected=self.options.projected,
            **self.options.attributes(self.operands),
            **attributes,
        )
        pairs = zip(results, values, strict=True)
        return {n: axes.split(value, groups[n], self.sizes) for n, value in pairs}

    def _result_axes(self, name: str) -> Axes:
        """A weight's gradient is summed within each model, except along the axes that it keeps."""
        if name not in WEIGHTS:
            return self.mapped
        return self.models + axes.mapped_axes(axes.select(self.wanted, name).values())

    def _groups(self, name: str, mapped_along: Axes) -> list[Axes]:
        mapped = [(axis,) if axis in mapped_along else () for axis in self.kept]
        return mapped + self.options.layout(name, self.rows)
