"""Makes the native call differentiable. Given its result, derivatives are cheap in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlstm import _sharding
from jaxlstm._kernel import Kernel
from jaxlstm._vecmath import dispatch, native, reference
from jaxlstm._vecmath.types import Options


@functools.cache
def native_function(options: Options) -> Callable[[jax.Array], jax.Array]:
    axes, request = [_sharding.batch_axes(options.rank)], dispatch.request(options)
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
