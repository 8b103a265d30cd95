"""The kernels under sanitizers, and on 64-bit Arm."""

import pathlib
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


def test_emulated_cuda_kernels_are_clean():
    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    # The emulator's threads are fibers, whose stacks AddressSanitizer cannot follow.
    flags = {"CXXFLAGS": f"{MEMORY} --param=asan-stack=0"}
    build = "import builds; builds.cmake(builds.ROOT / 'tests/cuda_emulator')"
    python("-c", build, timeout=3000, **flags)
    result = python(
        TESTS.parent / "tools/check_kernels.py",
        timeout=3000,
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit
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
