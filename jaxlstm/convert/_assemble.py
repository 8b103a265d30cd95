"""Checks a source's arrays against each other, and brings them to our layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._runtime import arguments
from jaxlstm.convert._converted import Converted


class Tensor(NamedTuple):
    name: str  # what the source calls it, for errors
    value: np.ndarray


class Direction(NamedTuple):
    """One layer and direction. Matrices may be transposed, and the biases add."""

    kernel: Tensor
    recurrent_kernel: Tensor
    biases: Sequence[Tensor] = ()
    peephole: Tensor | None = None
    projection: Tensor | None = None


def tensor(name: str, value: Any) -> Tensor:
    """From a NumPy or JAX array, or a tensor of PyTorch, Keras or MXNet."""
    dtype = None
    if hasattr(value, "list_data"):  # a Gluon parameter
        value = value.list_data()[0]
    if hasattr(value, "asnumpy"):  # MXNet
        value = value.asnumpy()
    elif hasattr(value, "detach"):  # PyTorch, which cannot hand bfloat16 to NumPy
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            value, dtype = value.float(), jnp.bfloat16
        value = value.numpy()
    array = np.asarray(value, dtype)
    arguments.float_dtype(name, array.dtype)
    return Tensor(name, array)


def sizes(direction: Direction, transposed: bool) -> tuple[int, int, int]:
    """D, H and the width of h."""
    for matrix in (direction.kernel, direction.recurrent_kernel, direction.projection):
        if matrix and (matrix.value.ndim != 2 or matrix.value.size == 0):
            raise ValueError(
                f"`{matrix.name}` must be a matrix, but has shape {matrix.value.shape}."
            )
    order = slice(None, None, -1 if transposed else 1)
    width = direction.kernel.value.shape[order][0]
    if direction.projection:
        units, outputs = direction.projection.value.shape[order]
        return width, units, outputs
    name, recurrent = direction.recurrent_kernel
    units, gates = recurrent.shape[order]
    if gates != 4 * units:
        other = {3 * units: "a GRU", units: "a plain RNN"}.get(gates)
        raise ValueError(
            f"`{name}` must have shape {'[4H, H]' if transposed else '[H, 4H]'}, but has "
            f"{recurrent.shape}." + (f" These are the weights of {other}." if other else "")
        )
    return width, units, units


def assemble(
    layers: Sequence[Sequence[Direction]], *, transposed: bool, gates: str = "ifgo", **settings: Any
) -> Converted:
    """Joins the directions of each layer, which must all have the same fields.

    Args:
        layers: For each layer its one direction, or its two with the forward one first.
        transposed: Whether the matrices are [outputs, inputs].
        gates: Their order in the source. Peepholes are [3H], in the same order.
        **settings: What the source says besides its arrays.
    """
    first = layers[0][0]
    in_features, units, outputs = sizes(first, transposed)
    basis = (first.projection or first.recurrent_kernel).name

    def checked(source: Tensor, *shape: int, why: str = f"to match `{basis}`") -> np.ndarray:
        expected = shape[::-1] if transposed else shape
        arguments.check_shape(source.name, source.value, expected, why)  # type: ignore[arg-type]
        return source.value.T if transposed else source.value

    def reorder(array: np.ndarray, theirs: str = gates, ours: str = "ifgo") -> np.ndarray:
        blocks = dict(zip(theirs, np.split(array, len(theirs), axis=-1), strict=True))
        return np.concatenate([blocks[gate] for gate in ours], axis=-1)

    def convert(direction: Direction, width: int, why: str) -> dict[str, np.ndarray]:
        sizes(direction, transposed)  # names a GRU as one, in any layer
        own = {
            "recurrent_kernel": reorder(checked(direction.recurrent_kernel, outputs, 4 * units)),
            "kernel": reorder(checked(direction.kernel, width, 4 * units, why=why)),
        }
        if biases := [checked(bias, 4 * units) for bias in direction.biases]:
            wide = np.promote_types(biases[0].dtype, np.float32) if biases[1:] else biases[0].dtype
            own["bias"] = reorder(np.sum([bias.astype(wide) for bias in biases], 0, wide))
        if direction.peephole:
            flat = checked(direction.peephole, 3 * units)
            own["peephole"] = reorder(flat, gates.replace("g", ""), "ifo").reshape(3, units)
        if direction.projection:
            own["projection"] = checked(direction.projection, units, outputs).copy()
        return own

    params, width, why = {}, in_features, f"to match `{basis}` and the input's width"
    for k, directions in enumerate(layers):
        for suffix, direction in zip(("", "_reverse"), directions, strict=False):
            params[f"layer_{k}{suffix}"] = convert(direction, width, why)
        width = outputs * (1 if settings.get("merge") == "sum" else len(directions))
        why = f"to match `{basis}` and the layer before"
    dtypes = {a.dtype for own in params.values() for name, a in own.items() if name != "bias"}
    with jax.numpy_dtype_promotion("standard"):
        param_dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
    inferred = {
        "num_layers": len(layers),
        "bidirectional": len(layers[0]) == 2,
        "use_bias": bool(first.biases),
        "use_peepholes": first.peephole is not None,
        "projection_features": outputs if first.projection else None,
        "param_dtype": param_dtype,
    }
    return Converted(in_features, units, inferred | settings, params)
