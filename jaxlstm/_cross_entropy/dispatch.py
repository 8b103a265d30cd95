"""What each implementation of cross-entropy lacks, and where plain JAX is faster."""

import functools

from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime import axes, dispatch
from jaxlstm._runtime.dispatch import Request, lacks_type, rows_are_too_small
from jaxlstm._runtime.trials.types import Case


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
        simd_loses=lambda operands, _: rows_are_too_small(operands, "classes"),
        cuda_case=functools.partial(_cuda_case, options),
        is_training=lambda operands, _: "dloss" in operands,
    )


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
