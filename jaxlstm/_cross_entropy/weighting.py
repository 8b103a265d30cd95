"""The whole loss of each row: an implementation's two passes, with class weights and the z-loss.

Both of those scale a row, or its cotangents, so they add no pass over the logits. The exception is
smoothing with class weights, which gives every class its own target.
"""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlstm._cross_entropy import reference
from jaxlstm._cross_entropy.types import IGNORED, Options, Passes
from jaxlstm._runtime import axes, numerics
from jaxlstm._runtime.axes import Values


def forward(passes: Passes, options: Options, given: Values) -> Values:
    """Returns the loss, and the residuals: largest and log_sum."""
    labels, (targets, weights) = given["labels"], _targets_and_weights(options, given)
    found = passes.forward(options, given["logits"], labels, targets)
    loss = found["loss"] if weights is None else reference.weighted(weights, found["loss"])
    if options.z_loss:
        log_sum_exp = jnp.where(labels == IGNORED, 0, found["largest"] + found["log_sum"])
        loss += options.z_loss * log_sum_exp**2
    return found | {"loss": loss}


def backward(passes: Passes, options: Options, given: Values, wanted: Collection[str]) -> Values:
    """The gradient of the logits, and those that are wanted of the targets and class weights."""
    logits, labels, dloss = given["logits"], given["labels"], given["dloss"]
    residuals = axes.select(given, "largest", "log_sum")
    targets, weights = _targets_and_weights(options, given)
    dlse = None
    if options.z_loss:
        dlse = 2 * options.z_loss * (given["largest"] + given["log_sum"]) * dloss
    scaled = dloss if weights is None else dloss * weights
    found = {"logits": passes.backward(options, logits, labels, targets, residuals, scaled, dlse)}
    if others := axes.select(given, *sorted({"targets", "class_weights"} & {*wanted})):
        known = reference.PASSES._replace(
            forward=functools.partial(reference.forward, residuals=residuals)
        )
        _, pull_back = jax.vjp(
            lambda varied: forward(known, options, given | varied)["loss"], others
        )
        found |= pull_back(dloss)[0]
    return found


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def plain_loss(options: Options, given: Values) -> jax.Array:
    """The `xla` implementation. Its slope at the label does not cancel, as `forward`'s may."""
    return forward(reference.PASSES, options, given)["loss"]


@functools.partial(plain_loss.defjvp, symbolic_zeros=True)
def _differentiate(
    options: Options, primals: tuple[Values], tangents: tuple[Values]
) -> tuple[jax.Array, jax.Array]:
    (given,) = primals
    moving = {name: t for name, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
    found = forward(reference.PASSES, options, given)
    change = jnp.zeros_like(found["loss"])
    if "logits" in moving:
        at_unit = given | found | {"dloss": jnp.ones_like(change)}
        slopes = backward(reference.PASSES, options, at_unit, ())["logits"]
        dlogits = reference.widened(options, moving["logits"], given["labels"])
        change = numerics.row_sum(slopes * dlogits, options.axis).squeeze(options.axis)
    if others := axes.select(moving, "targets", "class_weights"):
        change += jax.jvp(
            lambda varied: forward(reference.PASSES, options, given | varied)["loss"],
            (axes.select(given, *others),),
            (others,),
        )[1]
    return found["loss"], change


def label_weights(labels: jax.Array, class_weights: jax.Array) -> jax.Array:
    """The weight of each row's class, or 0 if the row is ignored."""
    return jnp.where(labels == IGNORED, 0, jnp.take(class_weights, labels, mode="clip"))


def dense_targets(
    options: Options, probabilities: jax.Array, class_weights: jax.Array | None
) -> jax.Array:
    """What multiplies each class's log-probability, after smoothing and weighting."""
    axis, smoothing = probabilities.ndim + options.axis, options.smoothing
    targets = probabilities * (1 - smoothing) + smoothing / probabilities.shape[axis]
    if class_weights is None:
        return targets
    return targets * jnp.expand_dims(class_weights, [i for i in range(targets.ndim) if i != axis])


def _targets_and_weights(
    options: Options, given: Values
) -> tuple[jax.Array | None, jax.Array | None]:
    """The targets to give the passes, and what scales each row's loss."""
    if "class_weights" not in given:
        return given.get("targets"), None
    labels, class_weights = given["labels"], given["class_weights"]
    if not options.has_dense_targets:
        return None, label_weights(labels, class_weights)
    one_hot = reference.is_label(options, given["logits"], labels).astype(class_weights.dtype)
    return dense_targets(options, one_hot, class_weights), None
