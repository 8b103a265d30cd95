"""The fast CUDA kernels beyond the shared suite: each width, two tiles, and long memory."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, assert_equal, check, problem

import jaxlstm
from jaxlstm._runtime import cards

MASKING = ("seq_lengths", "mask", "reset")
F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def use_fast(kernel):
    if f"cuda-fast-{kernel}" not in backends.FAST_CUDA:
        pytest.skip("this card has no clusters")
    return backends.use(f"cuda-fast-{kernel}")


def assert_planned(p, plan):
    reason = jaxlstm.explain(p.x, p.weights, implementation="cuda", **p.options).reason
    assert plan in reason or backends.ON_GPU  # another card would get other plans


# The shared suite has the narrowest of each kernel. Each wider one is here whole, and in part.
WIDTHS = [
    ("block", 128, BF16, "lstm"),
    ("block", 97, F16, "gru"),
    ("block", 64, F32, "gru"),
    ("cluster", 256, F32, "lstm"),
    ("cluster", 161, F32, "gru"),
    ("cluster", 256, BF16, "gru"),
    ("cluster", 512, F16, "lstm"),
    ("cluster", 333, BF16, "gru"),
    ("staged", 256, F32, "gru"),
    ("staged", 512, F32, "lstm"),
    ("staged", 391, F32, "gru"),
    ("staged", 512, BF16, "lstm"),
    ("staged", 713, F16, "gru"),
    ("staged", 777, F16, "gru"),
    ("staged", 1024, BF16, "lstm"),
]
EVERY_WIDTH = {
    (kernel, units, own_type, cell): None
    for kernel, units, dtype, _ in WIDTHS
    for own_type in ([F32] if dtype == F32 else [BF16, F16])
    for cell in ("lstm", "gru")
}


@pytest.mark.parametrize(
    ("kernel", "units", "dtype", "cell"), backends.sample(EVERY_WIDTH, *WIDTHS)
)
@pytest.mark.every_combination
def test_widths(kernel, units, dtype, cell):
    with use_fast(kernel) as backend:
        check(backend, problem(3, 5, 2, units, dtype, ("mask", "reset"), cell=cell))


@pytest.mark.parametrize(
    ("kernel", "cell", "batch", "dtype", "time_major"),
    [
        ("cluster", "lstm", 37, BF16, True),  # the last group's second tile is empty
        ("cluster", "gru", 29, F32, False),
        ("staged", "lstm", 37, F16, False),  # which takes two launches
        ("staged", "gru", 29, BF16, True),
    ],
)
@pytest.mark.every_combination
def test_two_tiles_in_turn(kernel, cell, batch, dtype, time_major, monkeypatch):
    """A group takes two once the card is full, so the emulated card is a small one."""
    monkeypatch.setenv("EMULATOR_MULTIPROCESSORS", "7")
    monkeypatch.setattr(cards, "_find", lambda module: module.find_cards())
    options = {"time_major": time_major, "reverse": time_major, "cell": cell}
    p = problem(7, batch + 1600 * backends.ON_GPU, 2, 35, dtype, MASKING, **options)
    with use_fast(kernel) as backend:
        assert_planned(p, "for each 16 rows")
        first = jax.device_get(p.solve(backend))
        assert_close(first, p.expected(), dtype)
        for order in range(1, 5):
            monkeypatch.setenv("EMULATOR_ORDER", str(order))
            assert_equal(p.solve(backend), first)


@pytest.mark.parametrize(
    ("units", "dtype", "precision", "kernel"),
    [
        (128, BF16, "highest", "fast-block"),
        (129, F16, "default", "fast-cluster"),
        (513, BF16, "default", "fast-staged"),
        (256, F32, "default", "fast-cluster"),
        (512, F32, "default", "fast-staged"),
        (256, F32, "highest", "cluster"),
    ],
)
def test_the_plan_takes_them_where_the_precision_allows(units, dtype, precision, kernel):
    p = problem(2, 3, 2, units, dtype)
    with backends.use("cuda-planned"), jax.default_matmul_precision(precision):
        assert_planned(p, f"the {kernel} kernel")


@pytest.mark.parametrize("options", [{"precision": "highest"}, {"cell_clip": 1.0}], ids=str)
def test_what_they_lack_is_refused(fast_kernel, options):
    p = problem(2, 3, 2, 5)
    with pytest.raises(ValueError, match=r"kernel does not fit this cell and precision"):
        jax.jit(lambda x: fast_kernel.layer(x, p.weights, **options)).lower(p.x)


@pytest.mark.parametrize(
    ("backend", "cell", "dtype"),
    [
        ("cuda-fast-block", "lstm", BF16),
        ("cuda-fast-block", "gru", BF16),
        ("cuda-fast-block", "lstm", F16),
        ("cuda-block", "lstm", BF16),
    ],
    indirect=["backend"],
)
@pytest.mark.every_combination
def test_long_memory(backend, cell, dtype):
    """A forget gate of .999 is 1 in bfloat16, and would then never let the gradient decay."""
    p = problem(400, 1, 1, 3, dtype, cell=cell)
    bias = np.zeros_like(p.weights.bias)
    bias[3:6] = np.log(999)
    zeros = {name: np.zeros_like(w) for name, w in p.weights._asdict().items() if w is not None}
    p.weights = p.weights._replace(**zeros | {"bias": bias})
    p.cotangents = jax.tree.map(np.ones_like, p.cotangents[0]), np.zeros_like(p.cotangents[1])
    check(backend, p)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_small_values_keep_their_digits(dtype):
    """A tanh that is made from an exponential would lose them."""
    p = problem(3, 2, 4, 9, dtype)
    scale = 2.0**-10
    p.x, p.carry = jax.tree.map(lambda a: (a * scale).astype(a.dtype), (p.x, p.carry))
    p.weights = p.weights._replace(bias=np.zeros_like(p.weights.bias))
    with backends.use("cuda-fast-block") as backend:
        check(backend, p)


def test_padding_does_not_meet_an_infinite_state(fast_kernel):
    """The products of absent units are 0 times h, and must not come back as NaN."""
    p = problem(3, 2, 4, 9, BF16)
    p.carry.h[0, 0] = np.inf
    _, y = fast_kernel.run(fast_kernel.layer, *p.args)
    with np.errstate(invalid="ignore"):
        assert_close(y, p.expected()[0][1], BF16)
