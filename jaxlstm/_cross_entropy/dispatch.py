"""What each implementation of cross-entropy lacks, and where plain JAX is faster."""

from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime.dispatch import Request, lacks_type, rows_are_too_small


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        return "it has no cross-entropy" if name == "onednn" else lacks_type(name, options.dtype)

    return Request(
        options.implementation, lacks, lambda operands, _: rows_are_too_small(operands, "classes")
    )
