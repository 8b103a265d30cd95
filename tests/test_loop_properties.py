"""Drawn loops, against `lax.scan` in float64.

The draws are the same on every run. `make stress` takes thousands of them.
"""

import os
import re

import backends
import drawn_steps
import jax
import loop_routes
import numpy as np
import pytest

import jaxlstm

COUNT = int(os.environ.get("JAXLSTM_LOOPS", 30))

# Float32 keeps about seven digits, and a second derivative of a whole loop about four.
TOLERANCE = 2e-4


def largest_error(actual, expected):
    """A result may be exactly 0, and its rounding errors are then those of the others' terms."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    floor = max(np.abs(e).max() for e in expected) / 100
    errors = [
        np.abs(a - e).max() / max(np.abs(e).max(), floor, 1e-3)
        for a, e in zip(actual, expected, strict=True)
    ]
    return np.max(errors)  # which, unlike `max`, keeps a NaN


def run_plainly(loop, dtype):
    function, args, _ = drawn_steps.transformed(loop, lambda function: function)
    with jax.enable_x64(dtype == np.float64):
        args = jax.tree.map(lambda a: a.astype(dtype), args)
        lowered = jax.jit(function).lower(*args)
        return jax.device_get(lowered.compile({"xla_backend_optimization_level": 0})(*args))


def run_op_by_op(loop):
    """jaxlib 0.10.2 can compile an update of an array wrongly, if the new entries are computed from
    the old. It reads entries that it has just written. Without `jit` it cannot."""
    function, args, _ = drawn_steps.transformed(loop, lambda function: function)
    with jax.enable_x64(True), jax.disable_jit():
        return jax.device_get(function(*jax.tree.map(lambda a: a.astype(np.float64), args)))


@pytest.mark.parametrize("seed", range(COUNT))
@pytest.mark.every_combination
def test_a_drawn_loop(seed, lenient, record_property):
    loop = drawn_steps.Loop(seed)
    route = ["simd-avx512", "simd-avx2", "simd-baseline", "simd-avx2", loop_routes.SPLIT][seed % 5]
    with loop_routes.use(route):
        function, args, order = drawn_steps.transformed(loop, jaxlstm.fuse)
        explained = jaxlstm.explain_loops(function, *args)
        print(route, order, explained, sep="\n")
        lowered = jax.jit(function).lower(*args)
        actual = jax.device_get(lowered.compile()(*args))
        calls = calls_explained = backends.targets(lowered.as_text()).count("simd_loop")
        # Inside `jax.checkpoint`, a loop that cannot run natively is a plain scan again. Only an
        # outer `fuse`, which `explain_loops` assumes, then finds its backward pass.
        if "checkpoint" in order and any(each.implementation == "xla" for each in explained):
            calls_explained = loop_routes.native_calls(jaxlstm.fuse(function), *args)

    assert calls_explained == sum(each.implementation == "simd" for each in explained)
    record_property("native", calls)
    if route != loop_routes.SPLIT and not loop.odds:
        # Only the gradient of a look-up has no instruction. A loop may also have nothing to do, or
        # more axes in a row than a few instructions can walk.
        for each in explained:
            allowed = "`scatter|`dynamic_update_slice|no arithmetic|too many axes"
            assert each.implementation == "simd" or re.search(allowed, each.reason)

    expected = run_plainly(loop, np.float64)
    if not largest_error(actual, expected) < TOLERANCE:
        expected = run_op_by_op(loop)
    if not (error := largest_error(actual, expected)) < TOLERANCE:
        narrow, wide = (run_plainly(loop, dtype) for dtype in (np.float32, np.float64))
        if not largest_error(narrow, wide) < TOLERANCE / 4:
            pytest.skip("`lax.scan` cannot compute this draw in float32 either")
        pytest.fail(f"the largest error is {error}")
