"""Reads the machine code that nvcc made, and prices a kernel's time loop from it."""

import bisect
import collections
import dataclasses
import functools
import graphlib
import importlib.metadata
import os
import re
import subprocess
import typing

import pytest

# An instruction is 128 bits, printed in two halves. The compiler's schedule is at the top.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;\s*/\* 0x\w{16} \*/\s*/\* 0x(\w{16})")
SCHEDULE_SHIFT = 41
SCOREBOARDS, NO_SCOREBOARD = 6, 7

TRIES = "SYNCS.PHASECHK", "LDG.E.STRONG"  # of an mbarrier, and of a counter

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


def resource_reports(path):
    """What the kernels use, for each architecture that was built. One of those must be sm_90."""
    reports = collections.defaultdict(str)
    for part in dump(path, "-res-usage").split("Fatbin elf")[1:]:
        reports[re.search(r"arch = (sm_\d+)", part)[1]] += part
    assert "sm_90" in reports
    return reports.values()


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


class FastKernel(typing.NamedTuple):
    direction: str  # "Forward" or "Backward"
    arithmetic: str
    cell: str
    kernel: str
    width: int


@functools.cache
def fast_steps(module):
    """One step of each fast recurrent kernel, for sm_90."""
    pattern = re.compile(r"RecurFast<.*?(Forward|Backward)<(\w+), (\w+)<.*?\(Kernel\)(\d), (\d+)")
    return {
        FastKernel(*found.group(1, 2, 3), module.kernels[int(found[4])], int(found[5])): one_step(
            code
        )
        for name, code in kernels(module.__file__).items()
        if (found := pattern.search(name))
    }


def one_step(code):
    """The instructions of the longest way round a fast kernel's time loop.

    Every wait succeeds at its first try, so the inner loops that try again are left out.
    """
    addresses = [instruction.address for instruction in code]

    def successors(i):
        instruction = code[i]
        if instruction.opcode == "BRA.DIV":  # taken only by a warp that has diverged
            return [i + 1]
        is_certain = not instruction.is_conditional and "," not in instruction.text
        goes_on = not (instruction.name in ("BRA", "EXIT", "BPT") and is_certain) and i + 1 < len(
            code
        )
        jumps = (
            []
            if instruction.target is None
            else [bisect.bisect_left(addresses, instruction.target)]
        )
        return [i + 1] * goes_on + jumps

    def reachable(first, is_allowed):
        seen, pending = set(), successors(first)
        while pending:
            if (j := pending.pop()) not in seen and is_allowed(j):
                seen.add(j)
                pending += successors(j)
        return seen

    tries = (i for i, instruction in enumerate(code) if instruction.opcode.startswith(TRIES))
    retries = {i for i in tries if i in reachable(i, lambda j: code[j].name != "BAR")}

    # Only the time loop prefetches. It does so on a condition, so cut it at a barrier instead.
    prefetch = next(i for i, instruction in enumerate(code) if "PF2" in instruction.opcode)
    barriers = (i for i in reachable(prefetch, lambda _: True) if code[i].name == "BAR")
    start = min(i for i in barriers if prefetch in reachable(i, lambda _: True))
    before = collections.defaultdict(set)
    for i in reachable(start, lambda j: j not in retries):
        for after in successors(i):
            before[after].add(i)
    loop, pending = {start}, list(before[start])
    while pending:
        if (j := pending.pop()) not in loop:
            loop.add(j)
            pending += before[j]

    longest = {}
    for i in graphlib.TopologicalSorter({i: before[i] for i in loop - {start}}).static_order():
        longest[i] = (*max((longest[j] for j in before[i] if i != start), key=len, default=()), i)
    return [code[i] for i in max((longest[j] for j in before[start]), key=len)]


def cycles(step):
    """A model of one warp's time for a step, from the compiler's stall counts and scoreboards.

    Barriers are free, and no other warp is in the way. It prices a later time round the loop, so
    that waiting for the loads of the step before counts too.
    """
    now, ready, ends = 0, [0] * SCOREBOARDS, []
    for _ in range(3):
        for instruction in step:
            awaited = (ready[k] for k in range(SCOREBOARDS) if instruction.schedule >> (11 + k) & 1)
            now = max([now, *awaited])
            if (written := instruction.schedule >> 5 & 7) != NO_SCOREBOARD:
                is_priced = instruction.name in LATENCIES and not instruction.opcode.startswith(
                    TRIES
                )
                latency = LATENCIES[instruction.name] if is_priced else OTHER_LATENCY
                ready[written] = max(ready[written], now + latency)
            now += max(instruction.schedule & 15, 1)
        ends.append(now)
    return ends[-1] - ends[-2]
