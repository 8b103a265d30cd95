"""Where the elementwise kernels run, and where plain JAX is faster."""

from jaxlstm._runtime.dispatch import Request
from jaxlstm._vecmath.types import Options

# Below this many elements, what a kernel saves is less than XLA gains by fusing its neighbours.
LARGE = 1 << 14

# The functions and types that benchmarks/vecmath.py shows to beat XLA beyond noise.
_FASTER = {
    "exp": ("float16", "bfloat16", "float64"),
    "log": ("float16", "bfloat16", "float64"),
    "erf": ("float64",),
    "tanh": (),
    "sigmoid": ("float16", "bfloat16", "float64"),
}


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        return None if name == "simd" else f"it has no {options.function}"

    def loses(_: str) -> str | None:
        wins = options.large and options.dtype.name in _FASTER[options.function]
        return None if wins else "XLA is as fast for this type and size"

    return Request(options.implementation, lacks, loses)
