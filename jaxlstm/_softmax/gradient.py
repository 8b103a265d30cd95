"""Joins the native calls into one differentiable function, which saves its output."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlstm._runtime.kernel import Kernel
from jaxlstm._softmax import dispatch, native, reference
from jaxlstm._softmax.types import Options


@functools.cache
def native_softmax(options: Options) -> Callable[..., jax.Array]:
    kernel = functools.partial(Kernel.build, dispatch.request(options), options)
    operands = options.operand_axes()
    like_x = operands[:1]
    forward = kernel("softmax_forward", reference.forward, native.forward, operands, like_x)
    backward = kernel(
        "softmax_backward", reference.backward, native.backward, like_x + operands, like_x
    )

    @jax.custom_vjp
    def softmax(*args: jax.Array) -> jax.Array:
        return forward(*args)[0]

    def save(x: jax.Array, *rest: jax.Array) -> tuple[jax.Array, Any]:
        (y,) = forward(x, *rest)
        return y, (y, x if options.scale_is_traced else None, *rest)

    def pull_back(saved: Any, dy: jax.Array) -> tuple[Any, ...]:
        y, x, scale, *mask = saved
        dscale = None
        if options.scale_is_traced:
            # From x, because a sum over the rounded dx would cancel away most of its digits.
            (dscale,) = jax.vjp(lambda s: reference.forward(options, x, s, *mask), scale)[1]((dy,))
        return *backward(y, dy, scale, *mask), dscale, *(None for _ in mask)

    softmax.defvjp(save, pull_back)
    return softmax
