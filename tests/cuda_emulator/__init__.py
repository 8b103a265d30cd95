"""Builds the CUDA module for the CPU, and puts it in the real one's place."""

import contextlib
import fcntl
import functools
import importlib.machinery
import importlib.util
import pathlib
import shutil
import subprocess
import sys
import sysconfig
from unittest import mock

import jax

from jaxlstm import _extension

SOURCE = pathlib.Path(__file__).parent
BUILD = (
    SOURCE.parents[1] / "build" / f"cuda_emulator-{sys.implementation.cache_tag}-{jax.__version__}"
)


@functools.cache
def load():
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    settings = f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the build
        subprocess.run([cmake, "-S", SOURCE, "-B", BUILD, *settings], check=True)
        subprocess.run([cmake, "--build", BUILD, "--parallel", "2"], check=True)
    spec = importlib.machinery.PathFinder.find_spec("cuda_emulator._cuda", [str(BUILD)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for target, handler in module.targets().items():
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return module


@contextlib.contextmanager
def installed():
    """Makes `implementation="cuda"` lower as it does for a GPU, but to the emulator."""
    real, emulated = _extension.load, _extension.Extension(load())
    with (
        mock.patch.dict(_extension.PLATFORMS, cuda="cpu"),
        mock.patch.object(_extension, "load", lambda n: emulated if n == "cuda" else real(n)),
    ):
        yield
