"""What each implementation of a recurrent layer lacks, and where plain JAX is faster."""

from typing import Any

from jaxlstm._recurrence import cpu, cuda
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import Explanation, Request, lacks_type, typical_sizes

_MATRICES = "kernel", "recurrent_kernel", "projection"

# simd packs the weights at every call. The limits below are where `short_calls` and `tiny` in
# benchmarks/idioms.py show that it falls behind plain JAX.
_SMALL_WEIGHTS = 1 << 14  # elements: fewer are packed in no time
_CACHED_WEIGHTS = 1 << 20  # elements: more are packed at the speed of memory


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if not isinstance(options.precision, tuple):
            return f"it cannot follow the dot algorithm in `precision`, {options.precision}"
        cell, missing = options.cell, []
        if options.projected and name != "simd":
            missing += ["weights.projection"]
        if name == "onednn":
            missing += options.masking
        if name == "onednn" or cell.name is None:
            missing += cell.extras
        if missing:
            return "it does not support " + " or ".join(f"`{option}`" for option in missing)
        if name == "onednn" and cell.name != "lstm":
            return f"it has only the LSTM, and no {cell.name}"
        return lacks_type(name, options.dtype)

    return Request(options.implementation, lacks, _simd_loses)


def may_be_native(options: Options, call: Operands) -> bool:
    """Whether the call may run native code on any platform. Raises if a named one is refused."""
    return request(options).may_be_native() and not _is_one_step(options, call)


def _is_one_step(options: Options, call: Operands) -> bool:
    """`auto` leaves a single step, and its derivatives, to JAX on every platform."""
    return options.implementation == "auto" and call.x.shape[options.time_axis] == 1


def explain(options: Options, call: Operands, platform: str) -> Explanation:
    """The choice, with a native implementation's own account of what it will run."""
    operands = options.named(call.present())
    choice = request(options).choose(platform, operands)
    if choice.implementation != "xla" and _is_one_step(options, call):
        return Explanation("xla", "one step is too little to repay a native call")
    if choice.implementation == "xla":
        return choice
    module: Any = extension.load(choice.implementation).module
    is_cuda = choice.implementation == "cuda"
    detail = cuda.describe(options, operands) if is_cuda else module.describe()
    return Explanation(choice.implementation, f"{choice.reason} ({detail})")


def _simd_loses(operands: Arrays, results: Types) -> str | None:
    sizes = typical_sizes(operands)
    models = cpu.model_axes(operands, {})
    rows = axes.count((a for a in sizes if axes.is_batch_or_mapped(a) and a not in models), sizes)
    steps, units = sizes["time"], sizes["units"]
    weights = sum(
        axes.count(own.axes[-2:], sizes) for own in axes.select(operands, *_MATRICES).values()
    )
    if weights >= _SMALL_WEIGHTS:
        fewest = 128 if steps <= 2 else 32 if weights > _CACHED_WEIGHTS else 16
        if steps * rows < fewest:
            return f"{steps} steps of {rows} row(s) do not repay packing the weights for simd"
    # simd fills a vector with units, and XLA with rows. XLA also compiles the smallest loops whole.
    is_inference = not axes.select(operands, "gates") and not axes.select(results, "gates")
    if units <= 2 or (is_inference and rows * units <= 4):
        return f"{units} unit(s) would leave most of simd's lanes idle"
    gradients = axes.select(results, *_MATRICES).values()
    every_model = set(cpu.model_axes(operands, results))
    if any(not every_model <= set(gradient.axes) for gradient in gradients):
        return "simd would form the gradient of a shared kernel once for each mapped call"
    return None
