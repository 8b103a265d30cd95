"""Checks a source's arrays against each other, and brings them to our layout."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._runtime import arguments
from jaxlstm.convert._converted import NAMES, Converted

GATES = {"lstm": "ifgo", "gru": "rzn"}  # in our order


class Tensor(NamedTuple):
    name: str  # what the source calls it, for errors
    value: np.ndarray


class Direction(NamedTuple):
    """One layer and direction. Matrices may be transposed. Of two biases, h's is the second."""

    kernel: Tensor
    recurrent_kernel: Tensor
    biases: Sequence[Tensor] = ()
    peephole: Tensor | None = None
    projection: Tensor | None = None


class Sizes(NamedTuple):
    cell: str
    inputs: int  # D
    units: int  # H
    outputs: int  # the width of h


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


def sizes(direction: Direction, transposed: bool) -> Sizes:
    """The recurrent kernel's shape tells which cell it is."""
    for matrix in (direction.kernel, direction.recurrent_kernel, direction.projection):
        if matrix and (matrix.value.ndim != 2 or matrix.value.size == 0):
            raise ValueError(
                f"`{matrix.name}` must be a matrix, but has shape {matrix.value.shape}."
            )
    order = slice(None, None, -1 if transposed else 1)
    width = direction.kernel.value.shape[order][0]
    if direction.projection:
        units, outputs = direction.projection.value.shape[order]
        return Sizes("lstm", width, units, outputs)
    name, recurrent = direction.recurrent_kernel
    units, gates = recurrent.shape[order]
    for cell, letters in GATES.items():
        if gates == len(letters) * units:
            return Sizes(cell, width, units, units)
    lstm, gru = (f"[{n}H, H]" if transposed else f"[H, {n}H]" for n in (4, 3))
    raise ValueError(
        f"`{name}` must have shape {lstm} for an LSTM or {gru} for a GRU, but has "
        f"{recurrent.shape}." + " These are the weights of a plain RNN." * (gates == units)
    )


def reorder(array: np.ndarray, old: str, new: str) -> np.ndarray:
    """Moves the blocks of the last axis, for which each order has a letter."""
    blocks = dict(zip(old, np.split(array, len(old), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in new], axis=-1)


def describe(cell: str, inputs: object, units: object, directions: int = 1, layers: int = 1) -> str:
    """For errors that list a model's layers."""
    text = f"{NAMES[cell]} from {inputs} features to {units} units"
    return (
        text + f", {layers} layers deep" * (layers > 1) + ", in both directions" * (directions > 1)
    )


def assemble(
    layers: Sequence[Sequence[Direction]],
    *,
    transposed: bool,
    orders: Mapping[str, str] = GATES,
    **settings: object,
) -> Converted:
    """Joins the directions of each layer, which must all have the same fields.

    Args:
        layers: For each layer its one direction, or its two with the forward one first.
        transposed: Whether the matrices are [outputs, inputs].
        orders: For each cell, the order of its gates in the source. Peepholes are [3H], in the
            same order.
        **settings: What the source says besides its arrays.
    """
    first = layers[0][0]
    cell, in_features, units, outputs = sizes(first, transposed)
    gates, columns = orders[cell], len(GATES[cell]) * units
    # Only in this GRU does the reset gate come between the two biases.
    keeps_both_biases = cell == "gru" and settings.setdefault("reset_after", True)
    basis = (first.projection or first.recurrent_kernel).name

    def checked(source: Tensor, *shape: int, why: str = f"to match `{basis}`") -> np.ndarray:
        expected = shape[::-1] if transposed else shape
        arguments.check_shape(source.name, source.value, expected, why)
        return source.value.T if transposed else source.value

    def in_order(array: np.ndarray) -> np.ndarray:
        return reorder(array, gates, GATES[cell])

    def convert(direction: Direction, width: int, why: str) -> dict[str, np.ndarray]:
        if (other := sizes(direction, transposed).cell) != cell:
            raise ValueError(
                f"The layers must have one kind of cell, but `{basis}` is that of {NAMES[cell]} "
                f"and `{direction.recurrent_kernel.name}` that of {NAMES[other]}."
            )
        fields = {
            "recurrent_kernel": in_order(checked(direction.recurrent_kernel, outputs, columns)),
            "kernel": in_order(checked(direction.kernel, width, columns, why=why)),
        }
        biases = [checked(bias, columns) for bias in direction.biases]
        if biases and keeps_both_biases:
            fields["bias"], fields["recurrent_bias"] = map(in_order, biases)
        elif biases:
            wide = np.promote_types(biases[0].dtype, np.float32) if biases[1:] else biases[0].dtype
            fields["bias"] = in_order(np.sum([bias.astype(wide) for bias in biases], 0, wide))
        if direction.peephole:
            flat = checked(direction.peephole, 3 * units)
            fields["peephole"] = reorder(flat, gates.replace("g", ""), "ifo").reshape(3, units)
        if direction.projection:
            fields["projection"] = checked(direction.projection, units, outputs).copy()
        return fields

    params, width, why = {}, in_features, f"to match `{basis}` and the input's width"
    for k, directions in enumerate(layers):
        for suffix, direction in zip(("", "_reverse"), directions, strict=False):
            params[f"layer_{k}{suffix}"] = convert(direction, width, why)
        width = outputs * len(directions)
        why = f"to match `{basis}` and the layer before"
    dtypes = {a.dtype for p in params.values() for name, a in p.items() if "bias" not in name}
    with jax.numpy_dtype_promotion("standard"):
        param_dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
    inferred = {
        "num_layers": len(layers),
        "bidirectional": len(layers[0]) == 2,
        "use_bias": bool(first.biases),
        "param_dtype": param_dtype,
    }
    if cell == "lstm":
        inferred["use_peepholes"] = first.peephole is not None
        inferred["projection_features"] = outputs if first.projection else None
    return Converted(in_features, units, inferred | settings, params, cell)
