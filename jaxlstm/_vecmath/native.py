"""The FFI call. It takes one device's array, with any leading mapped axes."""

import jax

from jaxlstm._runtime import extension
from jaxlstm._vecmath.types import Options


def forward(implementation: str, options: Options, x: jax.Array) -> jax.Array:
    target = f"jaxlstm_{implementation}_{options.function}_forward"
    return extension.ffi_call(target, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
