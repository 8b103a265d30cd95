"""Joins the passes into one differentiable function. Every implementation has these two:

- The forward pass takes `Operands`, and returns `Options.outputs`. If they are asked for, it
  also returns the residuals, gates and old_memory, and y.
- The backward pass takes `Operands`, the residuals, y, and the cotangents dy, final_dmemory and
  final_dh. It returns the gradients that are wanted, each under the name of its operand.

`simd` also has a pass for tangents, which takes what `tangents.push_forward` does.

oneDNN's workspace is opaque, and cannot be mapped or sharded. So it has no residuals, and its
backward pass runs the forward pass again.
"""

from collections.abc import Callable

from jaxlstm._recurrence import cpu, cuda, dispatch, plain, scanned, tangents
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes, sharding
from jaxlstm._runtime.axes import Arrays, Types, Values
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.op import Op

_RESIDUALS = ("gates", "old_memory", "y")
_COTANGENTS = {"y": "dy", "final_memory": "final_dmemory", "final_h": "final_dh"}


def run_both(options: Options, call: Operands) -> Values:
    """The usual route: the forward pass, whose gradient is the backward pass."""
    return axes.values(_RECURRENCE(options, options.named(call.present())))


def run_forward(options: Options, call: Operands) -> Values:
    """The forward pass alone. Any derivative of it is that of the definition."""
    outputs, _ = forward(options, options.named(call.present()), wanted={})
    return axes.values(outputs)


def forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    """Returns the outputs, and all that `backward` needs besides their cotangents."""
    if wanted:
        operands = options.widened(operands)
    saves = wanted and options.implementation != "onednn"
    names = (*options.outputs, *_RESIDUALS) if saves else options.outputs
    mapped = axes.mapped_axes(operands.values())
    results = _FORWARD(options, operands, {name: options.type_of(name, mapped) for name in names})
    saved = axes.select(results, *_RESIDUALS) if saves else {}
    return axes.select(results, *options.outputs), operands | saved


def backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    renamed = {_COTANGENTS[name]: array for name, array in cotangents.items()}
    if not options.return_sequences:
        dy = options.type_of("dy", axes.mapped_axes(renamed.values()))
        renamed |= sharding.zeros(saved, {"dy": dy})
    return _BACKWARD(options, saved | renamed, wanted)


def push_forward(options: Options, saved: Arrays, given: Arrays) -> Arrays:
    """The tangents of the outputs, from those that are given of the operands."""
    arrays = saved | {f"d{name}": tangent for name, tangent in options.widened(given).items()}
    mapped = axes.mapped_axes(arrays.values())
    types = {name: options.type_of(name, mapped) for name in options.outputs}
    return _TANGENTS(options, arrays, types)


def _plain_tangents(options: Options, operands: Arrays, _: Types) -> Arrays:
    return tangents.push_forward(options, plain.with_residuals(options, operands))


def _native_forward(name: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    if name == "cuda":
        return cuda.forward(options, options.widened(operands), results)
    return cpu.forward(name, options, operands, results)


def _native_backward(name: str, options: Options, operands: Arrays, wanted: Types) -> Arrays:
    if name == "cuda":
        return cuda.backward(options, operands, wanted)
    return cpu.backward(name, options, operands, wanted)


def _pass(
    name: str,
    in_plain_jax: Callable[[Options, Arrays, Types, bool], Arrays],
    native: Callable[[str, Options, Arrays, Types], Arrays],
) -> NativeFunction:
    """Plain JAX takes the lean loop off the CPU, and wherever `cuda.force` asks for it."""

    def usual(options: Options, operands: Arrays, results: Types) -> Arrays:
        return in_plain_jax(options, operands, results, options.cuda_kernel == cuda.LEAN_LOOP)

    def lean(options: Options, operands: Arrays, results: Types) -> Arrays:
        return in_plain_jax(options, operands, results, True)

    return NativeFunction(
        name, dispatch.request, usual, native, plain_off_cpu=lean, fused=scanned.fused
    )


_FORWARD = _pass("recurrence_forward", plain.forward, _native_forward)
_BACKWARD = _pass("recurrence_backward", plain.backward, _native_backward)
_TANGENTS = NativeFunction(
    "recurrence_tangents", dispatch.tangents_request, _plain_tangents, cpu.tangents
)
_RECURRENCE = Op("recurrence", forward, backward, push_forward)
