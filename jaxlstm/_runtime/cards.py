"""What the CUDA module finds on this machine, and whether our kernels can run on it."""

import functools
import warnings
from types import ModuleType
from typing import Any

import jax

from jaxlstm._runtime import extension

_OLDEST_CAPABILITY = 80


def _first_card() -> jax.Device | None:
    """This process's first NVIDIA GPU, or None if JAX is not using one."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


@functools.cache  # so that it warns once
def warn_if_not_built() -> None:
    """For a call that is left to plain JAX on a GPU. A module that cannot load has warned."""
    cuda = extension.load("cuda")
    if not cuda.was_built and _first_card() is not None:
        message = (
            f"jaxlstm runs in plain JAX on this GPU, because its CUDA module was {cuda.error}."
        )
        warnings.warn(message, stacklevel=1)


@functools.cache
def _find(module: ModuleType) -> Any:
    return module.find_cards()


@functools.cache
def _measure(module: ModuleType) -> Any:
    """The limits of this process's first card, as its handlers will find them.

    It is a string if the build has no code that runs on the card. It is None if JAX is not using a
    card, or if the card is too full to be asked, which says nothing about the build.
    """
    if not _find(module).devices or (card := _first_card()) is None:
        return None
    try:
        return module.measure_card(card.local_hardware_id)
    except MemoryError:
        return None
    except RuntimeError as error:
        return f"this build has no code that the GPU and its driver can run ({error})"


def too_old(module: ModuleType) -> str | None:
    """Why the card or driver that is present cannot run the kernels. Absence is no reason."""
    cards = _find(module)
    if cards.driver_too_old:
        return f"the NVIDIA driver is too old for this build ({cards.error})"
    oldest = min((device.capability for device in cards.devices), default=_OLDEST_CAPABILITY)
    if oldest < _OLDEST_CAPABILITY:
        return f"it needs sm_{_OLDEST_CAPABILITY} or later, but this GPU is sm_{oldest}"
    measured = _measure(module)
    return measured if isinstance(measured, str) else None


def why_unusable(module: ModuleType) -> str | None:
    """Why the kernels cannot run here and now."""
    if reason := too_old(module):
        return reason
    if not _find(module).devices:
        return f"it was built, but found no GPU: {_find(module).error}"
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return f"it was built, but JAX has no CUDA backend: {error}"
    return None


def planning_device(module: ModuleType) -> tuple[str, Any]:
    """A description and the limits of the first card, or of an H100 if there is none."""
    if devices := _find(module).devices:
        measured = _measure(module)
        device = measured if isinstance(measured, module.Device) else devices[0]
        return f"an sm_{device.capability} GPU", device
    return "an H100, as no GPU is present", h100(module)


def h100(module: ModuleType) -> Any:
    return module.Device(
        capability=90,
        multiprocessors=132,
        shared_bytes=227 << 10,
        cluster_blocks=16,
        cooperative=True,
    )
