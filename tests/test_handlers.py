"""Handlers that are called directly, with wrong buffers or attributes, return errors."""

import functools
from unittest import mock

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import problem

import jaxlstm
from jaxlstm._int8_product.api import int8_product
from jaxlstm._runtime import extension, int8

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU and the emulator")


@functools.cache
def record_calls(name):
    """By target, the operands, results and attributes of a good call."""
    real, calls = jax.ffi.ffi_call, {}

    def record(target, results, **options):
        def call(*args, **attributes):
            arrays = (np.ones(a.shape, a.dtype) for a in (*args, *jax.tree.leaves(results)))
            calls[target] = list(arrays), len(args), attributes
            return real(target, results, **options)(*args, **attributes)

        return call

    def everything(x, weights, gru, whole):
        y = jaxlstm.softmax(jaxlstm.lstm(x, weights, implementation=name)[1], implementation=name)
        if name != "onednn":
            y += jaxlstm.gru(x, gru, implementation=name)[1]
            y += jaxlstm.lstm(x, whole, implementation=name)[1].sum(-1, keepdims=True)
        if name == "simd":
            y = jaxlstm.vecmath.exp(y, implementation=name)
        labels, loss = jnp.zeros((3, 5), int), {"z_loss": 0.1, "implementation": name}
        if name == "simd":
            kernel, ones = weights.recurrent_kernel, jnp.ones(24)
            y *= jaxlstm.linear_cross_entropy(y, kernel, labels, class_weights=ones, **loss).sum()
            y = jaxlstm.soft_cross_entropy(y, y, **loss)
        if name == "cuda":
            y = jaxlstm.cross_entropy(y, labels, **loss)
        return y.sum()

    def in_int8(x, weights, gru, whole):
        x = jaxlstm.gru(x, jaxlstm.quantize(gru), implementation=name)[1][..., :4]
        x = jaxlstm.lstm(x, jaxlstm.quantize(weights), implementation=name)[1][..., :4]
        y = jaxlstm.lstm(x, jaxlstm.quantize(whole, int8_input=True), implementation=name)[1]
        return int8_product(y, int8.quantize("kernel", jnp.ones((2, 3))), name)

    gru = problem(5, 3, 4, 6, cell="gru")
    whole = problem(5, 3, 4, 6, peepholes=True, outputs=2 if name == "simd" else None)
    jax.clear_caches()
    with mock.patch.object(jax.ffi, "ffi_call", record):
        only_simd = [in_int8, lambda *args: jax.jvp(everything, args, args)] * (name == "simd")
        for function in [everything, jax.grad(everything, range(4)), *only_simd]:
            jax.jit(function).lower(*problem(5, 3, 4, 6).args[:2], gru.weights, whole.weights)
    return calls


def run(target, arrays, operands, attributes):
    call = jax.ffi.ffi_call(target, arrays[operands:])
    jax.block_until_ready(call(*arrays[:operands], **attributes))


def spoiled(array):
    yield np.ones((*array.shape, 2), array.dtype)
    yield array.astype(np.int16)
    if array.ndim:
        yield np.ones((*array.shape[:-1], array.shape[-1] + 1), array.dtype)


def test_each_buffer_is_checked(native):
    calls = record_calls(native.name)
    # The other targets are the same handlers, with another function or launch.
    # test_loop_functions.py has the loop's, whose buffers are whatever its program says.
    variants = (
        "_loop",
        "_cooperative",
        *(f"_{f}_forward" for f in ("log", "erf", "tanh", "sigmoid")),
    )
    targets = extension.load(native.name).module.targets()
    assert set(calls) == {
        target
        for target in targets
        if not target.endswith(variants) and "gru_general" not in target
    }
    for target, (arrays, operands, attributes) in calls.items():
        run(target, arrays, operands, attributes)
        if target.endswith(("gru_inference", "general_inference")):
            continue  # the forward pass reads the same buffers, and more
        if target.endswith(("gru_tangents", "lstm_tangents")):
            continue  # the general LSTM reads the same buffers, and more
        if target.endswith("gru_int8"):
            continue  # likewise the LSTM, whose kernel keeps its floats too
        cases = [(arrays[1:], operands - 1), ([*arrays, arrays[0]], operands)]
        for i, array in enumerate(arrays):
            cases += [([*arrays[:i], bad, *arrays[i + 1 :]], operands) for bad in spoiled(array)]
        for case in cases:
            if "cross_entropy_forward" in target and case[0][0].shape == (3, 5, 7):
                continue  # only the logits have V, so any V is right
            if "product_int8" in target and case[0][0].shape == (15, 3):
                continue  # the values are padded to four rows, and only Python knows how many count
            with pytest.raises(Exception, match="INVALID_ARGUMENT: jaxlstm: "):
                run(target, *case, attributes)


SIMD_ATTRIBUTES = [
    ("cross_entropy_forward", {"axis": np.int64(0)}),
    ("cross_entropy_forward", {"axis": np.int64(-4)}),
    ("linear_cross_entropy_forward", {"most_rows": np.int64(0)}),
    ("linear_cross_entropy_forward", {"transposed": True}),
    ("linear_cross_entropy_backward", {"has_dloss": False}),
    ("linear_cross_entropy_backward", {"has_logits": False}),
]


def test_attributes_are_checked(native):
    calls = record_calls(native.name)
    for target, change in [
        ("lstm_inference", {"gate_activation": "cosine"}),
        ("lstm_inference", {"output_activation": np.float32(1)}),
        ("lstm_inference", {"clip": np.zeros(3, np.float32)}),
        ("lstm_inference", {"peepholes": True}),
        ("softmax_forward", {"axis": np.int64(4)}),
        ("softmax_forward", {"axis": np.int64(-1)}),
        *(SIMD_ATTRIBUTES if native.name == "simd" else []),
    ]:
        arrays, operands, attributes = calls[target := f"jaxlstm_{native.name}_{target}"]
        with pytest.raises(Exception, match="INVALID_ARGUMENT: jaxlstm: "):
            run(target, arrays, operands, attributes | change)


def test_empty_rows_are_harmless(native):
    target = f"jaxlstm_{native.name}_softmax_forward"
    attributes = {"log": False, "axis": np.int64(1)}
    for shape in [(0, 3), (3, 0), (3, 2, 0)]:
        x = np.ones(shape, np.float32)
        assert extension.ffi_call(target, x)(x, np.float32(1), **attributes).shape == shape


@pytest.mark.parametrize("name", ["simd", "onednn"])
@pytest.mark.parametrize("summed", [{"dkernel"}, {"dkernel", "drecurrent_kernel", "dbias"}])
def test_a_gradient_cannot_be_summed_over_models(name, summed):
    with backends.use(name):
        arrays, operands, attributes = record_calls(name)[target := f"jaxlstm_{name}_lstm_backward"]
    mapped = [np.stack([array] * 2) for array in arrays]
    for position, gradient in enumerate(["dkernel", "drecurrent_kernel", "dbias"], -3):
        if gradient in summed:
            mapped[position] = arrays[position][None]
    with pytest.raises(Exception, match="summed over an axis that a matrix or its gradient has"):
        run(target, mapped, operands, attributes)
