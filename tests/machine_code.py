"""Reads the machine code that nvcc made, and prices a kernel's time loop from it."""

import dataclasses
import functools
import importlib.metadata
import os
import re
import subprocess

import pytest

# An instruction is 128 bits, printed in two halves. The compiler's schedule is at the top.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;\s*/\* 0x\w{16} \*/\s*/\* 0x(\w{16})")
SCHEDULE_SHIFT = 41
SCOREBOARDS, NO_SCOREBOARD = 6, 7

# Cycles until a result can be read. Those of the loads are from Luo et al., arXiv 2402.13499.
LATENCIES = {"LDS": 29, "LDG": 480}
OTHER_LATENCY = 20


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: int
    text: str
    schedule: int

    @property
    def is_conditional(self):
        return self.text.startswith("@")

    @property
    def opcode(self):
        """With its modifiers, as in LDG.E.128."""
        return self.text.split()[self.is_conditional]

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def target(self):
        """Where a branch goes."""
        return int(self.text.rpartition("0x")[2], 16) if self.name == "BRA" else None


def installed(package):
    """The files of a package that .ci/run installs."""
    try:
        return importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        assert "cuda" not in os.environ.get("JAXLSTM_REQUIRE", "").split()
        pytest.skip(f"{package} is not installed")


def dump(path, *flags):
    (program,) = (f.locate() for f in installed("nvidia-cuda-cuobjdump") if f.name == "cuobjdump")
    return subprocess.check_output([program, *flags, path], text=True)


@functools.cache
def kernels(path, architecture="sm_90"):
    """The instructions of each kernel in a module or a cubin, by its demangled name."""
    _, *parts = dump(path, "-sass", "-arch", architecture).split("Function : ")
    mangled = "\n".join(part.split(maxsplit=1)[0] for part in parts)
    names = subprocess.check_output(["c++filt"], input=mangled, text=True).splitlines()
    return {
        re.sub(r"jaxlstm::|cuda::|\(anonymous namespace\)::", "", name): [
            Instruction(int(address, 16), text, int(upper, 16) >> SCHEDULE_SHIFT)
            for address, text, upper in INSTRUCTION.findall(part)
            if text != "NOP"
        ]
        for name, part in zip(names, parts, strict=True)
    }
