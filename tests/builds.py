"""Builds the native code that only tests use."""

import fcntl
import functools
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import zlib

import jax

ROOT = pathlib.Path(__file__).parents[1]


@functools.cache
def cmake(source, *settings):
    """Returns the build folder. There is one for each Python, JAX and set of flags."""
    program = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    settings = f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release", *settings
    key = zlib.crc32(repr((settings, jax.__version__, os.environ.get("CXXFLAGS"))).encode())
    folder = ROOT / "build" / f"{source.name}-{key:08x}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the build
        subprocess.run([program, "-S", source, "-B", folder, *settings], check=True)
        subprocess.run([program, "--build", folder, "--parallel", "2"], check=True)
    return folder
