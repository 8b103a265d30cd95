"""JAX's settings and tools, and other libraries in the same process."""

import os
import pathlib
import shutil
import sys

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, problem
from processes import python

import jaxlstm

P = problem(5, 3, 4, 6)
PROGRAM = """
import jax, jaxlstm, numpy as np
from oracle import assert_close, problem
p = problem(5, 3, 4, 6)

def training(*args):
    outputs, pull_back = jax.vjp(jaxlstm.lstm, *args)
    return jax.tree.leaves((outputs, pull_back(p.cotangents)))
"""


def test_donation(native):
    step = jax.jit(lambda carry: native.layer(P.x, P.weights, carry)[0], donate_argnums=0)
    carry = jax.tree.map(jnp.array, P.carry)
    assert_close(step(carry), P.expected()[0][0])
    assert carry.c.is_deleted()
    logits = jnp.array(P.x)
    y = jax.jit(lambda x: jaxlstm.softmax(x, implementation=native.name), donate_argnums=0)(logits)
    assert_close(y, jax.nn.softmax(P.x))
    assert logits.is_deleted()


def test_x64_leaves_float32_on_the_kernels(native):
    p = problem(5, 3, 4, 6, masking=("seq_lengths", "reset") if native.masks else ())
    with jax.enable_x64():
        actual = p.solve(native)
        y = jaxlstm.log_softmax(p.x, temperature=2.0, implementation=native.name)
        loss = jaxlstm.linear_cross_entropy(p.x, p.weights.kernel, jnp.zeros((3, 5), jnp.int64))
    assert_close(actual, p.expected())
    assert_close(y, jax.nn.log_softmax(p.x / 2))
    assert_close(loss, -jax.nn.log_softmax(p.x @ p.weights.kernel)[..., 0])
    assert {a.dtype for a in jax.tree.leaves((actual, y, loss))} == {np.dtype(np.float32)}


@pytest.mark.parametrize("label", backends.sample(["xla", "simd"], "xla"))
def test_debug_nans_finds_none_in_a_clean_program_that_runs_op_by_op(label):
    p, on = problem(2, 3, 4, 6, masking=("seq_lengths", "reset")), {"implementation": label}
    labels, keep = np.int32([[0, 1], [2, 3], [0, 0]]), np.tri(2, 6, -1, bool)

    def total(x):
        _, y = jaxlstm.lstm(x, p.weights, **p.options, **on)
        y += jaxlstm.softmax(y, where=keep, temperature=2, **on) + jaxlstm.log_softmax(y, **on)
        losses = jaxlstm.cross_entropy(y, labels, ignore_index=0, label_smoothing=0.1, **on)
        return (losses + jaxlstm.linear_cross_entropy(x, p.weights.kernel, labels, **on)).sum()

    with backends.use(label):
        expected = jax.jit(jax.value_and_grad(total))(p.x)
        with jax.debug_nans(True), jax.disable_jit():
            assert_close(jax.value_and_grad(total)(p.x), expected)
            with pytest.raises(FloatingPointError):
                jaxlstm.cross_entropy(p.x, labels + 1, **on).mean()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a thread read its affinity")
def test_omp_proc_bind_does_not_pin_the_process():
    code = (
        PROGRAM
        + """
import os
cores = [os.sched_getaffinity(0)]
large = problem(8, 32, 64, 64)
for f in jaxlstm.lstm, jax.jit(jaxlstm.lstm, static_argnames="implementation"):
    for p in p, large:  # XLA runs a small program on the calling thread
        assert_close(f(*p.args, implementation="onednn"), p.expected()[0])
print([*cores, os.sched_getaffinity(0)])
threads = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
print(len(cores[0]) == 1 or {min(cores[0])} not in threads)  # OpenMP's own take the later cores
"""
    )
    with backends.use("onednn"):
        lines = python("-c", code, OMP_PROC_BIND="true").stdout.splitlines()
    assert lines == [str([os.sched_getaffinity(0)] * 2), "True"]


def test_the_persistent_cache_serves_another_process(tmp_path):
    code = (
        PROGRAM
        + """
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
assert_close(jax.jit(training)(*p.args), p.expected())
print(*(sum(e.endswith(end) for e in events) for end in ("cache_hits", "cache_misses")))
"""
    )
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (python("-c", code, **cache).stdout.split() for _ in range(2))
    assert first[0] == second[1] == "0"
    assert first[1] == second[0] != "0"


def test_an_exported_program_runs_in_another_process(tmp_path):
    namespace, path = {}, tmp_path / "program"
    exec(PROGRAM, namespace)
    export = jax.export.export(
        jax.jit(lambda x: namespace["training"](x, *P.args[1:])),
        platforms=["cpu"],
        disabled_checks=jaxlstm.export_checks(),
    )
    exported = export(P.x)
    assert backends.targets(exported.mlir_module()) == ["simd_lstm_forward", "simd_lstm_backward"]
    path.write_bytes(exported.serialize())
    code = (
        PROGRAM
        + """
import pathlib, sys
program = jax.export.deserialize(pathlib.Path(sys.argv[1]).read_bytes())
assert_close(program.call(p.x), p.expected())
"""
    )
    python("-c", code, path)


def test_equinox():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        weights: jaxlstm.LSTMWeights
        name: str = "not an array"

    def loss(model):
        return (jaxlstm.lstm(P.x, model.weights, P.carry)[1] * P.cotangents[1]).sum()

    p = problem(5, 3, 4, 6)
    p.cotangents = jax.tree.map(np.zeros_like, p.cotangents[0]), p.cotangents[1]
    gradients = eqx.filter_jit(eqx.filter_grad(loss))(Model(jax.device_put(P.weights)))
    assert_close(gradients.weights, p.expected()[1][1])


@pytest.mark.parametrize("first", ["torch", "jaxlstm"])
def test_pytorch_before_or_after(first):
    pytest.importorskip("torch")
    code = (
        f"import {first}\n"
        + PROGRAM
        + """
import torch
layer, x = torch.nn.LSTM(4, 6, batch_first=True), torch.tensor(p.x)
weights = jaxlstm.LSTMWeights(*(w.detach().numpy().T for w in layer.all_weights[0][:2]))
weights = weights._replace(bias=(layer.bias_ih_l0 + layer.bias_hh_l0).detach().numpy())
for name in jaxlstm.features().implementations:
    assert_close(jaxlstm.lstm(p.x, weights, implementation=name)[1], layer(x)[0].detach().numpy())
"""
    )
    python("-c", code)


def test_a_broken_module_gives_one_warning_and_xla_still_works(tmp_path):
    package = tmp_path / "jaxlstm"
    source = pathlib.Path(jaxlstm.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("*.so"))
    (package / "_simd.so").write_text("not a library")
    code = (
        PROGRAM
        + """
assert_close(jax.jit(training)(*p.args), p.expected())
print(jaxlstm.explain(*p.args[:2]))
"""
    )
    result = python("-c", code, package=tmp_path)
    assert result.stderr.count("UserWarning") == 1
    assert "_simd.so: file too short" in result.stderr
    assert result.stdout.startswith("xla: simd cannot run: failed to load")
