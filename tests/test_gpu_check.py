"""The tools of `make gpu-check`, on the emulator. Its `--rehearse` runs them all in full."""

import os
import re
import sys
import time
import types

import backends
import builds
import emulated_gpu
import pytest
from processes import python

from jaxlstm._check import trial

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")

TOOLS = builds.ROOT / "tools"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    import gpu_check

    return gpu_check


def on_the_emulator(*args, **variables):
    folders = [emulated_gpu.SITE, TOOLS, builds.ROOT / "benchmarks", *sys.path]
    variables |= emulated_gpu.environment() | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    return python(*args, check=False, **variables)


def test_an_sm_90_card_that_reports_no_clusters_fails_the_check():
    result = on_the_emulator(
        TOOLS / "check_kernels.py", "fast-cluster", EMULATOR_CLUSTER_BLOCKS="1"
    )
    assert result.returncode == 1
    assert "* fast-cluster: 0 of 15 layers ran and were right; 10 more should fit" in result.stdout
    assert "clusters of each size at once: {}" in result.stderr


def test_the_check_reaches_two_tiles_and_repeated_launches(gpu_check):
    import check_kernels

    with backends.use("cuda-planned"):
        module = backends.extension.load("cuda").module
        card = backends.cards.h100(module)
    for kernel, launches in ("fast-cluster", 1), ("fast-staged", 2):
        index = module.kernels.index(kernel)
        plans = [
            module.plan(1, layer.batch, layer.steps, layer.units, 4, 2, True, card, index)
            for layer in check_kernels.LAYERS
        ]
        assert any(plan and plan.rows == 16 and plan.launches >= launches for plan in plans)


def test_quick_gives_the_times_within_five_minutes_and_before_the_sanitizer(gpu_check):
    ends = gpu_check.stages.QUICK
    assert list(ends.values()) == sorted(ends.values())
    assert ends["headline"] <= 300 < ends["memcheck"] <= 480


def test_a_report_is_printed_while_it_runs_and_survives_a_failure(gpu_check, tmp_path, capsys):
    log = tmp_path / "stage.log"
    with log.open("w") as file, gpu_check.printing(log):
        print("a row", file=file, flush=True)
        deadline = time.monotonic() + 200
        while "a row" not in capsys.readouterr().out:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    commands = [[sys.executable, "-c", code] for code in ("exit(1)", "print(6 * 7)")]
    stage = gpu_check.stages.Stage(200, commands, is_report=True)
    assert gpu_check.run_stage(stage, dict(os.environ), log, stage.seconds) == gpu_check.FAILED
    assert "42" in capsys.readouterr().out


def test_the_times_name_their_kernel_and_have_pytorch_in_another_process():
    code = """if True:
        import atexit, sys, time_layers
        atexit.register(lambda: print("PyTorch is here:", "torch" in sys.modules))
        del time_layers.SHAPES["tiny"][1:]
        time_layers.main()
    """
    result = on_the_emulator("-P", "-c", code, "tiny", "float32")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| Kernel | cuda | PyTorch | lax.scan | lean loop |" in result.stdout
    assert re.search(r"\| fast-block( \| [\d.e+-]+){4} \|", result.stdout)
    assert "PyTorch is here: False" in result.stdout


def test_a_short_call_is_timed_in_a_queue_of_many(monkeypatch):
    """A call takes 20 µs here, and the host takes 100 µs to learn that the last has ended."""
    now = 0

    def run(calls):
        nonlocal now
        now += 20e-6 * calls + 100e-6

    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=lambda: now))
    assert trial.milliseconds_in_a_burst(run) == pytest.approx(0.02, rel=0.2)
