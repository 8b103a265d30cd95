"""What each implementation of a recurrent layer lacks, and where plain JAX is faster."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxlstm._recurrence import cpu, cuda, scanned
from jaxlstm._recurrence.types import MATRICES, Operands, Options
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.dispatch import Explanation, Request, lacks_type, typical_sizes
from jaxlstm._runtime.trials.types import Case

_ONE_STEP = "one step is too little to repay a native call"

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
_FEW_UNITS = 2  # no more than this leave nearly all of a vector idle
_FEWEST_ROWS_FOR_A_READ = 4  # fewer wait for the weights, and not for their arithmetic

# The model is rough, so it settles the choice only if a kernel would take this many times as long
# as the lean loop.
_CLEAR_MODELLED_LOSS = 2

# A trial runs the most of these steps that the call has. With fewer, it would time the launches and
# the loading of the weights. So it has fewer models and rows than a call that exceeds these sizes.
_STEPS_IN_A_TRIAL = 2, 8, 32
_MOST_OUTPUTS_IN_A_TRIAL = 1 << 24  # elements of y
_MOST_WEIGHTS_IN_A_TRIAL = 1 << 25  # elements of the recurrent kernels


def request(options: Options) -> Request:
    def lacks(name: str) -> str | None:
        if options.cuda_kernel == cuda.LEAN_LOOP and options.implementation == "auto":
            return "the lean loop is forced"
        if not isinstance(options.precision, tuple):
            return f"it cannot follow the dot algorithm in `precision`, {options.precision}"
        cell, missing = options.cell, []
        if options.quantized and name != "simd":
            return "it has no int8"
        if options.projected and name != "simd":
            missing += ["weights.projection"]
        if name == "onednn":
            missing += options.masking
        if name == "onednn" or cell.name is None:
            missing += cell.extras
        if missing:
            return "it does not support " + " or ".join(f"`{option}`" for option in missing)
        if name == "onednn" and cell.name != "lstm":
            return f"it has only the LSTM, and no {cell.name}"
        return lacks_type(name, options.dtype)

    case = functools.partial(cuda_case, options)
    return Request(options.implementation, lacks, _simd_loses, case, _is_training)


def tangents_request(options: Options) -> Request:
    """Only `simd` has a kernel for tangents. The others leave them to plain JAX."""
    passes = request(options)

    def lacks(name: str) -> str | None:
        return passes.lacks(name) if name == "simd" else "it has no kernel for tangents"

    return Request(
        passes.name if passes.name in ("auto", "simd") else "xla", lacks, _simd_loses_tangents
    )


def runs_in_passes(options: Options) -> bool:
    """Whether a call takes the two passes of gradient.py, and not the definition with JAX's own
    derivatives. It raises if an implementation that was asked for by name cannot run the call.

    Only the passes have native code and the lean loop. float64 has neither, since a sharded pass
    may be lowered after the caller has left `jax.enable_x64`.
    """
    if options.cell.name is None and scanned.is_wanted(options):
        return False
    has_passes = options.cell.name is not None and options.dtype != jnp.float64
    return request(options).may_be_native() or (options.implementation == "auto" and has_passes)


def has_plain_derivatives(options: Options, call: Operands) -> bool:
    """`auto` leaves to JAX, on every platform, the derivatives of one step or of very few units."""
    is_narrow = call.c.shape[-1] <= _FEW_UNITS and options.checkpoint_every is None
    is_one_step = call.x.shape[options.time_axis] == 1
    return options.implementation == "auto" and (is_one_step or is_narrow)


def explain_operands(options: Options, operands: Arrays, platform: str) -> Explanation:
    """The choice, with a native implementation's own account of what it will run."""
    if options.cell.name is None and scanned.is_wanted(options):
        return scanned.explain(options, Operands(**axes.values(operands)), platform)
    choice = request(options).choose(platform, operands)
    if choice.implementation == "xla":
        return choice
    module: Any = extension.load(choice.implementation).module
    is_cuda = choice.implementation == "cuda"
    detail = cuda.describe(options, operands) if is_cuda else module.describe()
    return Explanation(choice.implementation, f"{choice.reason} ({detail})")


def cuda_case(options: Options, operands: Arrays) -> Case | str:
    """The case whose trial decides between `cuda` and plain JAX, or why plain JAX needs none."""
    sizes = typical_sizes(operands)
    steps = min(sizes["time"], options.checkpoint_every or sizes["time"])
    if steps == 1:
        return _ONE_STEP
    if (plan := cuda.plan_of(options, operands)) is None:
        return "the kernel depends on a symbolic size"
    per_model = axes.select(operands, "recurrent_kernel", "reverse", "peephole")
    models = axes.count(axes.mapped_axes(per_model.values()), sizes)
    rows = axes.count(filter(axes.is_batch_or_mapped, sizes), sizes) // models
    is_exact = options.dtype.itemsize == 4 and options.has_highest_precision
    has_trait = {
        "masked": "flags" in operands,
        "peepholes": "peephole" in operands,
        "highest": is_exact,
    }
    whole = Case(
        str(options.cell.name),
        options.dtype.name,
        rows,
        width=sizes["units"],
        steps=max(n for n in _STEPS_IN_A_TRIAL if n <= steps),
        models=models,
        traits=tuple(filter(has_trait.get, has_trait)),
        kernel=plan.kernel,
    )
    case = _within_a_trials_memory(whole, options.cell.gates)
    # A smaller trial flatters the kernel, since the lean loop's launches weigh more in it. So there
    # the model need only say that the kernel loses.
    margin = _CLEAR_MODELLED_LOSS if case == whole else 1
    if plan.microseconds >= margin * plan.lean_loop_microseconds:
        return (
            f"by a model, a step takes {plan.lean_loop_microseconds:.0f} µs in plain JAX and "
            f"{plan.microseconds:.0f} µs on the {plan.kernel} kernel"
        )
    return case


def _within_a_trials_memory(whole: Case, gates: int) -> Case:
    room = max(_MOST_OUTPUTS_IN_A_TRIAL // (whole.steps * whole.width), 2)  # for models times rows
    most_models = min(room // whole.rows, _MOST_WEIGHTS_IN_A_TRIAL // (gates * whole.width**2))
    # Two models stay, since a call with several takes other code than a call with one.
    models = min(whole.models, max(most_models, 2))
    return dataclasses.replace(whole, models=models, rows=min(whole.rows, room // models))


def _is_training(operands: Arrays, results: Types) -> bool:
    return "gates" in operands or "gates" in results


def _simd_loses(operands: Arrays, results: Types) -> str | None:
    if "recurrent_kernel_scales" in operands:  # XLA would unpack the matrices at every call
        return None
    work = _Work.of(operands)
    steps, rows, weights = work.steps, work.rows, sum(work.weights.values())
    if steps == 1 and rows * weights < _LEAST_WORK:
        return f"{_ONE_STEP} at this size"
    if steps == 1 and _plain_float32_step_wins(operands, work):
        return "plain JAX is as fast for one step of this size in float32"
    if weights >= _SMALL_WEIGHTS and _is_training(operands, results):
        fewest = 128 if steps <= 2 else 32 if weights > _CACHED_WEIGHTS else 16
        if steps * rows < fewest:
            return f"{steps} steps of {rows} row(s) do not repay packing the weights for simd"
    # simd fills a vector with units, and XLA with rows. XLA also compiles the smallest loops whole.
    if work.units <= _FEW_UNITS or (rows * work.units <= 4 and not _is_training(operands, results)):
        return f"{work.units} unit(s) would leave most of simd's lanes idle"
    gradients = axes.select(results, *MATRICES).values()
    every_model = set(cpu.model_axes(operands, results))
    if any(not every_model <= set(gradient.axes) for gradient in gradients):
        return "simd would form the gradient of a shared kernel once for each mapped matrix"
    if _rereads_a_shared_matrix(operands, work):
        return "simd would read a shared matrix once for each mapped one, with few rows to use it"
    return None


def _simd_loses_tangents(operands: Arrays, _: Types) -> str | None:
    """Tangents need no packing, and in plain JAX they are slow beside any native pass."""
    units = typical_sizes(operands)["units"]
    return f"{units} unit(s) would leave most of simd's lanes idle" if units <= _FEW_UNITS else None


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
