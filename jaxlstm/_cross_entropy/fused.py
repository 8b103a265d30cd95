"""`chunked.run` as one FFI call on a CPU. ffi/cpu/output_layer_handlers.cc is the other side."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._cross_entropy import models
from jaxlstm._cross_entropy.types import Options
from jaxlstm._runtime import axes, extension
from jaxlstm._runtime.axes import Arrays, Types, Values

_GRADIENTS = "x", "kernel", "bias"


def run(options: Options, operands: Arrays, results: Types) -> Arrays:
    """Gives any result but the gradient of the class weights."""

    def one_model(given: Values) -> Values:
        gradients = {name: given[name].shape for name in _GRADIENTS if name in results}
        (rows,), (classes,) = given["labels"].shape, given["bias"].shape
        arguments = axes.select(given, "x", "kernel", "bias", "labels", "class_weights")
        if gradients:
            arguments["dloss"] = given["dloss"]
        shapes: dict[str, tuple[int, ...]] = {}
        if is_backward := "largest" in given:
            arguments["parts"] = jnp.stack([given["largest"], given["log_sum"]], -1)
            arguments |= axes.select(given, "logits")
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
            most_rows=np.int64(min(options.most_rows(rows, classes), 2**62)),
            **{f"has_{name}": name in present for name in ("class_weights", "dloss", "logits")},
            **{f"has_d{name}": name in gradients for name in _GRADIENTS},
        )
        found = dict(zip(shapes, values, strict=True))
        if (parts := found.pop("parts", None)) is not None:
            found |= {"largest": parts[:, 0], "log_sum": parts[:, 1]}
        return found

    return models.for_each(one_model, options, operands, results)
