"""What each implementation of the LSTM lacks, and where plain JAX is faster."""

from typing import Any

from jaxlstm._lstm import cuda
from jaxlstm._lstm.types import Operands, Options
from jaxlstm._runtime import extension
from jaxlstm._runtime.dispatch import Explanation, Request, lacks_type


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if not isinstance(options.precision, tuple):
            return f"it cannot follow the dot algorithm in `precision`, {options.precision}"
        missing = ["weights.projection"] * options.projected
        if name == "onednn":
            missing += [*options.masking, *options.cell.extras]
        if missing:
            return "it does not support " + " or ".join(f"`{option}`" for option in missing)
        return lacks_type(name, options.dtype)

    def loses(name: str) -> str | None:
        if name == "simd" and options.single_step:
            return "one step is too little to repay packing the weights for simd"
        return None

    return Request(options.implementation, lacks, loses)


def explain(options: Options, call: Operands, platform: str) -> Explanation:
    """The choice, with a native implementation's own account of what it will run."""
    choice = request(options).choose(platform)
    if choice.implementation == "xla":
        return choice
    module: Any = extension.load(choice.implementation).module
    detail = cuda.describe(options, call) if choice.implementation == "cuda" else module.describe()
    return Explanation(choice.implementation, f"{choice.reason} ({detail})")
