"""Which implementation runs, and what the package reports about that."""

import functools
import warnings

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import problem
from processes import python

import jaxlstm
from jaxlstm._runtime import cards, extension

PROBLEM = problem(5, 3, 4, 6)
X, W, _ = PROBLEM.args


def lowered(platform, **options):
    training = jax.jit(jax.grad(lambda w: jaxlstm.lstm(X, w, **options)[1].sum()))
    return training.trace(W).lower(lowering_platforms=(platform,)).as_text()


def test_auto_is_settled_by_the_platform_of_the_lowering():
    assert backends.targets(lowered("cpu")) == ["simd_lstm_forward", "simd_lstm_backward"]
    assert jaxlstm.explain(X, W, platform="cpu").implementation == "simd"
    assert not backends.targets(lowered("tpu"))
    assert str(jaxlstm.explain(X, W, platform="tpu")) == "xla: there is no native kernel for tpu"


def test_a_named_implementation_never_falls_back():
    with pytest.raises(ValueError, match=r"'simd'.*for the cpu platform, not tpu"):
        lowered("tpu", implementation="simd")
    with pytest.raises(ValueError, match=r"'simd'.*for the cpu platform, not cuda"):
        jaxlstm.explain(X, W, platform="cuda", implementation="simd")
    with jax.enable_x64(), pytest.raises(ValueError, match=r"'simd'.*no float64"):
        jaxlstm.lstm(X.astype(np.float64), W, implementation="simd")
    with backends.use("onednn"), pytest.raises(ValueError, match=r"'onednn'.*no float16"):
        jaxlstm.lstm(X.astype(np.float16), W, implementation="onednn")


def test_a_missing_implementation_gives_its_reason():
    features = jaxlstm.features()
    assert {*features.implementations, *features.missing} == {"xla", "simd", "onednn", "cuda"}
    for name in features.missing:
        with pytest.raises(ValueError, match=f"'{name}'` cannot run"):
            jaxlstm.lstm(X, W, implementation=name)


@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_gpu_without_the_cuda_module_gets_one_warning(monkeypatch, recwarn, has_gpu):
    with monkeypatch.context() as patch:
        patch.setattr(extension.importlib.util, "find_spec", lambda name: None)
        missing, load = extension.load.__wrapped__("cuda"), extension.load
    monkeypatch.setattr(extension, "load", lambda name: missing if name == "cuda" else load(name))
    monkeypatch.setattr(cards, "_first_card", lambda: "a card" if has_gpu else None)
    monkeypatch.setattr(
        cards, "warn_if_not_built", functools.cache(cards.warn_if_not_built.__wrapped__)
    )
    warnings.simplefilter("always")
    jax.clear_caches()
    assert backends.targets(lowered("cpu"))
    assert not backends.targets(lowered("cuda", implementation="xla"))
    assert not recwarn
    for reverse in (False, True):
        assert not backends.targets(lowered("cuda", reverse=reverse))
    jax.clear_caches()
    assert ["JAXLSTM_CUDA=PIP pip install" in str(w.message) for w in recwarn] == [True] * has_gpu


def test_a_dot_algorithm_goes_to_xla():
    explanation = jaxlstm.explain(X, W, precision="F32_F32_F32")
    assert explanation.implementation == "xla"
    assert "precision" in explanation.reason
    assert not backends.targets(lowered("cpu", precision="F32_F32_F32"))
    with jax.default_matmul_precision("default"):
        assert "HIGHEST" in lowered("cpu", precision="highest", implementation="xla")
        assert "HIGHEST" not in lowered("tpu")
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in lowered("tpu")


def test_a_tiny_step_goes_to_xla_on_every_platform():
    for platform in "cpu", "cuda":
        assert jaxlstm.explain(X[:, :1], W, platform=platform).implementation == "xla"
        traced = jax.jit(jaxlstm.lstm).trace(X[:, :1], W)
        assert not backends.targets(traced.lower(lowering_platforms=(platform,)).as_text())
    assert jaxlstm.explain(X[:1], W, platform="cpu").implementation == "simd"


@pytest.mark.parametrize(
    ("rows", "units", "dtype", "expected"),
    [
        (1, 128, jnp.float32, "xla"),
        (1, 128, jnp.bfloat16, "simd"),
        (1, 256, jnp.float32, "simd"),
        (1, 1024, jnp.float32, "xla"),
        (4096, 8, jnp.float32, "xla"),
        (16, 64, jnp.float32, "xla"),
        (16, 128, jnp.float32, "simd"),
    ],
)
def test_small_float32_steps_go_to_xla(rows, units, dtype, expected):
    x, kernel = np.zeros((rows, units), np.float32), np.zeros((units, 4 * units), dtype)
    weights = jaxlstm.LSTMWeights(kernel, kernel)
    assert jaxlstm.explain(x[:, None], weights, platform="cpu").implementation == expected
    traced = jax.jit(jaxlstm.lstm_step).trace(x, weights, jaxlstm.zero_carry(weights, rows))
    found = backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())
    assert found == (["simd_lstm_inference"] if expected == "simd" else [])


@pytest.mark.parametrize(
    ("steps", "rows", "units", "expected"),
    [
        (8, 1, 128, "xla"),
        (16, 1, 128, "simd"),
        (16, 1, 512, "xla"),
        (16, 2, 512, "simd"),
        (2, 16, 256, "xla"),
        (2, 64, 256, "simd"),
        (50, 4, 1, "xla"),
        (50, 2000, 2, "xla"),
        (50, 8, 3, "simd"),
        (50, 2000, 8, "simd"),
    ],
)
@pytest.mark.parametrize("mapped", [False, True], ids=["batch axis", "vmap"])
def test_short_training_calls_and_few_units_go_to_xla(steps, rows, units, expected, mapped):
    x, kernel = np.zeros((rows, steps, units), np.float32), np.zeros((units, 4 * units), np.float32)
    weights = jaxlstm.LSTMWeights(kernel, kernel)
    inference = "simd" if units > 2 else "xla"  # which packs nothing in a short call
    assert jaxlstm.explain(x, weights, platform="cpu").implementation == inference
    layer = jax.vmap(jaxlstm.lstm, (0, None)) if mapped else jaxlstm.lstm
    training = jax.jit(jax.grad(lambda w: layer(x, w)[1].sum())).trace(weights)
    calls = backends.targets(training.lower(lowering_platforms=("cpu",)).as_text())
    assert len(calls) == (2 if expected == "simd" else 0)


@pytest.mark.parametrize(
    ("mapped", "steps", "rows", "expected"),
    [
        ("bias", 32, 1, "simd"),
        ("bias", 1, 1, "simd"),
        ("kernel", 32, 1, "xla"),
        ("kernel", 32, 4, "simd"),
        ("recurrent_kernel", 1, 1, "xla"),
        ("recurrent_kernel", 32, 1, "simd"),
    ],
)
def test_few_rows_on_a_shared_matrix_go_to_xla(mapped, steps, rows, expected):
    shapes = {"kernel": (16, 2048), "recurrent_kernel": (512, 2048), "bias": (2048,)}
    shared = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    each = jax.ShapeDtypeStruct((8, *shared.pop(mapped).shape), jnp.float32)

    def run(shared, weight):
        weights = jaxlstm.LSTMWeights(**shared, **{mapped: weight})
        return jaxlstm.lstm(jnp.ones((rows, steps, 16)), weights)

    traced = jax.jit(jax.vmap(run, (None, 0))).trace(shared, each)
    found = backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())
    assert found == (["simd_lstm_inference"] if expected == "simd" else [])


@pytest.mark.parametrize(("inputs", "calls"), [(1024, 0), (256, 1)])
def test_a_wide_x_beside_mapped_recurrent_kernels_goes_to_xla(inputs, calls):
    def run(x, recurrent_kernel):
        return jaxlstm.lstm(x, jaxlstm.LSTMWeights(jnp.ones((inputs, 128)), recurrent_kernel))

    traced = jax.jit(jax.vmap(run)).trace(jnp.ones((32, 4, inputs)), jnp.ones((32, 32, 128)))
    assert len(backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())) == calls


@pytest.mark.parametrize(
    ("shape", "calls"), [((1, 10), 0), ((500, 4), 0), ((2000, 4), 5), ((1, 100), 5), ((99, 10), 5)]
)
def test_a_few_narrow_rows_go_to_xla(shape, calls):
    def total(x):
        return jaxlstm.cross_entropy(jaxlstm.softmax(x), np.zeros(len(x), int)).sum()

    training = jax.jit(jax.grad(total)).trace(np.zeros(shape, np.float32))
    assert len(backends.targets(training.lower(lowering_platforms=("cpu",)).as_text())) == calls


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (0, {}, "xla"),
        (9, {"checkpoint_every": 1}, "xla"),
        (9, {"checkpoint_every": 1, "return_sequences": False}, "simd"),
        (9, {"checkpoint_every": 3}, "simd"),
    ],
)
def test_explain_follows_the_route(steps, options, expected):
    x, weights = jnp.ones((1, steps, 32)), jaxlstm.LSTMWeights(*jnp.ones((2, 32, 128)))
    assert jaxlstm.explain(x, weights, platform="cpu", **options).implementation == expected
    traced = jax.jit(lambda x: jaxlstm.lstm(x, weights, **options)).trace(x)
    found = backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())
    assert bool(found) == (expected == "simd")


def test_explain_knows_that_an_empty_projection_is_not_native():
    x, kernels = jnp.ones((4, 10, 3)), (jnp.ones((3, 128)), jnp.ones((0, 128)))
    weights = jaxlstm.LSTMWeights(*kernels, projection=jnp.ones((32, 0)))
    assert jaxlstm.explain(x, weights, platform="cpu").implementation == "xla"
    assert not backends.targets(jax.jit(jaxlstm.lstm).lower(x, weights).as_text())


def test_explain_takes_both_directions_of_a_cell_that_has_no_kernel():
    layer = jaxlstm.nnx.GRU(32, 64, bidirectional=True, reset_after=False, rngs=nnx.Rngs(0))
    explanation = jaxlstm.explain(jnp.ones((8, 20, 32)), layer, platform="cpu")
    assert explanation.implementation == "simd" and "`jaxlstm.scan`" in explanation.reason


def test_explain_refuses_a_keyword_that_the_call_would():
    with pytest.raises(TypeError, match="peephole"):
        jaxlstm.explain(X, jaxlstm.GRUWeights(*(m[:, :18] for m in W[:2])), peephole=None)


def test_the_gradient_of_one_small_step_makes_no_native_call():
    weights = jaxlstm.LSTMWeights(jnp.ones((8, 64)), jnp.ones((16, 64)))

    def total(weights, carry):
        return jaxlstm.lstm_step(jnp.ones((1, 8)), weights, carry)[1].sum()

    traced = jax.jit(jax.grad(total, (0, 1))).trace(weights, jaxlstm.zero_carry(weights, 1))
    assert not backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())


def test_explain_takes_shapes():
    x, weights = jax.eval_shape(lambda: (X.astype(jnp.bfloat16), W))
    mask = jax.ShapeDtypeStruct((3, 5), bool)
    explanation = jaxlstm.explain(x, weights, mask=mask, reverse=True, platform="cpu")
    assert jaxlstm.features().instruction_set in explanation.reason
    with pytest.raises(ValueError, match=r"`platform` must be.*'abacus'"):
        jaxlstm.explain(x, weights, platform="abacus")


def test_command_line_report_and_instruction_set_variable():
    report = python("-m", "jaxlstm", JAXLSTM_INSTRUCTION_SET="baseline").stdout
    assert "simd    available: instruction set baseline" in report
    assert all(reason in report for reason in jaxlstm.features().missing.values())
    refusal = python("-m", "jaxlstm", check=False, JAXLSTM_INSTRUCTION_SET="mmx").stderr
    assert "JAXLSTM_INSTRUCTION_SET must be one of" in refusal


def test_flax_loads_only_when_used():
    code = "import sys, jaxlstm; print('flax' in sys.modules, jaxlstm.nnx.LSTM.__name__)"
    assert python("-c", code).stdout == "False LSTM\n"


def test_the_wheel_does_not_stand_in_for_a_onednn_that_fails_to_load(monkeypatch):
    def import_module(name):
        raise ImportError("libstdc++.so.6: version `CXXABI_9' not found (required by libdnnl.so.3)")

    with backends.use("onednn"), monkeypatch.context() as patch:
        patch.setattr(extension.ctypes, "CDLL", pytest.fail)
        patch.setattr(extension.importlib, "import_module", import_module)
        with pytest.warns(UserWarning, match="CXXABI_9"):
            assert extension.load.__wrapped__("onednn").module is None


def test_a_onednn_wheel_without_its_library_is_missing_without_a_warning(monkeypatch):
    def import_module(name):
        raise ImportError("libdnnl.so.3: cannot open shared object file")

    with backends.use("onednn"), monkeypatch.context() as patch:
        patch.setattr(extension.importlib.metadata, "files", lambda name: [])
        patch.setattr(extension.importlib, "import_module", import_module)
        assert "pip install --target" in extension.load.__wrapped__("onednn").error


def test_a_module_built_for_a_newer_jaxlib_is_not_registered(monkeypatch):
    monkeypatch.setattr(extension.load("simd").module, "ffi_version", (0, 999))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", pytest.fail)
    with pytest.warns(UserWarning, match=r"built for XLA FFI 0\.999"):
        assert "upgrade JAX" in extension.load.__wrapped__("simd").error
