"""Joins the native calls into one differentiable function, which saves only the log-sum-exp."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlstm._cross_entropy import dispatch, native, reference
from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime.kernel import Kernel


@functools.cache
def native_cross_entropy(options: Options) -> Callable[..., jax.Array]:
    kernel = functools.partial(Kernel.build, dispatch.request(options), options)
    logits, row, saved = options.axes("classes"), options.axes(), options.axes("parts")
    forward = kernel(
        "cross_entropy_forward", reference.forward, native.forward, [logits, row], [row, saved]
    )
    backward = kernel(
        "cross_entropy_backward",
        reference.backward,
        native.backward,
        [logits, row, saved, row],
        [logits],
    )

    @jax.custom_vjp
    def cross_entropy(*args: jax.Array) -> jax.Array:
        return forward(*args)[0]

    def save(*args: jax.Array) -> tuple[jax.Array, Any]:
        loss, log_sum_exp = forward(*args)
        return loss, (*args, log_sum_exp)

    cross_entropy.defvjp(save, lambda saved, dloss: (*backward(*saved, dloss), None))
    return cross_entropy
