"""The choice of CUDA kernel, from sizes and a card's properties alone."""

import itertools

import backends
import cuda_emulator
import pytest

from jaxlstm._runtime import extension

CARDS = {
    "H100": (90, 132, 227 << 10, 16, True),
    "H100 in a graph": (90, 132, 227 << 10, 16, False),
    "H100 slice": (90, 16, 227 << 10, 8, True),
    "RTX 5090": (120, 170, 99 << 10, 8, True),
    "A100": (80, 108, 163 << 10, 1, True),
    "L4": (89, 58, 99 << 10, 1, True),
}


@pytest.fixture(scope="module")
def module():
    return extension.load("cuda").module if backends.ON_GPU else cuda_emulator.load()


def plan_for(module, card, models, batch, units, itemsize, fast, gates=4, steps=100, forced=-1):
    device = module.Device(*CARDS[card])
    return module.plan(models, batch, steps, units, gates, itemsize, fast, device, forced)


@pytest.mark.parametrize(
    ("card", "models", "batch", "units", "itemsize", "general", "fast"),
    [
        ("H100", 1, 64, 64, 2, "block", "fast-block"),
        ("H100", 1, 64, 128, 2, "cluster", "fast-block"),
        ("H100", 10, 64, 16, 4, "block", "fast-block"),
        ("H100", 1000, 64, 16, 4, "step", "fast-block"),  # step's taller tiles fill its blocks
        ("H100", 1, 64, 129, 2, "cluster", "fast-cluster"),
        ("H100", 1, 64, 128, 4, "cluster", "fast-cluster"),
        ("H100", 2, 16, 512, 2, "cluster", "fast-cluster"),
        ("H100", 1, 256, 512, 2, "cooperative", "fast-cluster"),
        ("H100", 1, 16, 768, 2, "cooperative", "fast-staged"),
        ("H100", 2, 64, 1024, 2, "cooperative", "fast-staged"),
        ("H100", 1, 16, 1536, 2, "cooperative", "cooperative"),
        ("H100", 1, 256, 1024, 2, "step", "fast-staged"),
        ("H100", 1, 16, 2048, 2, "step", "step"),
        ("H100", 1, 16, 257, 4, "cooperative", "fast-staged"),
        ("H100", 1, 16, 1024, 4, "step", "step"),
        ("H100 in a graph", 1, 16, 768, 2, "step", "step"),
        ("H100 slice", 1, 16, 512, 2, "step", "step"),
        ("RTX 5090", 1, 16, 256, 2, "cooperative", "fast-cluster"),
        ("RTX 5090", 1, 16, 512, 2, "cooperative", "fast-staged"),
        ("A100", 1, 64, 112, 2, "cooperative", "fast-block"),
        ("A100", 1, 64, 256, 2, "cooperative", "fast-staged"),
        ("L4", 1, 16, 128, 2, "cooperative", "fast-block"),
    ],
)
@pytest.mark.every_combination
def test_choice(module, card, models, batch, units, itemsize, general, fast):
    plans = (
        plan_for(module, card, models, batch, units, itemsize, is_fast) for is_fast in (False, True)
    )
    assert [plan.kernel for plan in plans] == [general, fast]


@pytest.mark.parametrize("gates", [3, 4])
def test_float32_gets_a_fast_kernel_up_to_512_units(module, gates):
    staged = module.kernels.index("fast-staged")
    assert all(
        plan_for(module, "H100", 1, 64, h, 4, True, gates, forced=staged) for h in range(1, 513)
    )
    for batch, units in itertools.product([1, 16, 64, 256], [64, 128, 256, 384, 512]):
        assert plan_for(module, "H100", 1, batch, units, 4, True, gates).kernel.startswith("fast")


def test_each_kernel_is_the_fastest_somewhere_and_the_fastest_is_chosen(module):
    chosen = set()
    sizes = [1, 8], [1, 16, 64, 256, 4096], [32, 128, 256, 512, 1024, 2048], [2, 4], [False, True]
    for card, *call in itertools.product(CARDS, *sizes):
        best = plan_for(module, card, *call)
        forced = (plan_for(module, card, *call, forced=i) for i in range(len(module.kernels)))
        rivals = [plan for plan in forced if plan]
        if best.kernel == "fast-block":  # beside which the workspace has no room for these
            rivals = [plan for plan in rivals if plan.kernel not in ("fast-cluster", "fast-staged")]
        assert best.microseconds == min(plan.microseconds for plan in rivals)
        chosen.add(best.kernel)
    assert chosen == set(module.kernels)


def test_the_model_counts_launches_and_memory(module):
    def staged(steps):
        return plan_for(module, "H100", 1, 4096, 1024, 2, True, steps=steps, forced=index)

    index = module.kernels.index("fast-staged")
    assert staged(2).launches == 128
    assert staged(2).microseconds > staged(1000).microseconds + 128 * 2  # a launch takes over 2 µs
    floor = 2**16 * 64 * 44 / 3e6  # the bytes that docs/cuda-kernels.md counts, at 3 TB/s
    for index, name in enumerate(module.kernels):
        if plan := plan_for(module, "H100", 1, 2**16, 64, 2, True, forced=index):
            assert min(plan.microseconds, plan.lean_loop_microseconds) >= floor, name


def test_clusters_are_counted_and_not_multiprocessors(module):
    """Eight clusters of 16 would fit in 132 multiprocessors, but only seven fit in an H100."""
    assert [plan_for(module, "H100", 1, batch, 512, 2, True).rows for batch in (56, 64)] == [8, 16]


def test_the_fast_kernels_leave_too_many_positions_to_the_general_ones(module):
    plans = (plan_for(module, "H100", 1, 2**16, 64, 2, True, steps=n) for n in (2**13, 2**16))
    assert [plan.kernel for plan in plans] == ["fast-block", "block"]


@pytest.mark.parametrize("card", CARDS)
def test_every_plan_covers_the_units_and_fits_the_card(module, card):
    _, multiprocessors, shared_bytes, cluster, cooperative = CARDS[card]
    sizes = (
        [1, 2, 7],
        [1, 8, 9, 65, 5000],
        [*range(1, 2100, 13), 2**18],
        [2, 4],
        [False, True],
        [3, 4],
    )
    for models, batch, units, itemsize, fast, gates in itertools.product(*sizes):
        plan = plan_for(module, card, models, batch, units, itemsize, fast, gates)
        assert plan.blocks * plan.units >= units
        assert plan.units * plan.rows <= 1024
        assert "cluster" not in plan.kernel or plan.blocks <= cluster
        assert plan.kernel not in ("cooperative", "fast-staged") or cooperative
        assert plan.groups * plan.blocks <= multiprocessors
        if plan.kernel.startswith("fast"):
            assert fast
            assert plan.blocks * plan.units <= plan.width
        elif plan.kernel != "step":
            assert gates * plan.units * units * itemsize < shared_bytes
        if plan.kernel == "cooperative":
            assert models * -(-batch // plan.rows) <= plan.groups


def test_a_forced_kernel_runs_or_is_refused(module):
    for index, name in enumerate(module.kernels):
        assert plan_for(module, "H100", 1, 4, 40, 2, True, forced=index).kernel == name
        too_wide = plan_for(module, "H100", 1, 4, 4000, 2, True, forced=index)
        assert (too_wide is None) == (name != "step")
    with pytest.raises(ValueError, match="H must be from 1 to 262144"):
        plan_for(module, "H100", 1, 1, 2**18 + 1, 2, True)
