"""Identifies the card, the driver and the build that this process would run the kernels with."""

import functools
import hashlib
import pathlib
import re
from typing import Any

import jax
import jax.extend
import jaxlib

from jaxlstm._runtime import extension
from jaxlstm._runtime.trials.types import Setup

_DRIVER_VERSION = pathlib.Path("/proc/driver/nvidia/version")


def devices() -> list[jax.Device]:
    """This process's NVIDIA GPUs, if JAX has any."""
    try:
        return jax.local_devices(backend=extension.PLATFORMS["cuda"])
    except RuntimeError:
        return []


def absent_card(backend: Any) -> str | None:
    """The card that a backend compiles for, if it is one of `jax.experimental.topologies`."""
    if backend is None or backend in jax.extend.backend.backends().values():
        return None
    return backend.devices()[0].device_kind or "an unnamed card"


def setup(device: jax.Device) -> Setup:
    module: Any = extension.load("cuda").module
    return Setup(device.device_kind, _driver(device), _digest(module.__file__), jaxlib.__version__)


def kernels() -> str:
    """A digest of the kernels' source, which unlike `Setup.build` is the same for every build."""
    module = extension.load("cuda").module
    assert module is not None
    return module.source_digest


def _driver(device: jax.Device) -> str:
    """JAX knows only the version of CUDA, which has to do where Linux does not tell, as in WSL."""
    text = _DRIVER_VERSION.read_text("utf-8") if _DRIVER_VERSION.exists() else ""
    version = re.search(r"\d+(\.\d+)+", text)
    return version[0] if version else " ".join(device.client.platform_version.split())


@functools.cache
def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
