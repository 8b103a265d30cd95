"""The sizes at which plain JAX is faster or smaller than `simd`, and `auto` therefore takes it."""

from typing import NamedTuple

from jaxlstm._recurrence import cpu
from jaxlstm._recurrence.types import MATRICES, is_training
from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import typical_sizes

ONE_STEP = "one step is too little to repay a native call"

# The limits below are where `steps`, `short_calls` and `tiny` in benchmarks/idioms.py show that
# simd falls behind plain JAX. Its backward pass packs the weights at every call.
_SMALL_WEIGHTS = 1 << 14  # elements: fewer are packed in no time
_CACHED_WEIGHTS = 1 << 20  # elements: more are packed at the speed of memory
_LEAST_WORK = 1 << 14  # multiply-adds in a single step: fewer take less time than a call
# XLA is much quicker in float32 than in 16-bit types. In a loop of steps, it stays ahead up to this
# work if a core's cache holds the weights, or if there are too few units to fill a vector.
_MOST_PLAIN_FLOAT32_WORK, _VECTOR_UNITS = 1 << 20, 16
_CORE_WEIGHTS = 1 << 18  # elements: fewer stay in a core's cache from one step to the next
_UNCACHED_WEIGHTS = 1 << 23  # elements: these come from memory at every step
FEW_UNITS = 2  # no more than this leave nearly all of a vector idle
_FEWEST_ROWS_FOR_A_READ = 4  # fewer wait for the weights, and not for their arithmetic
_MOST_MEMORY = 1.2  # times that of plain JAX


def why_slower(operands: Arrays, results: Types) -> str | None:
    if "recurrent_kernel_scales" in operands:  # XLA would unpack the matrices at every call
        return None
    work = _Work.of(operands)
    steps, rows, weights = work.steps, work.rows, sum(work.weights.values())
    if steps == 1 and rows * weights < _LEAST_WORK:
        return f"{ONE_STEP} at this size"
    if steps == 1 and _plain_float32_step_wins(operands, work):
        return "plain JAX is as fast for one step of this size in float32"
    if weights >= _SMALL_WEIGHTS and is_training(operands, results):
        fewest = 128 if steps <= 2 else 32 if weights > _CACHED_WEIGHTS else 16
        if steps * rows < fewest:
            return f"{steps} steps of {rows} row(s) do not repay packing the weights for simd"
    # simd fills a vector with units, and XLA with rows. XLA also compiles the smallest loops whole.
    if work.units <= FEW_UNITS or (rows * work.units <= 4 and not is_training(operands, results)):
        return f"{work.units} unit(s) would leave most of simd's lanes idle"
    gradients = axes.select(results, *MATRICES).values()
    every_model = set(cpu.model_axes(operands, results))
    if any(not every_model <= set(gradient.axes) for gradient in gradients):
        return "simd would form the gradient of a shared kernel once for each mapped matrix"
    if _rereads_a_shared_matrix(operands, work):
        return "simd would read a shared matrix once for each mapped one, with few rows to use it"
    if not is_training(operands, results) and _holds_x_beside_mapped_matrices(operands, work):
        return "plain JAX is done with x before it needs the mapped recurrent kernels"
    return None


def why_tangents_are_slower(operands: Arrays, _: Types) -> str | None:
    """Tangents need no packing, and in plain JAX they are slow beside any native pass."""
    units = typical_sizes(operands)["units"]
    return f"{units} unit(s) would leave most of simd's lanes idle" if units <= FEW_UNITS else None


class _Work(NamedTuple):
    """A call's sizes on one device. A *model* is the rows that share all their matrices."""

    steps: int
    rows: int  # of each model
    models: int
    units: int
    weights: dict[str, int]  # the elements of each of a model's matrices

    @classmethod
    def of(cls, operands: Arrays) -> "_Work":
        sizes = typical_sizes(operands)
        models = axes.count(cpu.model_axes(operands, {}), sizes)
        rows = axes.count(filter(axes.is_batch_or_mapped, sizes), sizes) // max(models, 1)
        matrices = axes.select(operands, *MATRICES).items()
        weights = {name: axes.count(matrix.axes[-2:], sizes) for name, matrix in matrices}
        return cls(sizes["time"], rows, models, sizes["units"], weights)


def _plain_float32_step_wins(operands: Arrays, work: _Work) -> bool:
    """A call cannot know whether it is in a loop. Outside one, XLA wakes its threads for each
    product, and simd is ahead at much smaller sizes. This takes simd where it is level in both."""
    floats = axes.select(operands, "x", *MATRICES).values()
    weights = sum(work.weights.values())
    if any(array.value.dtype != "float32" for array in floats):
        return False
    if weights >= _CORE_WEIGHTS:  # XLA's product of one row streams them from memory faster
        return work.rows == 1 and weights >= _UNCACHED_WEIGHTS
    # All the mapped models share the cost of one call.
    is_small = work.models * work.rows * weights <= _MOST_PLAIN_FLOAT32_WORK
    return is_small or work.units < _VECTOR_UNITS


def _rereads_a_shared_matrix(operands: Arrays, work: _Work) -> bool:
    """If `vmap` maps only some matrices, XLA multiplies all the models' rows by another at once."""
    sizes = typical_sizes(operands)
    for name, elements in work.weights.items():
        readers = work.models // axes.count(axes.mapped_axes([operands[name]]), sizes)
        is_read_once = name == "kernel" or work.steps == 1  # and otherwise at every step
        rows = work.rows * work.steps if is_read_once else work.rows
        is_large = elements >= _SMALL_WEIGHTS if is_read_once else elements > _CORE_WEIGHTS
        if is_large and rows < _FEWEST_ROWS_FOR_A_READ <= readers:
            return True
    return False


def _holds_x_beside_mapped_matrices(operands: Arrays, work: _Work) -> bool:
    """A call needs all its operands at once. XLA first turns a wide x into the narrower sums, and
    can then compute the mapped recurrent kernels in its place."""
    sizes, mapped = typical_sizes(operands), axes.mapped_axes([operands["recurrent_kernel"]])
    if not mapped or axes.mapped_axes([operands["kernel"]]):
        return False
    x, matrices = (axes.count(operands[name].axes, sizes) for name in ("x", "recurrent_kernel"))
    sums = work.models * work.rows * work.steps * sizes["gates"]
    return x + matrices > _MOST_MEMORY * max(x + sums, matrices + 2 * sums)
