"""The ways in which a fused loop can run, for tests."""

import contextlib
from unittest import mock

import backends
import jax

from jaxlstm._loops import choice, costs

SPLIT = "split"  # what a GPU or a TPU runs


@contextlib.contextmanager
def use(route):
    """`route` is `SPLIT`, or a variant of `simd`. "auto" then takes it however small a loop is."""
    with contextlib.ExitStack() as stack:
        if route == SPLIT:
            real = choice.choose
            stack.enter_context(
                mock.patch.object(choice, "choose", lambda held, *_: real(held, "cuda"))
            )
        else:
            stack.enter_context(backends.use(route))
        stack.enter_context(mock.patch.object(costs, "why_native_loses", return_value=None))
        stack.callback(choice._for_cpu.cache_clear)
        choice._for_cpu.cache_clear()
        yield


def native_calls(function, *args):
    return backends.targets(jax.jit(function).lower(*args).as_text()).count("simd_loop")
