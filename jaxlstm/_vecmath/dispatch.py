"""Where the elementwise kernels run, and where plain JAX is faster."""

import jax

from jaxlstm._runtime.dispatch import Request, is_symbolic
from jaxlstm._vecmath.types import Options

# Below this many elements, what a kernel saves is less than XLA gains by fusing its neighbours.
_LARGE = 1 << 14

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

    return Request(options.implementation, lacks)


def is_worth_a_call(function: str, x: jax.Array) -> bool:
    """Whether the kernel beats XLA. A symbolic size counts as large."""
    return x.dtype.name in _FASTER[function] and (is_symbolic(x.size) or x.size >= _LARGE)
