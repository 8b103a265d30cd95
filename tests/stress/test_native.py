"""The kernels under sanitizers, and on 64-bit Arm."""

import os
import pathlib
import re
import shutil
import subprocess

import builds
import numpy as np
import pytest
from oracle import assert_close
from processes import TESTS, python

from jaxlstm._runtime import extension

KERNELS = pathlib.Path(__file__).with_name("kernels")
INSTRUCTION_SETS = extension.load("simd").module.instruction_sets()
MEMORY = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def results(*command):
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [
        (dtype, np.array(values, float)) for dtype, *values in map(str.split, text.splitlines())
    ]


def assert_right(*command):
    """Against the ordinary build on one thread, whose source the suite holds to float64."""
    expected = results(builds.cmake(KERNELS) / "kernels", "baseline", "1")
    assert len(expected) > 200
    for (dtype, actual), (_, wanted) in zip(results(*command), expected, strict=True):
        assert_close(actual, wanted, dtype)


def with_flags(flags):
    return builds.cmake(KERNELS, f"-DCMAKE_CXX_FLAGS={flags}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")


@pytest.mark.parametrize("flags", [MEMORY, "-fsanitize=thread"], ids=["memory", "threads"])
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("threads", ["2", "7", "64"])
def test_cpu_kernels_are_clean(flags, instruction_set, threads):
    # ThreadSanitizer cannot start if addresses are as random as newer kernels make them.
    assert_right("setarch", "-R", with_flags(flags) / "kernels", instruction_set, threads)


def preloaded():
    """The variables under which Python can load a module that has AddressSanitizer."""
    paths = (
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    # Python frees little. XLA's compiler allocates so often that recording each stack is slow.
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}


def test_drawn_loops_and_streams_are_clean(tmp_path):
    flags = f"-DCMAKE_CXX_FLAGS={MEMORY}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"
    folder = builds.cmake(builds.ROOT, *flags, "-DJAXLSTM_ONEDNN=OFF", "-DJAXLSTM_CUDA=OFF")
    shutil.copytree(
        builds.ROOT / "jaxlstm", tmp_path / "jaxlstm", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copy(next(folder.glob("_simd*.so")), tmp_path / "jaxlstm")
    files = [TESTS / f"test_{name}.py" for name in ("loop_properties", "loop_functions", "stream")]
    count = os.environ.get("JAXLSTM_LOOPS", "2000")
    result = python(
        *("-m", "pytest", "-q", "-n", "auto", *files, "-k", "not fork"),
        package=tmp_path,
        timeout=20_000,
        JAXLSTM_LOOPS=count,
        JAXLSTM_REQUIRE="simd",
        **preloaded(),
    )
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > int(count)


def test_emulated_cuda_kernels_are_clean():
    # The emulator's threads are fibers, whose stacks AddressSanitizer cannot follow.
    flags = {"CXXFLAGS": f"{MEMORY} --param=asan-stack=0"}
    build = "import builds; builds.cmake(builds.ROOT / 'tests/cuda_emulator')"
    python("-c", build, timeout=3000, **flags)
    result = python(
        TESTS.parent / "tools/check_kernels.py",
        timeout=3000,
        **preloaded(),
        **flags,
    )
    assert "softmax and cross-entropy" in result.stdout


@pytest.mark.parametrize("threads", ["1", "3"])
def test_arm(threads):
    if not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    folder = builds.cmake(
        KERNELS,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    assert_right(
        "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "kernels", "baseline", threads
    )
