"""Makes `auto` take the CPU for a GPU whose kernels run on the emulator, in child processes too.

A Python that has `SITE` on its path and `environment()` among its variables starts that way.
"""

import contextlib
import pathlib
from unittest import mock

import cuda_emulator

from jaxlstm._runtime import dispatch

SITE = pathlib.Path(__file__).with_name("site")


@contextlib.contextmanager
def installed():
    with cuda_emulator.installed(), mock.patch.dict(dispatch.FASTEST, cpu="cuda"):
        yield


def environment():
    """Builds the emulator if need be."""
    return {"EMULATOR_BUILD": str(pathlib.Path(cuda_emulator.load().__file__).parent)}
