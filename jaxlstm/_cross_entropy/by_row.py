"""A pass of the cross-entropy of given logits, under any `vmap`.

Examples may share their logits and differ only in their labels or class weights, as when several
sampled actions are scored. The passes would normalise a copy of the logits for each. So such a call
is plain JAX, which normalises once and then looks up each example's label.
"""

import functools

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import layout, reference, weighting
from jaxlstm._cross_entropy.types import Options, Passes
from jaxlstm._runtime import axes, numerics
from jaxlstm._runtime.axes import Arrays, Types, Values

_DIFFERENTIABLE = "logits", "class_weights"


def run(passes: Passes, options: Options, operands: Arrays, results: Types) -> Arrays:
    """The backward pass if there is a dloss, and otherwise the forward pass."""
    may_look_up = options.implementation in ("auto", "xla") and not options.has_dense_targets
    if may_look_up and layout.sharing(operands, results, "logits"):
        if "dloss" in operands:
            return _shared_backward(options, operands, results)
        return _shared_forward(options, operands)

    def one_example(given: Values) -> Values:
        if "dloss" in given:
            return weighting.backward(passes, options, given, results)
        return weighting.forward(passes, options, given)

    return axes.over_mapped_axes(one_example, operands, options.axes_of)


def _shared_forward(options: Options, operands: Arrays) -> Arrays:
    logits = layout.without_ignored(operands["logits"], operands["labels"])
    passes = reference.PASSES._replace(forward=_looking_up)
    one_example = functools.partial(weighting.forward, passes, options)
    return axes.over_mapped_axes(one_example, operands | {"logits": logits}, options.axes_of)


def _shared_backward(options: Options, operands: Arrays, results: Types) -> Arrays:
    sizes, given = axes.sizes(operands), axes.select(operands, "labels", *_DIFFERENTIABLE)
    wanted = {
        name: axes.broadcast(given[name], result.axes, sizes)
        for name, result in axes.select(results, *_DIFFERENTIABLE).items()
    }
    every_row = axes.mapped_axes(operands.values()) + options.axes_of("loss")

    def losses(moving: Arrays) -> axes.NamedArray:
        return axes.broadcast(_shared_forward(options, given | moving)["loss"], every_row, sizes)

    return jax.vjp(losses, wanted)[1](axes.broadcast(operands["dloss"], every_row, sizes))[0]


def _looking_up(
    options: Options, logits: jax.Array, labels: jax.Array, targets: jax.Array | None
) -> Values:
    """`reference.forward`, in a form whose own derivative keeps its digits."""
    x, axis = logits.astype(numerics.accumulator(options.dtype)), options.axis
    largest, log_sum = _log_sum_exp(x, axis)

    at_label = jnp.take_along_axis(x, reference.by_row(options, labels), axis, mode="clip")
    shifted, at_label = (numerics.minus_largest(entries, largest) for entries in (x, at_label))
    # As a difference, this 0 would have two slopes, whose sum would cancel the small one.
    at_label = jnp.where(_is_dominant(at_label, log_sum), 0, at_label).squeeze(axis)
    loss = reference.loss(options, labels, targets, shifted, log_sum, at_label)
    return {"loss": loss, "largest": largest.squeeze(axis), "log_sum": log_sum.squeeze(axis)}


def _is_dominant(shifted: jax.Array, log_sum: jax.Array) -> jax.Array:
    """Whether an entry has most of its row's probability, which at most one can."""
    return (shifted == 0) & (log_sum < 0.5)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_sum_exp(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """In two parts, as the residuals are. The first moves with the dominant entry, if any."""
    largest = numerics.row_largest(x, axis)
    return largest, numerics.log_sum_exp(numerics.minus_largest(x, largest), axis)


@_log_sum_exp.defjvp
def _differentiate_log_sum_exp(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    (x,), (tangent,) = primals, tangents
    largest, log_sum = _log_sum_exp(x, axis)
    shifted = numerics.minus_largest(x, largest)
    is_dominant = _is_dominant(shifted, log_sum)
    slopes = jnp.where(is_dominant, jnp.expm1(-log_sum), jnp.exp(shifted - log_sum))
    dlargest = numerics.row_sum(jnp.where(is_dominant, tangent, 0), axis)
    return (largest, log_sum), (dlargest, numerics.row_sum(slopes * tangent, axis))
