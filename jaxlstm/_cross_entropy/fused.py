"""`chunked.run` as one FFI call on a CPU. ffi/cpu/output_layer_handlers.cc is the other side.

The handler loops over the models, and every other mapped axis joins the rows. Those along which the
bias or the class weights differ come first, so that they divide the rows into groups of neighbours.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cross_entropy import layout
from jaxlstm._cross_entropy.types import ROWS, Options
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Axes, NamedArray, Types, Values

_GRADIENTS = "x", "kernel", "bias"
_BY_CLASS = "bias", "class_weights"


def run(options: Options, operands: Arrays, results: Types) -> Arrays:
    """Gives any result but the gradient of the class weights."""
    sizes, models = axes.sizes(operands), layout.mapped_in(operands, results, "kernel")
    grouping = tuple(a for a in layout.mapped_in(operands, results, *_BY_CLASS) if a not in models)
    others = (a for a in axes.mapped_axes(operands.values()) if a not in models + grouping)
    rows = layout.Rows((*grouping, *others, *axes.batch_axes(options.batch_rank)), sizes)

    def by_group(name: str, mapped: Axes) -> list[Axes]:
        """How a bias, its gradient or the class weights become [*mapped, G, V]."""
        is_grouped = set(grouping) & set(layout.mapped_in(operands, results, name))
        return [*((axis,) for axis in mapped), grouping if is_grouped else (), ("classes",)]

    given = operands | layout.rounded_weights(options, operands)
    # Merging would repeat shared logits, as under `jacrev`, so they are formed again from x.
    if "x" in given and "logits" in given and not set(rows.joined) <= set(given["logits"].axes):
        del given["logits"], given["largest"], given["log_sum"]
    for name, array in given.items():
        if name in ROWS:
            given[name] = rows.merge(name, array)
        elif name in _BY_CLASS:
            mapped = tuple(axis for axis in models if axis in array.axes)
            value = axes.merge(array, by_group(name, mapped), sizes).astype(jnp.float32)
            given[name] = NamedArray(value, (*mapped, "groups", "classes"))

    found = axes.over_mapped_axes(
        functools.partial(_call, options, results), given, options.axes_of
    )
    for name, array in found.items():
        if name in ROWS:
            found[name] = rows.split(name, array)
        elif name == "bias":
            found[name] = axes.split(array.value, by_group(name, models), sizes)
    return found


def _call(options: Options, results: Types, given: Values) -> Values:
    """The call for one model."""
    (rows,), (_, classes) = given["labels"].shape, given["bias"].shape
    kernel = given["kernel"]
    inputs = kernel.shape[1 if options.transposed else 0]
    operand_shapes = {"x": (rows, inputs), "kernel": kernel.shape, "bias": given["bias"].shape}
    gradients = axes.select(operand_shapes, *(name for name in _GRADIENTS if name in results))
    arguments = {"x": jnp.zeros((0, inputs), kernel.dtype)}  # which stands in if x was not saved
    arguments |= axes.select(given, "x", "kernel", "bias", "labels", "class_weights")
    if gradients:
        arguments["dloss"] = given["dloss"]
    shapes: dict[str, tuple[int, ...]] = {}
    if is_backward := "logits" in given:
        arguments["parts"] = jnp.stack([given["largest"], given["log_sum"]], -1)
        arguments["logits"] = given["logits"]
    else:
        shapes = {"loss": (rows,), "parts": (rows, 2)}
        if "logits" in results:
            shapes["logits"] = rows, classes
    shapes |= gradients

    call = extension.ffi_call(
        f"jaxlstm_simd_linear_cross_entropy_{'backward' if is_backward else 'forward'}",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes.values()],
        vmap_method="expand_dims",
    )
    present = arguments.keys() | shapes.keys()
    values = call(
        *arguments.values(),
        transposed=options.transposed,
        smoothing=np.float32(options.smoothing),
        z_loss=np.float32(options.z_loss),
        soft_cap=np.float32(options.soft_cap or 0),
        most_rows=np.int64(min(options.most_rows(rows, classes), 2**62)),
        **{f"has_{name}": name in present for name in ("class_weights", "dloss", "logits")},
        **{f"has_d{name}": name in gradients for name in _GRADIENTS},
    )
    found = dict(zip(shapes, values, strict=True))
    if (parts := found.pop("parts", None)) is not None:
        found |= {"largest": parts[:, 0], "log_sum": parts[:, 1]}
    return found
