"""The FFI call. It takes one device's array, with any leading mapped axes."""

import jax

from jaxlstm._vecmath.types import Options


def forward(implementation: str, options: Options, x: jax.Array) -> tuple[jax.Array]:
    target = f"jaxlstm_{implementation}_{options.function}_forward"
    y = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((x.size,), x.dtype))(x.ravel())
    return (y.reshape(x.shape),)
