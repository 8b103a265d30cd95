"""A pass of the cross-entropy of given logits, under any `vmap`.

Examples may share their logits and differ in their labels, targets or class weights, as when
several sampled actions are scored. Such logits go through each pass once, and plain JAX does what
differs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._cross_entropy import layout, reference, weighting
from jaxlstm._cross_entropy.types import IGNORED, RESIDUALS, Options, Passes
from jaxlstm._runtime import axes, numerics
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types, Values

# A class with a greater log-probability is dominant. No rounding lets two exceed this.
_LOG_DOMINANT = -0.5


def forward(passes: Passes, options: Options, operands: Arrays, saves: bool = True) -> Arrays:
    """Gives the loss and, if it `saves`, the residuals. With few classes those are not small."""
    if not layout.sharing(operands, {}, "logits"):
        options = dataclasses.replace(options, has_residuals=saves or bool(options.z_loss))
        return _each_example(functools.partial(weighting.forward, passes), options, operands)
    residuals = _shared_residuals(passes, options, operands)
    return _map(functools.partial(weighting.look_up, options), options, operands | residuals)


def backward(passes: Passes, options: Options, operands: Arrays, wanted: Types) -> Arrays:
    """Gives the wanted gradients of the logits, the targets and the class weights."""
    is_shared = layout.sharing(operands, {}, "logits")
    if is_shared:
        # The saved residuals were repeated for each example, as all that used them would be.
        operands = operands | _shared_residuals(passes, options, operands)
    found = {}
    if others := axes.select(wanted, "targets", "class_weights"):
        gradients = functools.partial(weighting.other_gradients, options, tuple(others))
        found = _map(gradients, options, operands)
    if "logits" not in wanted:
        return found
    if layout.sharing(operands, wanted, "logits"):
        return found | _shared_gradient(passes, options, operands, wanted["logits"])
    if is_shared and "targets" in operands:  # XLA then forms the probabilities once, and no copy
        gradient = functools.partial(weighting.backward, reference.PASSES, options)
        return found | _map(gradient, options, operands)
    return found | _each_example(functools.partial(weighting.backward, passes), options, operands)


def _map(function: Callable[[Values], Values], options: Options, operands: Arrays) -> Arrays:
    return axes.over_mapped_axes(function, operands, options.axes_of)


def _each_example(
    function: Callable[[Options, Values], Values], options: Options, operands: Arrays
) -> Arrays:
    """Runs a pass with what the kernels take: every example's own copy of each array of rows.

    Only targets may stay shared, and only along one run of neighbouring axes.
    """
    mapped, sizes = axes.mapped_axes(operands.values()), axes.sizes(operands)
    if layout.sharing(operands, {}, "logits"):  # so the pass gets a copy, which it may overwrite
        options = dataclasses.replace(options, logits_are_temporary=True)

    def repeated(name: str, array: NamedArray) -> NamedArray:
        if name == "class_weights":
            return array
        runs = itertools.groupby(mapped, lambda axis: name == "targets" and axis not in array.axes)
        shared = max((tuple(run) for is_shared, run in runs if is_shared), key=len, default=())
        kept = tuple(axis for axis in mapped if axis not in shared)
        return axes.broadcast(array, kept + options.axes_of(name), sizes)

    given = {name: repeated(name, array) for name, array in operands.items()}
    return _map(functools.partial(function, options), options, given)


def _shared_residuals(passes: Passes, options: Options, operands: Arrays) -> Arrays:
    """The residuals with only the logits' mapped axes."""
    logits, labels = operands["logits"], operands["labels"]
    # Any class will do for a label, unless all the examples ignore the row.
    any_class = NamedArray(jnp.where(labels.value == IGNORED, IGNORED, 0), labels.axes)
    given = {"logits": logits, "labels": _largest_of_examples(any_class, logits)}
    forward = functools.partial(weighting.forward, passes)
    return axes.select(_each_example(forward, _bare(options), given), *RESIDUALS)


def _shared_gradient(
    passes: Passes, options: Options, operands: Arrays, result: ArrayType
) -> Arrays:
    """The sum of the examples' gradients, from one backward pass with their summed cotangents."""
    sizes, dtype = axes.sizes(operands), numerics.accumulator(options.dtype)
    logits = axes.broadcast(operands["logits"].astype(dtype), result.axes, sizes)
    mapped = axes.mapped_axes([result])
    terms = _map(functools.partial(_terms_of_an_example, options), options, operands)
    given = axes.select(operands, *RESIDUALS) | {"logits": logits}
    given["labels"] = _largest_of_examples(terms.pop("labels"), logits)
    at_labels = terms.pop("at_label", None)
    for name, term in terms.items():
        summed = ArrayType(mapped + options.axes_of(name), dtype)
        given[name] = axes.to_type(axes.sum_examples_on_cpu(term, summed), summed)
    if "targets" in given:  # which the examples' dloss has already weighted
        given["dloss"] = jax.tree.map(jnp.ones_like, given["dlse"])

    def backward(bare: Options, row: Values) -> Values:
        residuals = axes.select(row, *RESIDUALS)
        arrays = row["logits"], row["labels"], row.get("targets")
        dlogits = passes.backward(bare, *arrays, residuals, row["dloss"], row["dlse"])
        if "spread" in row:
            dlogits -= reference.by_row(options, row["spread"])
        return {"logits": dlogits}

    bare = dataclasses.replace(_bare(options), has_dense_targets=options.has_dense_targets)
    dlogits = _each_example(backward, bare, given)["logits"]
    if at_labels is None:
        return {"logits": dlogits}

    def look_up(value: jax.Array) -> jax.Array:
        labels = axes.broadcast(operands["labels"], at_labels.axes, sizes)
        given = {"logits": NamedArray(value, logits.axes), "labels": labels}
        found = _map(lambda row: {"loss": reference.at_label(options, **row)}, options, given)
        return found["loss"].value

    (scattered,) = jax.vjp(look_up, logits.value)[1](at_labels.value)
    return {"logits": NamedArray(dlogits.value + scattered, dlogits.axes)}


def _terms_of_an_example(options: Options, given: Values) -> Values:
    """One example's gradient in parts that add up over the examples.

    They are the backward pass's operands. With labels there are two more: `spread` is taken from
    every class, and `at_label` is added at the example's own.
    """
    labels = given["labels"]
    targets, dloss, dlse = weighting.cotangents(options, given)
    dloss = reference.by_label(labels, dloss)
    dlse = jnp.zeros_like(dloss) if dlse is None else reference.by_label(labels, dlse)
    any_class = jnp.where(labels == IGNORED, IGNORED, 0)
    if targets is not None:
        targets = reference.widened(options, targets, labels) * reference.by_row(options, dloss)
        return {"labels": any_class, "targets": targets, "dlse": dlse}
    # The pass takes one label for each row. That is the dominant class, if an example has it, since
    # only there would p - 1 cancel.
    logit = reference.at_label(options, given["logits"], labels).astype(dloss.dtype)
    log_p = numerics.minus_largest(logit, given["largest"]) - given["log_sum"]
    is_dominant = (labels >= 0) & (log_p > _LOG_DOMINANT)
    on_label, smoothed = (1 - options.smoothing) * dloss, options.smoothing * dloss
    terms = {
        "labels": jnp.where(is_dominant, labels, any_class),
        "dloss": jnp.where(is_dominant, on_label, 0),
        "dlse": jnp.where(is_dominant, smoothed, dloss) + dlse,
        "at_label": jnp.where(is_dominant, 0, -on_label),
    }
    classes = given["logits"].shape[options.axis]
    return terms | ({"spread": smoothed / classes} if options.smoothing else {})


def _bare(options: Options) -> Options:
    """For a pass with labels and nothing else."""
    return dataclasses.replace(options, smoothing=0.0, z_loss=0.0, has_dense_targets=False)


def _largest_of_examples(labels: NamedArray, logits: NamedArray) -> NamedArray:
    """The largest label among the examples that share each row of the logits."""
    shared = [i for i, axis in enumerate(labels.axes) if axis not in logits.axes]
    kept = tuple(axis for axis in labels.axes if axis in logits.axes)
    return NamedArray(labels.value.astype(jnp.int32).max(shared, initial=IGNORED), kept)
