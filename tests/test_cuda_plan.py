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
        ("H100", 1, 64, 128, 2, "block", "fast-block"),
        ("H100", 1000, 64, 16, 4, "block", "fast-block"),
        ("H100", 1, 64, 129, 2, "cluster", "fast-cluster"),
        ("H100", 1, 64, 128, 4, "cluster", "fast-cluster"),
        ("H100", 2, 16, 512, 2, "cluster", "fast-cluster"),
        ("H100", 1, 256, 512, 2, "cooperative", "fast-cluster"),
        ("H100", 1, 16, 768, 2, "cooperative", "fast-staged"),
        ("H100", 2, 64, 1024, 2, "cooperative", "fast-staged"),
        ("H100", 1, 16, 1536, 2, "cooperative", "cooperative"),
        ("H100", 1, 256, 1024, 2, "step", "fast-staged"),
        ("H100", 1, 16, 2048, 2, "step", "step"),
        ("H100", 1, 16, 257, 4, "cluster", "cluster"),
        ("H100", 1, 16, 1024, 4, "step", "step"),
        ("H100 in a graph", 1, 16, 768, 2, "step", "step"),
        ("H100 slice", 1, 16, 512, 2, "step", "step"),
        ("RTX 5090", 1, 16, 256, 2, "cooperative", "fast-cluster"),
        ("RTX 5090", 1, 16, 512, 2, "cooperative", "fast-staged"),
        ("A100", 1, 64, 112, 2, "block", "fast-block"),
        ("A100", 1, 64, 256, 2, "cooperative", "fast-staged"),
        ("L4", 1, 16, 128, 2, "cooperative", "fast-block"),
    ],
)
@pytest.mark.every_combination
def test_choice(module, card, models, batch, units, itemsize, general, fast):
    plans = (plan_for(module, card, models, batch, units, itemsize, own) for own in (False, True))
    assert [plan.kernel for plan in plans] == [general, fast]


def test_clusters_are_counted_and_not_multiprocessors(module):
    """Eight clusters of 16 would fit in 132 multiprocessors, but only seven fit in an H100."""
    assert [plan_for(module, "H100", 1, batch, 512, 2, True).rows for batch in (56, 64)] == [8, 16]


def test_the_fast_kernels_leave_too_many_positions_to_the_general_ones(module):
    assert plan_for(module, "H100", 1, 2**16, 16, 2, True, steps=2**16).kernel == "block"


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
