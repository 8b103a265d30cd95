"""Estimates whether replacing a loop would cost time or memory.

The prices are in cycles of one core, for vectors of 16 floats. They are rough, and need only tell a
loop that gains from one that loses. `benchmarks/loops.py others` times loops on both sides of that.
"""

import collections
import math

from jaxlstm._loops import equations, independent, translate
from jaxlstm._loops.equations import bytes_of, size_of
from jaxlstm._loops.instructions import PRODUCTS, SUMS, Instruction
from jaxlstm._loops.parts import Parts
from jaxlstm._loops.program import Program
from jaxlstm._loops.types import Equation, Var
from jaxlstm._loops.views import Storage
from jaxlstm._runtime import extension
from jaxlstm._runtime.dispatch import typical_size

_LANES = 16
_MULTIPLY_ADD = 0.5  # of one vector
# For each vector, where an operation costs more than its trip through the nearest cache.
_DEAR = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "div", "sqrt"], 8),
    **dict.fromkeys(["erfc", "erf_inv", "threefry2x32", "threefry_xor"], 30),
    **dict.fromkeys(["sin", "cos", "pow"], 150),
}

_INSTRUCTION, _LINE, _REDUCED_LINE, _VECTOR = 35, 10, 20, 1.5  # to start each, or to pass one on
_CALL = 8000  # to check a program and set up its run, which the steps have to repay
_PACKED_VECTOR, _FAR_VECTOR = 14, 4.5  # of a matrix: to pack one, and to read one past the cache

# XLA compiles a loop that touches very few bytes as one function. In any other, each step starts
# several kernels, and packs each matrix again.
_XLA_FEW_BYTES = 1024
_XLA_STEP, _XLA_KERNEL, _XLA_REDUCTION, _XLA_PRODUCT = 200, 60, 400, 800  # to start each
_XLA_VECTOR, _XLA_MATRIX_VECTOR = 0.5, 6
_FREE = ("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "name", "stop_gradient")

# Splitting a loop stores what its parts pass on. That may take this much, or this many times the
# sequences that the loop reads and writes anyway.
_SPARE_BYTES, _SPARE_SEQUENCES = 64 << 20, 4


def why_native_loses(program: Program) -> str | None:
    if reason := why_too_large(program.parts):
        return reason
    # Without matrices there is less to gain, and both estimates are less sure.
    has_matrices = any(i.operation in (*PRODUCTS, *SUMS) for i in program.schedule.stages)
    if _native_cycles(program) * (1 if has_matrices else 1.5) < _xla_cycles(program.parts):
        return None
    return "XLA is estimated to be faster, as it is for tiny steps, narrow rows or few products"


def why_too_large(parts: Parts, is_all_at_once: bool = False) -> str | None:
    """If the parts before and after take all the steps at once, so do the products within them."""
    loop, stored = parts.flow.loop, _passed_on(parts)
    extra = bytes_of(stored)
    if is_all_at_once:
        work = (e for e in (*parts.before.equations, *parts.after.equations) if _is_stored(e))
        inner = set(equations.results_of(work)) - stored - set(loop.ys)
        extra += max((bytes_of([variable]) for variable in inner), default=0)
    if not is_too_much(extra, bytes_of([*loop.xs, *loop.ys]), loop.length):
        return None
    return (
        f"splitting it would store {extra * typical_size(loop.length) >> 20} MB for all its steps"
    )


def is_too_much(extra: int, sequences: int, length: int) -> bool:
    """Whether to refuse to store `extra` bytes a step, in a loop whose sequences have so many."""
    return extra * typical_size(length) > _SPARE_BYTES and extra > _SPARE_SEQUENCES * sequences


def _is_stored(equation: Equation) -> bool:
    """XLA fuses the simple operations, and never stores their results."""
    return equation.primitive.name in independent.PRODUCTS or bool(translate.lack(equation))


def _passed_on(parts: Parts) -> set[Var]:
    stacked = {*parts.before.outputs, *parts.core.outputs, *parts.after.outputs}
    return stacked - set(parts.flow.loop.ys)


def _native_cycles(program: Program) -> float:
    """For one step of the core."""
    simd = extension.load("simd").module
    assert simd is not None
    found, steps = program.translation.independent, typical_size(program.parts.flow.loop.length)
    models, rows = (
        math.prod(typical_size(found.sizes[name]) for name in names)
        for names in (found.models, found.rows)
    )
    row_bytes = 4 * sum(m.width for m in program.schedule.scratch if m.storage == Storage.TILE)
    tiles = math.ceil(rows / min(max(simd.tile_bytes // (row_bytes + 1), 1), simd.most_tile_rows))
    # A row that outgrows the caches is slower, and so large a row often leaves other cores idle.
    slowdown = 1 + (row_bytes > 2 * simd.tile_bytes) + 4 * (row_bytes > simd.cache_bytes)
    cycles, matrices = 0.0, collections.Counter[object]()
    for instruction in program.schedule.stages:
        vectors = instruction.outer * math.ceil(instruction.inner / _LANES)
        if instruction.operation in (*PRODUCTS, *SUMS):
            matrix = instruction.to if instruction.operation in SUMS else instruction.sources[1]
            matrices[matrix] = size = instruction.depth * math.ceil(instruction.inner / _LANES)
            arithmetic = rows * (vectors * max(instruction.depth * _MULTIPLY_ADD, 4) + _LINE)
            reading = size * _FAR_VECTOR * (size * _LANES * 4 > simd.cache_bytes)
            cycles += 3 * _INSTRUCTION + max(
                arithmetic, reading * (instruction.operation in PRODUCTS)
            )
            continue
        price = max(_DEAR.get(instruction.operation, 0), _VECTOR * slowdown)
        if _is_one_line(instruction):
            cycles += tiles * _INSTRUCTION + math.ceil(rows * instruction.inner / _LANES) * price
        else:
            line = _REDUCED_LINE if instruction.operation.endswith("_inner") else _LINE
            cycles += tiles * _INSTRUCTION + rows * (instruction.outer * line + vectors * price)
    packing = matrices.total() * _PACKED_VECTOR / steps
    passing_on = bytes_of(_passed_on(program.parts)) / _LANES
    return models * (cycles + packing) + passing_on + _CALL / steps


def _is_one_line(instruction: Instruction) -> bool:
    """Whether all the rows of a tile continue each other: see loop/workspace.cc."""
    places = instruction.to, *instruction.sources
    is_dense = (
        place.memory.width == instruction.inner
        or (place.memory.is_constant and place is not places[0])
        for place in places
    )
    return instruction.outer == 1 and all(is_dense)


def _xla_cycles(parts: Parts) -> float:
    """For the same work in one step of `lax.scan`."""
    core, loop = parts.core, parts.flow.loop
    work = [e for e in (*core.equations, *core.contractions) if e.primitive.name not in _FREE]
    stored = [*core.carries, *core.outputs, *core.totals, *equations.results_of(core.contractions)]
    read = [variable for variable in core.inputs if variable in loop.moving]
    is_one_function = 2 * bytes_of([*stored, *core.inputs]) <= _XLA_FEW_BYTES
    cycles = bytes_of([*stored, *read]) / 4 / _LANES * _VECTOR
    if not is_one_function:
        cycles += _XLA_STEP + _XLA_KERNEL * len(stored)
    # Without products between them, all the simple operations are one kernel.
    simple = _XLA_VECTOR * (1 + any(e.primitive.name in independent.PRODUCTS for e in work))
    for equation in work:
        vectors = math.ceil(max(map(size_of, (*equation.invars, *equation.outvars))) / _LANES)
        if equation.primitive.name in independent.PRODUCTS:
            cycles += _xla_product(equation, vectors) + _XLA_PRODUCT * (not is_one_function)
        elif equation.primitive.name.startswith(("reduce_", "arg")):
            is_along_lines = equation.invars[0].aval.ndim - 1 in equation.params.get("axes", ())
            cycles += vectors * _VECTOR + size_of(equation.outvars[0]) * _LINE * is_along_lines
            cycles += _XLA_REDUCTION * (not is_one_function)
        else:
            cycles += vectors * _DEAR.get(equation.primitive.name, simple)
    return max(cycles, 1)


def _xla_product(product: Equation, largest_vectors: int) -> float:
    left = product.invars[0].aval.shape
    (contracted, _), _ = product.params.get("dimension_numbers", (([-1], []), ()))
    depth = math.prod(typical_size(left[axis]) for axis in contracted)
    arithmetic = size_of(product.outvars[0]) * depth / _LANES * _MULTIPLY_ADD
    return 1.25 * arithmetic + largest_vectors * (_XLA_MATRIX_VECTOR if depth > 1 else _VECTOR)
