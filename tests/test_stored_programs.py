"""Programs that outlive their process: those in JAX's persistent cache, and exported ones."""

import dataclasses
import inspect
import json
from unittest import mock

import backends
import cached_programs
import jax
import numpy as np
import pytest
from processes import python

import jaxlstm
from jaxlstm._runtime import cache_key, extension

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU and the emulator")


def test_each_sharded_program_gets_its_own_code_from_the_cache(tmp_path):
    def run(which, seed):
        output = python(
            cached_programs.__file__,
            tmp_path / "expected.npz",
            which,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
            PYTHONHASHSEED=seed,
            JAX_NUM_CPU_DEVICES="2",
        )
        return json.loads(output.stdout)

    labels = run("first", "1")
    assert all(labels.values())
    assert run("second", "2") == labels


def test_those_programs_vary_every_option_of_every_op():
    public = [
        getattr(owner, name) for owner in (jaxlstm, jaxlstm.vecmath) for name in owner.__all__
    ]
    parameters = {f: inspect.signature(f).parameters for f in public if inspect.isfunction(f)}
    expected = {
        function: {name for name, p in its.items() if p.default is not p.empty}
        - {"carry", "bias", "xs"}
        for function, its in parameters.items()
        if "implementation" in its
    }
    assert {function: set(options) for function, _, options in cached_programs.FAMILIES} == expected


def calls_of(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jaxlstm_call":
            yield equation.params["call"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from calls_of(inner)


def with_each_field_changed(options):
    names = getattr(options, "_fields", None) or [f.name for f in dataclasses.fields(options)]
    replace = getattr(options, "_replace", lambda **new: dataclasses.replace(options, **new))
    for name in names:
        yield replace(**{name: "another value"})
        if dataclasses.is_dataclass(inner := getattr(options, name)):
            yield from (replace(**{name: changed}) for changed in with_each_field_changed(inner))


def test_the_key_covers_every_field_of_every_ops_options():
    functions = [call for _, call, _ in cached_programs.FAMILIES] + [cached_programs.quantized]
    functions.remove(cached_programs.scanned)  # whose key is its whole program
    for function in functions:
        jaxpr = jax.make_jaxpr(lambda x, f=function: f(x, implementation="simd"))(cached_programs.X)
        calls = list(calls_of(jaxpr.jaxpr))
        assert calls
        for call in calls:
            assert " at 0x" not in repr(call.options)
            for changed in with_each_field_changed(call.options):
                assert cache_key.digest(changed) != cache_key.digest(call.options), changed


def test_the_key_covers_the_python_code_and_the_kernels():
    digests = {cache_key.digest("a call")}
    with mock.patch.object(cache_key, "_PACKAGE", "another"):
        digests.add(cache_key.digest("a call"))
    with mock.patch.object(extension.load("simd").module, "build", "another"):
        digests.add(cache_key.digest("a call"))
    assert len(digests) == 3


@pytest.mark.parametrize("attributes", [{}, {"_build": "0" * 16}], ids=["unnamed", "named"])
def test_a_program_from_another_build_says_to_build_it_again(native, attributes):
    def softmax(x):
        call = jax.ffi.ffi_call(f"jaxlstm_{native.name}_softmax_forward", x)
        return call(x, np.float32(1), log=False, axis=np.int64(1), **attributes)

    x, checks = np.ones((2, 3), np.float32), jaxlstm.export_checks()
    data = jax.export.export(jax.jit(softmax), disabled_checks=checks)(x).serialize()
    with pytest.raises(Exception, match=r"another build of jaxlstm\. Build it again"):
        jax.block_until_ready(jax.export.deserialize(data).call(x))
