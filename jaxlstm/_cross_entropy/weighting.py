"""The whole loss of each row: an implementation's two passes, with class weights and the z-loss.

Both of those scale a row, or its cotangents, so they add no pass over the logits. The exception is
smoothing with class weights, which gives every class its own target.
"""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlstm._cross_entropy import reference
from jaxlstm._cross_entropy.types import IGNORED, RESIDUALS, Options, Passes
from jaxlstm._runtime import axes, numerics
from jaxlstm._runtime.axes import Values


def forward(passes: Passes, options: Options, given: Values) -> Values:
    """Returns the loss and the residuals."""
    found = passes.forward(options, given["logits"], given["labels"], _targets(options, given))
    return _weigh(options, given, found)


def look_up(options: Options, given: Values) -> Values:
    """The same when the residuals are given, which leaves no exponential to form."""
    residuals, targets = axes.select(given, *RESIDUALS), _targets(options, given)
    loss = reference.loss(options, given["logits"], given["labels"], targets, residuals)
    return _weigh(options, given, residuals | {"loss": loss})


def backward(passes: Passes, options: Options, given: Values) -> Values:
    """The gradient of the logits."""
    logits, labels, residuals = given["logits"], given["labels"], axes.select(given, *RESIDUALS)
    targets, dloss, dlse = cotangents(options, given)
    return {"logits": passes.backward(options, logits, labels, targets, residuals, dloss, dlse)}


def cotangents(
    options: Options, given: Values
) -> tuple[jax.Array | None, jax.Array, jax.Array | None]:
    """The targets of a backward pass, and the cotangents of its loss and of the log-sum-exp."""
    dloss, dlse, weights = given["dloss"], None, _row_weights(options, given)
    if options.z_loss:
        dlse = 2 * options.z_loss * (given["largest"] + given["log_sum"]) * dloss
    return _targets(options, given), dloss if weights is None else dloss * weights, dlse


def other_gradients(options: Options, names: tuple[str, ...], given: Values) -> Values:
    """The gradients of the targets or of the class weights, whichever are named."""
    _, pull_back = jax.vjp(
        lambda varied: look_up(options, given | varied)["loss"], axes.select(given, *names)
    )
    return pull_back(given["dloss"])[0]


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
        slopes = backward(reference.PASSES, options, at_unit)["logits"]
        dlogits = reference.widened(options, moving["logits"], given["labels"])
        change = numerics.row_sum(slopes * dlogits, options.axis).squeeze(options.axis)
    if others := axes.select(moving, "targets", "class_weights"):
        change += jax.jvp(
            lambda varied: look_up(options, given | found | varied)["loss"],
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


def _targets(options: Options, given: Values) -> jax.Array | None:
    """The targets to give the passes, if the labels alone will not do."""
    if "class_weights" not in given or not options.has_dense_targets:
        return given.get("targets")
    class_weights = given["class_weights"]
    one_hot = reference.is_label(options, given["logits"], given["labels"])
    return dense_targets(options, one_hot.astype(class_weights.dtype), class_weights)


def _row_weights(options: Options, given: Values) -> jax.Array | None:
    """What scales each row's loss, unless the class weights are in the targets."""
    if "class_weights" not in given or options.has_dense_targets:
        return None
    return label_weights(given["labels"], given["class_weights"])


def _weigh(options: Options, given: Values, found: Values) -> Values:
    """Adds the class weights and the z-loss to what a forward pass found."""
    weights = _row_weights(options, given)
    loss = found["loss"] if weights is None else reference.weighted(weights, found["loss"])
    if options.z_loss:
        log_sum_exp = jnp.where(given["labels"] == IGNORED, 0, found["largest"] + found["log_sum"])
        loss += options.z_loss * log_sum_exp**2
    return found | {"loss": loss}
