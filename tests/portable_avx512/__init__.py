"""Gives `simd` the AVX-512 kernels on a CPU without them: the same source, widths and tiles."""

import ctypes
import pathlib

import builds


def add(module, name):
    library = ctypes.CDLL(str(builds.cmake(pathlib.Path(__file__).parent) / "libtables.so"))
    library.Table.restype = ctypes.c_void_p
    module.add_instruction_set(library.Table(name.encode()))
