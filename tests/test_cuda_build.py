"""The real CUDA module, without a GPU: what nvcc makes of it, and what JAX lowers to it."""

import collections
import re
import subprocess
import types

import backends
import builds
import h100
import jax
import jax.numpy as jnp
import machine_code
import pytest
from oracle import problem

import jaxlstm
from jaxlstm._runtime import cards, extension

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
    for code in machine_code.resource_reports(MODULE.__file__):
        assert code.count("5RecurI") == 2 * 4 * 4 * 4  # passes, cells, kernels, kinds of arithmetic
        assert code.count("9RecurFastI") == 2 * 2 * (2 * 7 + 4)  # passes, cells, types and widths
        assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", code)) == {"0"}


def test_products_use_the_tensor_cores():
    ptx = machine_code.dump(MODULE.__file__, "-ptx")
    engines = [part for part in ptx.split("Fatbin") if re.search("5RecurI|9RecurFastI", part)]
    assert len(engines) == 4 + 2  # the general one has every cell, and the fast one two
    for engine in engines:
        assert all(f".f32.{t}.{t}.f32" in engine for t in ("f16", "bf16", "tf32"))
        assert "ld.global.nc.v4" not in engine, "operands must not come through the read-only cache"


def test_a_step_at_512_units_is_within_its_budget():
    steps = machine_code.fast_steps(MODULE)
    widest = {k: step for k, step in steps.items() if (k.kernel, k.width) == ("fast-cluster", 512)}
    assert len(widest) == 2 * 2 * 2  # passes, types and cells
    for kernel, step in widest.items():
        counts = collections.Counter(instruction.name for instruction in step)
        assert counts["HMMA"] == 8 * {"Lstm": 4, "Gru": 3}[kernel.cell], "this is one whole step"
        assert len(step) <= 250, kernel
        assert machine_code.cycles(step) <= 900, kernel
        assert 1 <= counts["STAS"] <= 4, kernel  # stores to other blocks


def test_the_model_has_the_cycles_of_this_machine_code():
    """If this fails, put the cycles that it gives in ffi/cuda/recurrent/model.cc."""
    built, modelled = {}, {}
    for kernel, step in machine_code.fast_steps(MODULE).items():
        if kernel.cell == "Lstm" and kernel.arithmetic != "F16":
            itemsize = 4 if kernel.arithmetic == "TF32" else 2
            index = MODULE.kernels.index(kernel.kernel)
            plan = MODULE.plan(1, 8, 32, kernel.width, 4, itemsize, True, cards.h100(MODULE), index)
            built[kernel] = machine_code.cycles(step)
            modelled[kernel] = plan.cycles(is_backward=kernel.direction == "Backward")
    assert len(built) == 2 * (7 + 4)
    assert built == pytest.approx(modelled, rel=0.25)  # which leaves room for another nvcc


def test_a_lack_of_memory_is_told_from_other_errors_of_cuda(tmp_path):
    """Handlers report `std::bad_alloc` as RESOURCE_EXHAUSTED, as test_trials.py shows."""
    (tmp_path / "main.cu").write_text("""
        #include "cuda/kernels/device.h"
        int Caught(cudaError_t error) {
          try { jaxlstm::cuda::Check(error); return 0; }
          catch (const std::bad_alloc&) { return 1; }
          catch (const std::runtime_error&) { return 2; }
        }
        int main() {
          return 10 * Caught(cudaErrorMemoryAllocation) + Caught(cudaErrorLaunchFailure);
        }
    """)
    command = ["nvcc", "-std=c++17", "-arch=sm_90", f"-I{builds.ROOT / 'ffi'}", "main.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out").returncode == 12


def test_no_fast_step_divides_and_only_the_staged_one_has_a_fence():
    for kernel, step in machine_code.fast_steps(MODULE).items():
        counts = collections.Counter(instruction.name for instruction in step)
        assert counts["MEMBAR"] == (kernel.kernel == "fast-staged"), kernel
        assert counts["I2F"] + counts["F2I"] + counts["CALL"] == 0, kernel  # as a division has


def fail_to_measure_the_card(monkeypatch, error):
    def measure_card(ordinal):
        assert ordinal == 3
        raise error

    card = MODULE.Device(120, 170, 99 << 10, 8, True)
    found = types.SimpleNamespace(devices=[card], error="", driver_too_old=False)
    monkeypatch.setattr(cards, "_find", lambda _: found)
    monkeypatch.setattr(cards, "_measure", cards._measure.__wrapped__)  # without its cache
    monkeypatch.setattr(MODULE, "measure_card", measure_card)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: [types.SimpleNamespace(local_hardware_id=3)]
    )


def test_a_full_card_is_not_taken_for_a_wrong_build(monkeypatch):
    fail_to_measure_the_card(monkeypatch, MemoryError())
    assert cards.too_old(MODULE) is None
    assert cards.planning_device(MODULE)[0] == "an sm_120 GPU"


def test_a_build_with_no_code_for_the_card_is_refused_with_the_cause(monkeypatch):
    fail_to_measure_the_card(monkeypatch, RuntimeError("CUDA: no kernel image is available"))
    x, weights, _ = problem(2, 3, 4, 5).args
    explanation = jaxlstm.explain(x, weights, platform="cuda")
    assert explanation.implementation == "xla"
    assert "no kernel image" in explanation.reason
    with pytest.raises(ValueError, match="no kernel image"):
        jaxlstm.explain(x, weights, platform="cuda", implementation="cuda")


BATCH, STEPS, INPUTS = 64, 2048, 24  # so that every sequence is far larger than the weights


def layer(x, weights, **options):
    function = jaxlstm.gru if isinstance(weights, jaxlstm.GRUWeights) else jaxlstm.lstm
    return function(x, weights, **options, precision="default", implementation="cuda")[1]


def compiled_text(function, gates, units, dtype):
    """`function` takes x, the weights and a cotangent of y."""
    shapes = (INPUTS, gates * units), (units, gates * units), (gates * units,)
    shapes += (BATCH, STEPS, INPUTS), (BATCH, STEPS, units)
    *weights, x, dy = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    container = jaxlstm.GRUWeights if gates == 3 else jaxlstm.LSTMWeights
    return h100.compiled(function, x, container(*weights), dy).as_text()


@pytest.mark.parametrize(
    ("gates", "units", "dtype", "target"),
    [
        (4, 256, jnp.float32, "cuda_lstm_{}"),
        (4, 768, jnp.bfloat16, "cuda_lstm_{}_cooperative"),
        (3, 320, jnp.float16, "cuda_gru_{}"),
    ],
)
def test_training_compiles_for_an_h100(gates, units, dtype, target):
    def tagger(x, weights, _):
        def one(reverse):
            return layer(x, weights, seq_lengths=jnp.arange(BATCH), reverse=reverse)

        y = jax.vmap(one)(jnp.array([False, True]))
        return jaxlstm.cross_entropy(y, jnp.zeros(y.shape[:-1], int), implementation="cuda").sum()

    text = compiled_text(jax.grad(tagger, (0, 1)), gates, units, dtype)
    loss = ["cuda_cross_entropy_forward", "cuda_cross_entropy_backward"]
    assert backends.targets(text) == [target.format("forward"), *loss, target.format("backward")]
    assert " while(" not in text


@pytest.mark.parametrize(
    ("gates", "dtype", "is_masked", "expected"),
    [  # x's product and its cotangent, the saved gates, and the old c
        (4, jnp.bfloat16, False, [8, 8, *(2, 4, 2, 2), 2]),
        (4, jnp.float16, True, [8, 8, *(2, 4, 2, 2), 4]),
        (3, jnp.bfloat16, False, [6, 6, 6, *(2, 4, 2, 2), 2]),  # h's product has its own cotangent
    ],
)
@pytest.mark.every_combination
def test_xla_adds_no_pass_of_its_own_around_the_calls(gates, dtype, is_masked, expected):
    """It lists the bytes of each array that has an entry for every unit, row and step."""

    def one_layer(x, weights, dy):
        lengths = jnp.arange(BATCH) if is_masked else None
        y, pull_back = jax.vjp(lambda x, w: layer(jnp.tanh(x), w, seq_lengths=lengths), x, weights)
        return y, pull_back(dy)

    y = old_h = 2
    text = compiled_text(one_layer, gates, 256, dtype)
    assert h100.bytes_written(text, BATCH * STEPS * 256) == sorted([y, old_h, *expected])
