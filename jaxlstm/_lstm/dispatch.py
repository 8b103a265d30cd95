"""What each implementation of the LSTM lacks, and where plain JAX is faster."""

from typing import Any

from jaxlstm._lstm import cuda
from jaxlstm._lstm.types import Operands, Options
from jaxlstm._runtime import extension
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import Explanation, Request, lacks_type, typical_sizes


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if not isinstance(options.precision, tuple):
            return f"it cannot follow the dot algorithm in `precision`, {options.precision}"
        missing = ["weights.projection"] if options.projected else []
        if name == "onednn":
            missing += [*options.masking, *options.cell.extras]
        if missing:
            return "it does not support " + " or ".join(f"`{option}`" for option in missing)
        return lacks_type(name, options.dtype)

    return Request(options.implementation, lacks, _simd_loses)


def explain(options: Options, call: Operands, platform: str) -> Explanation:
    """The choice, with a native implementation's own account of what it will run."""
    operands = options.named(call.present())
    choice = request(options).choose(platform, operands)
    if choice.implementation == "xla":
        return choice
    module: Any = extension.load(choice.implementation).module
    is_cuda = choice.implementation == "cuda"
    detail = cuda.describe(options, operands) if is_cuda else module.describe()
    return Explanation(choice.implementation, f"{choice.reason} ({detail})")


def _simd_loses(operands: Arrays, results: Types) -> str | None:
    if typical_sizes(operands)["time"] == 1:
        return "one step is too little to repay packing the weights for simd"
    return None
