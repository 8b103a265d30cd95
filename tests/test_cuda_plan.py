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
    "A100": (80, 108, 163 << 10, 1, True),
    "L4": (89, 58, 99 << 10, 1, True),
}


@pytest.fixture(scope="module")
def module():
    return extension.load("cuda").module if backends.ON_GPU else cuda_emulator.load()


@pytest.mark.parametrize(
    ("card", "models", "batch", "units", "itemsize", "kernel"),
    [
        ("H100", 1, 64, 128, 2, "block"),
        ("H100", 1000, 64, 16, 4, "block"),
        ("H100", 1, 64, 129, 2, "cluster"),
        ("H100", 1, 64, 128, 4, "cluster"),
        ("H100", 2, 16, 512, 2, "cluster"),
        ("H100", 1, 256, 512, 2, "cooperative"),
        ("H100", 1, 16, 768, 2, "cooperative"),
        ("H100", 2, 64, 1024, 2, "cooperative"),
        ("H100", 1, 16, 1536, 2, "cooperative"),
        ("H100", 1, 256, 1024, 2, "step"),
        ("H100", 1, 16, 2048, 2, "step"),
        ("H100", 1, 16, 1024, 4, "step"),
        ("H100 in a graph", 1, 16, 768, 2, "step"),
        ("H100 slice", 1, 16, 512, 2, "step"),
        ("A100", 1, 64, 112, 2, "block"),
        ("A100", 1, 64, 256, 2, "cooperative"),
        ("L4", 1, 16, 128, 2, "cooperative"),
    ],
)
def test_choice(module, card, models, batch, units, itemsize, kernel):
    device = module.Device(*CARDS[card])
    assert module.plan(models, batch, units, 4, itemsize, device, -1).kernel == kernel


@pytest.mark.parametrize("card", CARDS)
def test_every_plan_covers_the_units_and_fits_the_card(module, card):
    _, multiprocessors, shared_bytes, cluster, cooperative = CARDS[card]
    device = module.Device(*CARDS[card])
    sizes = [1, 2, 7], [1, 8, 9, 65, 5000], [*range(1, 2100, 13), 2**18], [3, 4], [2, 4]
    for models, batch, units, gates, itemsize in itertools.product(*sizes):
        plan = module.plan(models, batch, units, gates, itemsize, device, -1)
        assert plan.blocks * plan.units >= units
        assert plan.units * plan.rows <= 1024
        assert plan.kernel == "step" or gates * plan.units * units * itemsize < shared_bytes
        assert plan.kernel != "cluster" or plan.blocks <= cluster
        if plan.kernel == "cooperative":
            assert cooperative
            assert models * -(-batch // plan.rows) * plan.blocks <= multiprocessors


def test_a_forced_kernel_runs_or_is_refused(module):
    h100 = module.Device(*CARDS["H100"])
    for index, name in enumerate(module.kernels):
        assert module.plan(1, 4, 40, 4, 2, h100, index).kernel == name
        assert (module.plan(1, 4, 4000, 4, 2, h100, index) is None) == (name != "step")
    with pytest.raises(ValueError, match="H must be from 1 to 262144"):
        module.plan(1, 1, 2**18 + 1, 4, 2, h100, -1)
