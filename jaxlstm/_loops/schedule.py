"""Orders a loop's instructions into phases and stages, and finds room for their values.

ffi/cpu/simd/loop/program.h is the other side, and says what those are.
"""

import collections
import dataclasses
import enum
from collections.abc import Sequence

import numpy as np

from jaxlstm._loops import fusing
from jaxlstm._loops.instructions import PRODUCTS, SUMS, Instruction, Place
from jaxlstm._loops.translate import Translation
from jaxlstm._loops.views import Memory, Storage


class Phase(enum.IntEnum):
    BEFORE_STEPS = 0
    EACH_STEP = 1
    AFTER_STEPS = 2
    SUMS = 3


Stage = tuple[Phase, int]  # its level is odd for products, and even for work within rows


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The instructions in the order in which they run, and the scratch that they name."""

    stages: dict[Instruction, Stage]
    scratch: list[Memory]

    def encode(self, buffers: Sequence[Memory], operations: Sequence[str]) -> dict[str, np.ndarray]:
        """The attributes of the FFI call, whose arguments and results are `buffers`."""
        numbers = {memory: number for number, memory in enumerate([*buffers, *self.scratch])}
        stages = {stage: number for number, stage in enumerate(sorted(set(self.stages.values())))}
        words: list[int] = []
        for instruction, stage in self.stages.items():
            words += operations.index(instruction.operation), stage[0], stages[stage]
            words += instruction.outer, instruction.inner, instruction.depth, instruction.stride
            for place in (instruction.to, *instruction.sources, *[instruction.to] * 3)[:5]:
                words += numbers[place.memory], *place[1:]
        scratch = [(memory.storage, memory.width) for memory in self.scratch]
        return {
            "instructions": np.array(words, np.int64),
            "scratch": np.array(scratch, np.int64).ravel(),
        }


def make(translation: Translation, has_chunks: bool) -> Schedule:
    """Without chunks of steps, no work can be saved up, and all of it is in each step."""
    carries, writer = {buffer.memory for buffer in translation.carries}, translation.writer
    instructions = fusing.without_unread(writer.instructions)
    phases = (
        _phases(instructions, carries)
        if has_chunks
        else dict.fromkeys(instructions, Phase.EACH_STEP)
    )
    instructions, phases = _with_old_carries_kept(instructions, carries, phases)
    stages = _stages(instructions, carries, phases)
    # Sums with the same right operand lie together, so that it is packed once for them all.
    rights = {i.sources[1]: n for n, i in enumerate(instructions) if i.operation in SUMS}
    ordered = sorted(
        instructions, key=lambda i: (stages[i], rights[i.sources[1]] if i.operation in SUMS else 0)
    )
    one = Place(writer.constants, writer.constant(1.0).offset, 0, 0)
    ordered = fusing.fused({instruction: stages[instruction] for instruction in ordered}, one)
    stages = {instruction: stages[instruction] for instruction in _without_copies(ordered, carries)}
    return Schedule(stages, _allocate(stages))


def _dependencies(
    instructions: Sequence[Instruction], carries: set[Memory]
) -> dict[Instruction, list[Instruction]]:
    """For each instruction, those that write what it reads, within the same step."""
    writers: dict[Memory, list[Instruction]] = collections.defaultdict(list)
    for instruction in instructions:
        if instruction.to.memory not in carries:
            writers[instruction.to.memory].append(instruction)
    return {i: [w for source in i.sources for w in writers[source.memory]] for i in instructions}


def _waiting(instructions: Sequence[Instruction], carries: set[Memory]) -> set[Instruction]:
    waiting: set[Instruction] = set()
    for instruction, needs in _dependencies(instructions, carries).items():
        places = instruction.to, *instruction.sources
        if any(place.memory in carries for place in places) or not waiting.isdisjoint(needs):
            waiting.add(instruction)
    return waiting


def _phases(instructions: Sequence[Instruction], carries: set[Memory]) -> dict[Instruction, Phase]:
    """Only products gain from leaving the steps. They take along just what they have to."""
    needs, waiting = _dependencies(instructions, carries), _waiting(instructions, carries)
    early = {i for i in instructions if i.operation in PRODUCTS and i not in waiting}
    feeding = {instruction for instruction in instructions if instruction.to.memory in carries}
    for instruction in reversed(instructions):
        for group in (early, feeding):
            if instruction in group:
                group.update(needs[instruction])
    phases: dict[Instruction, Phase] = {}
    for instruction in instructions:
        is_late = instruction.operation in PRODUCTS and instruction not in feeding
        if instruction.operation in SUMS:
            phases[instruction] = Phase.SUMS
        elif instruction in early:
            phases[instruction] = Phase.BEFORE_STEPS
        elif is_late or any(phases[other] == Phase.AFTER_STEPS for other in needs[instruction]):
            phases[instruction] = Phase.AFTER_STEPS
        else:
            phases[instruction] = Phase.EACH_STEP
    return phases


def _with_old_carries_kept(
    instructions: list[Instruction], carries: set[Memory], phases: dict[Instruction, Phase]
) -> tuple[list[Instruction], dict[Instruction, Phase]]:
    """What runs after the steps has to read a copy of the carry that each step had."""
    copies: dict[Memory, Memory] = {}
    for instruction in instructions:
        if phases[instruction] > Phase.EACH_STEP:
            instruction.sources = tuple(
                place._replace(memory=copies.setdefault(place.memory, Memory(place.memory.width)))
                if place.memory in carries
                else place
                for place in instruction.sources
            )
    copying = [
        Instruction("copy", 1, carry.width, Place(copy, 0), (Place(carry, 0),))
        for carry, copy in copies.items()
    ]
    return copying + instructions, phases | dict.fromkeys(copying, Phase.EACH_STEP)


def _stages(
    instructions: Sequence[Instruction], carries: set[Memory], phases: dict[Instruction, Phase]
) -> dict[Instruction, Stage]:
    """Each instruction runs as soon as it can, unless it need not wait for a carry at all."""
    needs, levels = _dependencies(instructions, carries), dict[Instruction, int]()
    readers: dict[Memory, list[Instruction]] = collections.defaultdict(list)
    for instruction in instructions:
        earlier = needs[instruction] + readers[instruction.to.memory]  # of a carry's old value
        level = max((levels[i] for i in earlier if phases[i] == phases[instruction]), default=0)
        level += level % 2
        levels[instruction] = (level + (instruction.operation in PRODUCTS)) * (
            instruction.operation not in SUMS
        )
        for source in instruction.sources:
            readers[source.memory].append(instruction)

    # The others run as late as they can, so that their values may never leave the nearest cache.
    waiting = _waiting(instructions, carries)
    for instruction in reversed(instructions):
        if instruction in waiting or phases[instruction] != Phase.EACH_STEP:
            continue
        later = [levels[i] for i in readers[instruction.to.memory] if phases[i] == Phase.EACH_STEP]
        if later and instruction.operation not in PRODUCTS:
            levels[instruction] = min(later) // 2 * 2
    return {instruction: (phases[instruction], levels[instruction]) for instruction in instructions}


def _without_copies(instructions: Sequence[Instruction], carries: set[Memory]) -> list[Instruction]:
    """Where a whole value is copied into a result or a concatenation, it is made there instead."""
    moved: dict[Memory, Place] = {}
    kept = []
    for instruction in instructions:
        (source, *_), to = instruction.sources, instruction.to
        is_whole = source.offset == 0 and instruction.inner == source.memory.width
        if (
            (instruction.operation, instruction.outer) == ("copy", 1)
            and (is_whole and source.inner_stride == to.inner_stride == 1)
            and (source.memory.storage is None and source.memory not in moved)
            and to.memory not in carries
        ):
            moved[source.memory] = to
        else:
            kept.append(instruction)

    def follow(place: Place) -> Place:
        while home := moved.get(place.memory):
            place = place._replace(memory=home.memory, offset=home.offset + place.offset)
        return place

    for instruction in kept:
        instruction.to = follow(instruction.to)
        instruction.sources = tuple(map(follow, instruction.sources))
    return kept


def _allocate(stages: dict[Instruction, Stage]) -> list[Memory]:
    """Gives each scratch memory its storage. Within a stage, a dead value's room is used again."""
    users: dict[Memory, list[Instruction]] = collections.defaultdict(list)
    for instruction in stages:
        for place in (instruction.to, *instruction.sources):
            if place.memory.storage is None:
                users[place.memory].append(instruction)
    for memory, its_users in users.items():
        (_, level), *others = used_in = {stages[user] for user in its_users}
        if not others and level % 2 == 0:
            memory.storage = Storage.TILE
        else:
            is_within_a_step = all(phase == Phase.EACH_STEP for phase, _ in used_in)
            memory.storage = Storage.STEP if is_within_a_step else Storage.CHUNK

    homes: dict[Memory, Memory] = {}
    free: dict[int, list[Memory]] = collections.defaultdict(list)  # by width
    for instruction in stages:
        places = instruction.to, *instruction.sources
        tiles = dict.fromkeys(p.memory for p in places if p.memory.storage == Storage.TILE)
        for memory in tiles:
            if memory not in homes:
                homes[memory] = free[memory.width].pop() if free[memory.width] else memory
        for memory in tiles:
            if users[memory][-1] is instruction:
                free[memory.width].append(homes[memory])
        instruction.to, *sources = (
            p._replace(memory=homes.get(p.memory, p.memory)) for p in places
        )
        instruction.sources = tuple(sources)
    return [memory for memory in users if homes.get(memory, memory) is memory]
