"""Joins the passes into differentiable functions, and says what each saves.

A linear cross-entropy runs its whole loop over chunks as one `NativeFunction`. So each device
divides its own rows into chunks, however the batch is sharded.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import by_row, chunked, dispatch, fused, layout, native, reference
from jaxlstm._cross_entropy.types import IGNORED, RESIDUALS, Options, Passes
from jaxlstm._runtime import axes, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types, Values
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._runtime.numerics import accumulator, row_sum
from jaxlstm._runtime.op import Op


def _rows(passes: Passes, options: Options, operands: Arrays, results: Types) -> Arrays:
    if "dloss" in operands:
        return by_row.backward(passes, options, operands, results)
    return by_row.forward(passes, options, operands, saves=bool(axes.select(results, *RESIDUALS)))


def _native_rows(implementation: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    return _rows(native.passes(implementation), options, operands, results)


def _native_layer(
    implementation: str, options: Options, operands: Arrays, results: Types
) -> Arrays:
    if implementation == "simd" and dispatch.should_fuse(options, operands, results):
        return fused.run(options, operands, results)
    return chunked.run(native.passes(implementation), options, operands, results)


_ROWS = NativeFunction(
    "cross_entropy", dispatch.request, functools.partial(_rows, reference.PASSES), _native_rows
)
_MATERIALISED = NativeFunction(
    "materialise",
    dispatch.request,
    plain=lambda options, logits, results: logits,
    native=lambda name, options, logits, _: jax.tree.map(native.passes(name).materialise, logits),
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
        return {name: axes.to_type(found[name], result) for name, result in results.items()}

    return sharding.run_automatic(plain, operands, results)


def _result_types(options: Options, operands: Arrays, *names: str) -> dict[str, ArrayType]:
    """Each has all the mapped axes, and the type of sums."""
    mapped, dtype = axes.mapped_axes(operands.values()), accumulator(options.dtype)
    return {name: ArrayType(mapped + options.axes_of(name), dtype) for name in names}


def _forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    """Saves the logits and each row's log-sum-exp. A linear one with many logits saves neither.

    Logits that are formed again may be rounded in another way, and then need their own log-sum-exp.
    """
    types = _result_types(options, operands, "loss")
    if wanted and "kernel" not in operands:
        types |= _result_types(options, operands, *RESIDUALS)
    elif wanted and _may_keep_logits(options, operands):
        types |= _result_types(options, operands, "logits", *RESIDUALS)
    if "logits" in wanted and options.logits_are_temporary:
        logits = axes.select(operands, "logits")
        operands = operands | _MATERIALISED(options, logits, {"logits": logits["logits"].type})
    results = _run_pass(options, operands, types)
    losses, saved = results.pop("loss"), operands | results
    # With the logits, only the kernel's gradient reads x. Its axes also tell of a shared product.
    needs_x = "logits" not in results or "kernel" in wanted or layout.sharing_a_product(saved, {})
    if not needs_x:
        del saved["x"]
    return {"loss": losses}, saved


def _may_keep_logits(options: Options, operands: Arrays) -> bool:
    """They must make one chunk. If the user has set no size for it, it may be the kernel's."""
    if layout.sharing(operands, {}, "x", "kernel", "bias"):  # each example would keep a copy
        return False
    rows, classes = _count_rows(operands), axes.sizes(operands)["classes"]
    if not is_symbolic(rows) and rows <= options.most_rows(rows, classes):
        return True
    return options.chunk_size is None and _kernel_outweighs_logits(operands)


def _kernel_outweighs_logits(operands: Arrays) -> bool:
    """Whether it has at least as many elements. Symbolic rows may be any number, so then not."""
    rows, others = _count_rows(operands), set(operands["kernel"].axes) - {"classes"}
    weights_per_class = axes.count(others, axes.sizes(operands))
    return not is_symbolic(rows, weights_per_class) and rows <= weights_per_class


def _count_rows(operands: Arrays) -> int:
    sizes = axes.sizes(operands)
    return axes.count(filter(axes.is_batch_or_mapped, sizes), sizes)


def _backward(options: Options, saved: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    return _run_pass(options, saved | {"dloss": cotangents["loss"]}, wanted)


def _push_forward(options: Options, saved: Arrays, tangents: Arrays) -> Arrays | None:
    """The tangent of a row's loss is its gradient times that of its logits.

    That needs no array besides those two. A gradient in 16 bits would have too few digits for it.
    """
    is_wide = options.dtype == accumulator(options.dtype)
    if list(tangents) != ["logits"] or not is_wide or layout.sharing(saved, {}, "logits"):
        return None
    types = _result_types(options, saved, "loss", "logits")
    ones = jax.tree.map(jnp.ones_like, sharding.zeros(saved, {"dloss": types["loss"]}))
    slopes = _run_pass(options, saved | ones, axes.select(types, "logits"))["logits"]

    def along_rows(given: Values) -> Values:
        dlogits = reference.widened(options, given["dlogits"], given["labels"])
        return {"loss": row_sum(given["slopes"] * dlogits, options.axis).squeeze(options.axis)}

    given = {"slopes": slopes, "dlogits": tangents["logits"], "labels": saved["labels"]}
    return axes.over_mapped_axes(along_rows, given, options.axes_of)


def _total_forward(options: Options, operands: Arrays, wanted: Types) -> tuple[Arrays, Arrays]:
    """Saves the gradients themselves, since each row's weight in the total, dloss, is known.

    It saves what `_forward` does where that is less, as a loop keeps the residuals of every step.
    """
    mapped, shares = axes.mapped_axes(operands.values()), operands["dloss"]
    # Under `vmap` each total has its own cotangent, so each would need a shared operand's gradient.
    is_shared = any(set(mapped) - set(gradient.axes) for gradient in wanted.values())
    is_larger = "kernel" in wanted and _kernel_outweighs_logits(operands)
    if wanted and not is_shared and not is_larger:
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
        is_ignored = axes.expanded(saved["labels"], dx.axes) == IGNORED
        gradients["x"] = NamedArray(jnp.where(is_ignored, 0, dx.value), dx.axes)
    return {name: axes.to_type(gradients[name], wanted[name]) for name in wanted}


def _without_dloss(operands: Arrays) -> Arrays:
    return {name: array for name, array in operands.items() if name != "dloss"}


def _times(left: NamedArray, right: NamedArray) -> NamedArray:
    """The elementwise product. `left` has all the mapped axes."""
    both = left.axes + tuple(axis for axis in right.axes if axis not in left.axes)
    return NamedArray(axes.expanded(left, both) * axes.expanded(right, both), both)


# The loss of each row, of any kind of cross-entropy.
LOSSES = Op("cross_entropy", _forward, _backward, _push_forward)
# The sum of a linear one's losses, each times its dloss. That operand is a constant.
TOTAL = Op("total_cross_entropy", _total_forward, _total_backward)
