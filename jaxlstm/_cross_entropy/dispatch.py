"""What each implementation of cross-entropy lacks, and where plain JAX is faster."""

import functools

from jaxlstm._cross_entropy import layout
from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime import axes, dispatch
from jaxlstm._runtime.dispatch import Request, lacks_type, rows_are_too_small
from jaxlstm._runtime.trials.types import Case

# `simd` packs the kernel at every call. XLA multiplies a few rows by it where it lies.
_MOST_ROWS_UNPACKED, _CACHED_KERNEL = 4, 1 << 17


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if name == "onednn":
            return "it has no cross-entropy"
        if name == "cuda" and options.has_dense_targets:
            return "it has neither soft targets nor smoothing with class weights"
        return lacks_type(name, options.dtype)

    return Request(
        options.implementation,
        lacks,
        simd_loses=_simd_loses,
        cuda_case=functools.partial(_cuda_case, options),
        is_training=lambda operands, _: "dloss" in operands,
    )


def _simd_loses(operands: axes.Arrays, results: axes.Types) -> str | None:
    if "kernel" not in operands and layout.sharing(operands, results, "logits"):
        operands = axes.select(operands, "logits")  # since the kernels see those only once
    return rows_are_too_small(operands, "classes")


def should_fuse(options: Options, operands: axes.Arrays, results: axes.Types) -> bool:
    """Whether `simd` runs an output layer as one kernel, rather than between XLA's products."""
    if "class_weights" in results:  # the kernel has no gradient of those
        return False
    if options.implementation != "auto":
        return True
    if layout.sharing_a_product(operands, results):  # it would form that for each example
        return False
    sizes, models = dispatch.typical_sizes(operands), layout.mapped_in(operands, results, "kernel")
    rows = axes.count((a for a in sizes if axes.is_batch_or_mapped(a) and a not in models), sizes)
    if rows == 1 and "kernel" in results:  # XLA forms that gradient as it adds it up or applies it
        return False
    return rows > _MOST_ROWS_UNPACKED or sizes["inputs"] * sizes["classes"] <= _CACHED_KERNEL


def _cuda_case(options: Options, operands: axes.Arrays) -> Case | str:
    """In a linear cross-entropy the kernels see one chunk of logits, so that is what is tried."""
    if options.axis != -1:
        return "the kernels would need a transposed copy of the logits"
    sizes = dispatch.typical_sizes(operands)
    rows = axes.count(filter(axes.is_batch_or_mapped, sizes), sizes)
    if "kernel" in operands:
        rows = min(rows, options.most_rows(rows, sizes["classes"]))
    whole = Case(
        "cross_entropy",
        options.dtype.name,
        rows=rows,
        width=sizes["classes"],
        traits=("smoothed",) if options.smoothing else (),
    )
    return dispatch.case_of_rows(whole)
