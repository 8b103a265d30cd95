"""Faults planted in the emulator, to show that the tests would notice them in a kernel."""

import backends
import jax.numpy as jnp
import pytest
from oracle import check, problem

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")

WRONG, TRAPPED = "Not equal to tolerance", "the kernel trapped"
FAULTS = [
    *((label, "barrier", f"{WRONG}|emulator") for label in backends.CUDA),
    *(
        (label, "overrun", "a write outside shared memory")
        for label in ("cuda-step", "cuda-fast-block")
    ),
    ("cuda-cluster", "cluster-barrier", "a block that is not running"),
    ("cuda-cooperative", "counter", WRONG),
    ("cuda-cooperative", "lost-arrival", TRAPPED),
    ("cuda-fast-cluster", "warp-barrier", WRONG),
    ("cuda-fast-cluster", "cluster-barrier", "an mbarrier was used before it was initialised"),
    ("cuda-fast-cluster", "mbarrier", "two arrivals in one phase|more bytes than it expects"),
    ("cuda-fast-cluster", "parity", "two arrivals in one phase|more bytes than it expects|trapped"),
    ("cuda-fast-cluster", "byte-count", "more bytes than it expects"),
    ("cuda-fast-cluster", "lost-store", TRAPPED),
    ("cuda-fast-staged", "counter", WRONG),
    ("cuda-fast-staged", "lost-arrival", TRAPPED),
]


@pytest.mark.parametrize(("backend", "fault", "message"), FAULTS, indirect=["backend"])
@pytest.mark.every_combination
def test_a_fault_is_caught_and_the_next_call_works(backend, fault, message, monkeypatch):
    p = problem(5, 8, 3, 53, jnp.bfloat16)
    with monkeypatch.context() as planted:
        planted.setenv("EMULATOR_FAULT", fault)
        for order in "0", "1":
            planted.setenv("EMULATOR_ORDER", order)
            with pytest.raises(Exception, match=message):
                check(backend, p)
    check(backend, p)
