"""Joins the passes into differentiable functions, and says what each saves.

A linear cross-entropy runs its whole loop over chunks as one `NativeFunction`. So each device
divides its own rows into chunks, however the batch is sharded.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import chunked, dispatch, fused, native, reference, weighting
from jaxlstm._cross_entropy.types import IGNORED, WEIGHTS, Options, Passes
from jaxlstm._runtime import axes, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.numerics import accumulator
from jaxlstm._runtime.op import Op


def _rows(passes: Passes, options: Options, operands: Arrays, results: Types) -> Arrays:
    def run(given: Values) -> Values:
        if "dloss" in given:
            return weighting.backward(passes, options, given, results)
        return weighting.forward(passes, options, given)

    return axes.over_mapped_axes(run, operands, options.axes_of)


def _native_rows(implementation: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    return _rows(native.passes(implementation), options, operands, results)


def _native_layer(
    implementation: str, options: Options, operands: Arrays, results: Types
) -> Arrays:
    if implementation == "simd" and "class_weights" not in results:
        return fused.run(options, operands, results)
    return chunked.run(native.passes(implementation), options, operands, results)


_ROWS = NativeFunction(
    "cross_entropy", dispatch.request, functools.partial(_rows, reference.PASSES), _native_rows
)
_LAYER = NativeFunction(
    "linear_cross_entropy",
    dispatch.request,
    functools.partial(chunked.run, reference.PASSES),
    _native_layer,
)


def _run_pass(options: Options, operands: Arrays, results: Types) -> Arrays:
    function = _LAYER if "kernel" in operands else _ROWS
    if dispatch.request(options).may_be_native():
        return function(options, operands, results)

    # Without a custom call XLA can shard the program, and any runtime can load its export.
    def plain(operands: Arrays) -> Arrays:
        found = function.plain(options, operands, results)
        return {name: axes.to_type(found[name], own) for name, own in results.items()}

    return sharding.run_automatic(plain, operands, results)


def _result_types(options: Options, operands: Arrays, *names: str) -> dict[str, ArrayType]:
    """Each has all the mapped axes, and the type of sums."""
    mapped, dtype = axes.mapped_axes(operands.values()), accumulator(options.dtype)
    return {name: ArrayType(mapped + options.axes_of(name), dtype) for name in names}


def _forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    """Saves each row's log-sum-exp. A linear one saves its logits too, if they make one chunk."""
    names, sizes = ["loss", "largest", "log_sum"], axes.sizes(operands)
    rows, classes = axes.count(filter(axes.is_batch_or_mapped, sizes), sizes), sizes["classes"]
    fits = not is_symbolic(rows) and rows <= options.most_rows(rows, classes)
    if wanted and "kernel" in operands and fits:
        names.append("logits")
    results = _run_pass(options, operands, _result_types(options, operands, *names))
    return {"loss": results.pop("loss")}, operands | results


def _backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    return _run_pass(options, saved | {"dloss": cotangents["loss"]}, wanted)


def _total_forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    """Saves the gradients themselves, since each row's weight in the total, dloss, is known."""
    mapped, shares = axes.mapped_axes(operands.values()), operands["dloss"]
    # Under `vmap` each total has its own cotangent, so each would need a shared weight's gradient.
    is_shared = any(set(mapped) - set(own.axes) for own in axes.select(wanted, *WEIGHTS).values())
    if wanted and not is_shared:
        saved = _run_pass(options, operands, _result_types(options, operands, "loss", *wanted))
        losses, saved = saved.pop("loss"), saved | axes.select(operands, "labels")
    else:
        results, saved = _forward(options, _without_dloss(operands), wanted)
        losses, saved = results["loss"], saved | {"dloss": shares}
    total = axes.to_type(_times(losses, shares), ArrayType(mapped, losses.value.dtype))
    return {"loss": total}, saved


def _total_backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    dtotal = cotangents["loss"]
    if "dloss" in saved:
        return _backward(options, saved, {"loss": _times(dtotal, saved["dloss"])}, wanted)
    gradients = {name: _times(saved[name], dtotal) for name in wanted}
    if "x" in gradients:
        # These rows are 0 already. Forward mode transposes this function, though, and there the
        # selection keeps a NaN in an ignored row's tangent out of the sum.
        dx = gradients["x"]
        is_ignored = _expanded(saved["labels"], dx.axes) == IGNORED
        gradients["x"] = NamedArray(jnp.where(is_ignored, 0, dx.value), dx.axes)
    return {name: axes.to_type(gradients[name], wanted[name]) for name in wanted}


def _without_dloss(operands: Arrays) -> Arrays:
    return {name: array for name, array in operands.items() if name != "dloss"}


def _times(left: NamedArray, right: NamedArray) -> NamedArray:
    """The elementwise product. `left` has all the mapped axes."""
    both = left.axes + tuple(axis for axis in right.axes if axis not in left.axes)
    return NamedArray(_expanded(left, both) * _expanded(right, both), both)


def _expanded(array: NamedArray, names: axes.Axes) -> jax.Array:
    """The array with an axis of size 1 for each name that it lacks. Its own are in that order."""
    return jnp.expand_dims(array.value, [i for i, a in enumerate(names) if a not in array.axes])


# The loss of each row, of any kind of cross-entropy.
LOSSES = Op("cross_entropy", _forward, _backward)
# The sum of a linear one's losses, each times its dloss. That operand is a constant.
TOTAL = Op("total_cross_entropy", _total_forward, _total_backward)
