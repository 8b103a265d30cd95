"""Joins pairs of instructions into one, which saves a value its trip through the cache."""

import collections
from collections.abc import Hashable, Mapping

from jaxlstm._loops.instructions import Instruction, Place
from jaxlstm._loops.views import Memory

# By the operation that makes an operand, and the one that reads it.
_JOINED = {("mul", "add"): "mul_add", ("mul", "mul"): "mul_mul", ("add", "add"): "add_add"}


def without_unread(instructions: list[Instruction]) -> list[Instruction]:
    read: set[Memory] = set()
    kept = []
    for instruction in reversed(instructions):
        if instruction.to.memory.storage is not None or instruction.to.memory in read:
            read.update(source.memory for source in instruction.sources)
            kept.append(instruction)
    return kept[::-1]


def fused(stages: Mapping[Instruction, Hashable], one: Place) -> list[Instruction]:
    """`stages` has the instructions in order, and `one` holds the constant 1."""
    uses = collections.Counter(p.memory for i in stages for p in (i.to, *i.sources))
    writers = {i.to: i for i in stages if i.to.memory.storage is None}

    def maker(reader: Instruction, source: Place) -> Instruction | None:
        """The instruction that writes just this operand, if nothing else reads it."""
        writer = writers.get(source)
        if writer is None or uses[source.memory] != 2 or stages[writer] != stages[reader]:
            return None
        return writer if (writer.outer, writer.inner) == (reader.outer, reader.inner) else None

    for instruction in stages:
        if len(instruction.sources) != 2:
            continue
        operation, (a, b) = instruction.operation, instruction.sources
        first, second = maker(instruction, a), maker(instruction, b)
        made_by = first and first.operation, second and second.operation
        if operation == "bit_xor" and made_by == ("threefry_first", "threefry_second"):
            if first and second and first.sources == second.sources:
                instruction.operation, instruction.sources = "threefry_xor", first.sources
        elif first and (joined := _JOINED.get((first.operation, operation))):
            instruction.operation, instruction.sources = joined, (*first.sources, b)
        elif second and (joined := _JOINED.get((second.operation, operation))):
            instruction.operation, instruction.sources = joined, (*second.sources, a)
        elif operation == "dot_inner" and first and made_by[0] == "mul" and b == one:
            instruction.sources = first.sources
    return without_unread(list(stages))
