"""What each implementation of a recurrent layer lacks, and which trial decides on a GPU."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from jaxlstm._recurrence import cuda, scanned, simd_limits
from jaxlstm._recurrence.types import Options, is_training
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays
from jaxlstm._runtime.dispatch import Explanation, Request, lacks_type, typical_sizes
from jaxlstm._runtime.trials.types import Case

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
        if options.dtype == jnp.float64:
            return "it has no float64"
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
    return Request(options.implementation, lacks, simd_limits.why_slower, case, is_training)


def tangents_request(options: Options) -> Request:
    """Only `simd` has a kernel for tangents. The others leave them to plain JAX."""
    passes = request(options)

    def lacks(name: str) -> str | None:
        return passes.lacks(name) if name == "simd" else "it has no kernel for tangents"

    name = passes.name if passes.name in ("auto", "simd") else "xla"
    return Request(name, lacks, simd_limits.why_tangents_are_slower)


def has_passes(options: Options) -> bool:
    """Whether a call takes the passes of passes.py, and not the definition in a scan. It raises if
    an implementation that was asked for by name cannot run the call.

    Only the passes have the LSTM's and the GRU's kernels, and the lean loop. float64 has neither,
    since a sharded pass may be lowered after the caller has left `jax.enable_x64`.
    """
    if options.cell.name is None and scanned.is_wanted(options):
        return False
    if options.implementation == "auto":
        return options.dtype != jnp.float64
    return request(options).may_be_native()


def explain_pass(options: Options, operands: Arrays, platform: str) -> Explanation:
    """The choice, with a native implementation's own account of what it will run."""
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
        return simd_limits.ONE_STEP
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
