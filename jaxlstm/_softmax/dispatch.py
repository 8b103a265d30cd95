"""What each implementation of softmax lacks, and where plain JAX is faster."""

import functools

from jaxlstm._runtime import axes, dispatch
from jaxlstm._runtime.dispatch import Request, lacks_type, rows_are_too_small
from jaxlstm._runtime.trials.types import Case
from jaxlstm._softmax.types import Options


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if name == "onednn" and options.masked:
            return "it does not support `where` or `lengths`"
        return lacks_type(name, options.x_dtype, options.y_dtype)

    return Request(
        options.implementation,
        lacks,
        simd_loses=lambda operands, _: rows_are_too_small(operands, "classes"),
        cuda_case=functools.partial(_cuda_case, options),
        is_training=lambda operands, _: "dy" in operands,
    )


def _cuda_case(options: Options, operands: axes.Arrays) -> Case | str:
    sizes, inner = dispatch.typical_sizes(operands), options.axes_of("x")[options.axis + 1 :]
    has_trait = {
        "masked": options.masked,
        "scaled": options.scaled,
        f"to={options.y_dtype.name}": options.y_dtype != options.x_dtype,
    }
    whole = Case(
        "log_softmax" if options.log else "softmax",
        options.x_dtype.name,
        rows=axes.count(sizes.keys() - {"classes", *inner}, sizes),
        width=sizes["classes"],
        columns=axes.count(inner, sizes),
        traits=tuple(filter(has_trait.get, has_trait)),
    )
    return dispatch.case_of_rows(whole)
