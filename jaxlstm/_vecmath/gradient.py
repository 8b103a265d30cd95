"""Makes the native call differentiable. Given its result, derivatives are cheap in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlstm._runtime import sharding
from jaxlstm._runtime.kernel import Kernel
from jaxlstm._vecmath import dispatch, native, reference
from jaxlstm._vecmath.types import Options


@functools.cache
def native_function(options: Options) -> Callable[[jax.Array], jax.Array]:
    axes, request = [sharding.batch_axes(options.rank)], dispatch.request(options)
    kernel = Kernel.build(
        request, options, options.function, reference.forward, native.forward, axes, axes
    )

    @jax.custom_jvp
    def function(x: jax.Array) -> jax.Array:
        return kernel(x)[0]

    @function.defjvp
    def differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        y = function(*primals)
        return y, reference.tangent(options, primals[0], y, tangents[0])

    return function
