"""The CPU kernels with many threads, and with many callers on one pool."""

import concurrent.futures
import sys

import backends
import jax
import numpy as np
import pytest
from oracle import assert_close, assert_equal, check, problem
from processes import python

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU")
MASKING = ("seq_lengths", "mask", "reset")
SIMD = backends.Backend("simd")
# The first is divided by row and the second by unit; the third has more threads than panels.
SIZES = [(11, 70, 19, 67), (4, 9, 33, 290), (3, 45, 5, 259)]


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_a_larger_pool(threads):
    """XLA's pool has at least a thread for each device."""
    python(__file__, threads)


@pytest.mark.parametrize("sizes", SIZES[:2], ids=str)
def test_callers_that_share_the_pool(sizes):
    p = problem(*sizes, masking=MASKING)

    def function(x):
        outputs, pull_back = jax.vjp(lambda *a: SIMD.layer(*a, **p.options), x, *p.args[1:])
        return outputs, pull_back(p.cotangents)

    compiled = jax.jit(function)
    expected = compiled(p.x)
    assert_close(expected, p.expected())
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: jax.device_get(compiled(p.x)), range(32)):
            assert_equal(result, expected)
    on_each_device = jax.pmap(function)(np.stack([p.x] * jax.device_count()))
    assert_close(jax.tree.map(lambda a: np.asarray(a)[-1], on_each_device), expected)


@pytest.mark.parametrize("sizes", [(9, 70, 19, 290), (2, 1300, 70, 75)], ids=str)
def test_weight_gradients_of_many_tokens(sizes):
    """The first takes two of the deepest chunks. A step of the second is deeper than a band."""
    check(SIMD, problem(*sizes))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
    for sizes in SIZES:
        check(SIMD, problem(*sizes, masking=MASKING))
