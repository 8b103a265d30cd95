"""The real CUDA module, without a GPU: what nvcc makes of it, and what JAX lowers to it."""

import json
import os
import pathlib
import re
import subprocess
import sys
import types

import backends
import jax
import jax.numpy as jnp
import machine_code
import pytest
from oracle import problem

import jaxlstm
from jaxlstm._runtime import cards, extension

TESTS = pathlib.Path(__file__).parent
MODULE = extension.load("cuda").module
pytestmark = pytest.mark.skipif(MODULE is None, reason="the CUDA module was not built")


def training(x, weights, **options):
    def loss(x, weights):
        return jaxlstm.lstm(x, weights, **options)[1].astype(jnp.float32).sum()

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(x, weights)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_training_lowers_to_our_calls(dtype):
    p = problem(6, 3, 4, 5, dtype, ("seq_lengths", "mask", "reset"), implementation="cuda")
    text = training(p.x, p.weights, **p.options)
    assert backends.targets(text) == ["cuda_lstm_forward", "cuda_lstm_backward"]
    assert "stablehlo.while" not in text
    explanation = jaxlstm.explain(p.x, p.weights, platform="cuda", **p.options)
    assert explanation.implementation == "cuda"
    assert ("the block" if dtype == jnp.float32 else "the fast-block") in explanation.reason


@pytest.mark.parametrize(
    ("capabilities", "driver_too_old", "reason"),
    [([90, 75], False, "this GPU is sm_75"), ([], True, "driver is too old")],
)
def test_an_old_card_sends_auto_to_xla(monkeypatch, capabilities, driver_too_old, reason):
    devices = [MODULE.Device(c, 40, 64 << 10, 1, True) for c in capabilities]
    found = types.SimpleNamespace(devices=devices, error="", driver_too_old=driver_too_old)
    monkeypatch.setattr(cards, "_find", lambda _: found)
    x, weights, _ = problem(2, 3, 4, 5).args
    explanation = jaxlstm.explain(x, weights, platform="cuda")
    assert explanation.implementation == "xla"
    assert reason in explanation.reason
    assert reason in jaxlstm.features().missing["cuda"]
    with pytest.raises(ValueError, match=reason):
        jaxlstm.explain(x, weights, platform="cuda", implementation="cuda")


def test_no_kernel_spills_registers():
    """A spilled register goes to the stack."""
    report = machine_code.dump(MODULE.__file__, "-res-usage")
    for architecture in "sm_80", "sm_90":
        code = "".join(part for part in report.split("Fatbin") if f"= {architecture}" in part)
        assert code.count("5RecurI") == 2 * 4 * 4 * 4  # passes, cells, kernels, kinds of arithmetic
        assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", code)) == {"0"}


def test_products_use_the_tensor_cores():
    cells = [
        part
        for part in machine_code.dump(MODULE.__file__, "-ptx").split("Fatbin")
        if "5RecurI" in part
    ]
    assert len(cells) == 4
    for ptx in cells:
        assert all(f".f32.{t}.{t}.f32" in ptx for t in ("f16", "bf16", "tf32"))
        assert "ld.global.nc.v4" not in ptx, "operands must not come through the read-only cache"


def test_training_compiles_for_an_h100():
    machine_code.installed("jax-cuda13-plugin")
    # nvcc knows where its toolkit is, even when what is on the path is a wrapper.
    dry_run = subprocess.run(["nvcc", "--dryrun", "-c", "a.cu"], capture_output=True, text=True)
    toolkit = re.search(r"#\$ _HERE_=(.*)/bin", dry_run.stderr)[1]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit}",
    }
    command = [sys.executable, TESTS / "compile_for_h100.py"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    loss = ["cuda_cross_entropy_forward", "cuda_cross_entropy_backward"]
    assert json.loads(result.stdout)["calls"] == {
        "256": ["cuda_lstm_forward", *loss, "cuda_lstm_backward"],
        "768": ["cuda_lstm_forward_cooperative", *loss, "cuda_lstm_backward_cooperative"],
        "320": ["cuda_gru_forward", *loss, "cuda_gru_backward"],
    }
