"""Loads the native modules, registers their FFI targets, and keeps the reason when one cannot."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax

PLATFORMS = {"simd": "cpu", "onednn": "cpu", "cuda": "cuda"}
"""The JAX platform of each native implementation."""

_NOT_BUILT = {
    "simd": "the package was not compiled; install it with pip",
    "onednn": "not built: CMake found no oneDNN 3.x, or JAXLSTM_ONEDNN was OFF",
    "cuda": (
        "not built: CMake found no working nvcc 12 or later, or JAXLSTM_CUDA was OFF. To build it "
        "with an nvcc from PyPI, run `JAXLSTM_CUDA=PIP pip install --force-reinstall --no-deps .` "
        "in jaxlstm's source"
    ),
}


@dataclasses.dataclass(frozen=True)
class Extension:
    """A native module with its targets registered, or the reason why there is none."""

    module: ModuleType | None = None
    error: str | None = None
    was_built: bool = True


class _LibraryLeftOutError(Exception):
    """The installer did not put oneDNN's library anywhere. That is no fault, so nothing warns."""


@functools.cache
def load(implementation: str) -> Extension:
    """Loads one implementation's module. One that was built but fails gives a warning."""
    name = f"jaxlstm._{implementation}"
    if importlib.util.find_spec(name) is None:
        return Extension(error=_NOT_BUILT[implementation], was_built=False)
    try:
        needs_onednn = implementation == "onednn"
        module = _import_with_onednn_wheel(name) if needs_onednn else importlib.import_module(name)
        _check_abi(module.ffi_version)
    except _LibraryLeftOutError as error:
        return Extension(error=str(error))
    except (ImportError, OSError) as error:
        warnings.warn(f"jaxlstm cannot load {implementation!r}: {error}", stacklevel=2)
        return Extension(error=f"failed to load: {error}")
    if implementation == "simd" and (choice := os.environ.get("JAXLSTM_INSTRUCTION_SET")):
        if choice not in module.instruction_sets():
            raise ValueError(
                f"JAXLSTM_INSTRUCTION_SET must be one of {module.instruction_sets()} on this CPU, "
                f"but is {choice!r}."
            )
        module.use_instruction_set(choice)
    for target, handler in module.targets().items():
        jax.ffi.register_ffi_target(target, handler, "CUDA" if implementation == "cuda" else "cpu")
    return Extension(module)


def ffi_call(
    target: str,
    results: jax.ShapeDtypeStruct | Sequence[jax.ShapeDtypeStruct],
    vmap_method: str | None = None,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """`jax.ffi.ffi_call` of a target of ours, whose name is jaxlstm_<implementation>_<the rest>.

    The call names the build that it is for, and a handler of any other build refuses it.
    `aliases` maps the position of an operand to that of a result that takes its buffer.
    """
    module = load(target.split("_")[1]).module
    assert module is not None
    call = jax.ffi.ffi_call(target, results, vmap_method=vmap_method, input_output_aliases=aliases)
    return functools.partial(call, _build=module.build)


@contextlib.contextmanager
def _keeping_affinity() -> Iterator[None]:
    """With OMP_PROC_BIND set, OpenMP pins the thread that loads it, and so all its later ones."""
    if sys.platform != "linux":
        yield
        return
    cores = os.sched_getaffinity(0)
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != cores:
            os.sched_setaffinity(0, cores)


@_keeping_affinity()
def _import_with_onednn_wheel(name: str) -> ModuleType:
    """Imports a module that needs libdnnl.

    One built on the user's own oneDNN finds it through its run path. The wheel's copy lies outside
    the dynamic linker's search path, so it has to be loaded first.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if not str(error).startswith("libdnnl.so.3:"):  # one was found, and its fault must show
            raise
        ctypes.CDLL(_onednn_of_the_wheel())
        return importlib.import_module(name)


def _onednn_of_the_wheel() -> str:
    files = importlib.metadata.files("onednn-cpu-gomp") or ()
    for path in (str(file.locate()) for file in files if file.name == "libdnnl.so.3"):
        if os.path.exists(path):
            return path
    raise _LibraryLeftOutError(
        "onednn-cpu-gomp is installed without its libdnnl.so.3, which `pip install --target` "
        "leaves out; install into a virtual environment to use it"
    )


def _check_abi(built: tuple[int, int]) -> None:
    """Registering a handler that is newer than jaxlib would stop JAX's backend from starting."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    if built[0] != major or built[1] > minor:
        raise ImportError(
            f"it was built for XLA FFI {built[0]}.{built[1]}, but this jaxlib has {major}.{minor}; "
            "upgrade JAX or rebuild jaxlstm"
        )
