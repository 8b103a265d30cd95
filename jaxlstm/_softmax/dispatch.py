"""What each implementation of softmax lacks, and where plain JAX is faster."""

from jaxlstm._runtime.dispatch import Request, lacks_type, rows_are_too_small
from jaxlstm._softmax.types import Options


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if name == "onednn" and options.masked:
            return "it does not support `where` or `lengths`"
        return lacks_type(name, options.x_dtype, options.y_dtype)

    return Request(
        options.implementation, lacks, lambda operands, _: rows_are_too_small(operands, "classes")
    )
