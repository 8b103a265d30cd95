"""Builds the CUDA module for the CPU, and puts it in the real one's place."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pathlib
from unittest import mock

import builds
import jax

from jaxlstm._runtime import extension


@functools.cache
def load():
    folder = builds.cmake(pathlib.Path(__file__).parent)
    spec = importlib.machinery.PathFinder.find_spec("cuda_emulator._cuda", [str(folder)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for target, handler in module.targets().items():
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return module


@contextlib.contextmanager
def installed():
    """Makes `implementation="cuda"` lower as it does for a GPU, but to the emulator."""
    real, emulated = extension.load, extension.Extension(load())
    with (
        mock.patch.dict(extension.PLATFORMS, cuda="cpu"),
        mock.patch.object(extension, "load", lambda n: emulated if n == "cuda" else real(n)),
    ):
        yield
