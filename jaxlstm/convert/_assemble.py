"""Checks a source's arrays against each other, and brings them to our layout."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._runtime import arguments
from jaxlstm.convert._converted import NAMES

GATES = {"lstm": "ifgo", "gru": "rzn"}  # in our order


class Tensor(NamedTuple):
    name: str  # what the source calls it, for errors
    value: np.ndarray


class SourceWeights(NamedTuple):
    """One layer and direction, in the source's layout. Of two biases, h's is the second."""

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


def sizes(source: SourceWeights, transposed: bool) -> Sizes:
    """The recurrent kernel's shape tells which cell it is."""
    for matrix in (source.kernel, source.recurrent_kernel, source.projection):
        if matrix and (matrix.value.ndim != 2 or matrix.value.size == 0):
            raise ValueError(
                f"`{matrix.name}` must be a matrix, but has shape {matrix.value.shape}."
            )

    def our_shape(matrix: Tensor) -> tuple[int, ...]:
        return matrix.value.shape[::-1] if transposed else matrix.value.shape

    inputs, _ = our_shape(source.kernel)
    if source.projection:
        return Sizes("lstm", inputs, *our_shape(source.projection))
    units, columns = our_shape(source.recurrent_kernel)
    for cell, letters in GATES.items():
        if columns == len(letters) * units:
            return Sizes(cell, inputs, units, units)
    name, recurrent = source.recurrent_kernel
    lstm, gru = (f"[{n}H, H]" if transposed else f"[H, {n}H]" for n in (4, 3))
    hint = " These are the weights of a plain RNN." if columns == units else ""
    raise ValueError(
        f"`{name}` must have shape {lstm} for an LSTM or {gru} for a GRU, but has "
        f"{recurrent.shape}.{hint}"
    )


def reorder(array: np.ndarray, old: str, new: str) -> np.ndarray:
    """Moves the blocks of the last axis, for which each order has a letter."""
    blocks = dict(zip(old, np.split(array, len(old), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in new], axis=-1)


def describe(cell: str, inputs: object, units: object, directions: int = 1, layers: int = 1) -> str:
    """For errors that list a model's layers."""
    depth = f", {layers} layers deep" if layers > 1 else ""
    both = ", in both directions" if directions > 1 else ""
    return f"{NAMES[cell]} from {inputs} features to {units} units{depth}{both}"


def in_our_layout(
    source: SourceWeights,
    *,
    transposed: bool,
    orders: Mapping[str, str] = GATES,
    reset_after: bool = True,
    like: SourceWeights | None = None,
    inputs: int | None = None,
) -> dict[str, np.ndarray]:
    """One direction's parameters, which share no memory with the source.

    Args:
        source: Its arrays.
        transposed: Whether the matrices are [outputs, inputs].
        orders: For each cell, the order of its gates in the source. Peepholes are [3H], in the
            same order.
        reset_after: The form of a GRU. Only in this one does the reset gate come between the two
            biases, so that they cannot be added.
        like: Another direction, whose cell and sizes this one must have.
        inputs: The width that it must read instead, if it follows another layer.
    """
    like = like or source
    cell, first_inputs, units, outputs = sizes(like, transposed)
    basis, columns = (like.projection or like.recurrent_kernel).name, len(GATES[cell]) * units
    check_same_cell(basis, cell, source.recurrent_kernel.name, sizes(source, transposed).cell)

    def checked(weight: Tensor, *shape: int, also: str = "") -> np.ndarray:
        expected = shape[::-1] if transposed else shape
        arguments.check_shape(weight.name, weight.value, expected, f"to match `{basis}`{also}")
        return weight.value.T if transposed else weight.value

    def in_order(array: np.ndarray) -> np.ndarray:
        return reorder(array, orders[cell], GATES[cell])

    before = " and the layer before" if inputs else " and the input's width"
    fields = {
        "recurrent_kernel": in_order(checked(source.recurrent_kernel, outputs, columns)),
        "kernel": in_order(checked(source.kernel, inputs or first_inputs, columns, also=before)),
    }
    biases = [checked(bias, columns) for bias in source.biases]
    if biases and cell == "gru" and reset_after:
        fields["bias"], fields["recurrent_bias"] = map(in_order, biases)
    elif biases:
        wide = np.promote_types(biases[0].dtype, np.float32) if biases[1:] else biases[0].dtype
        fields["bias"] = in_order(np.sum([bias.astype(wide) for bias in biases], 0, wide))
    if source.peephole:
        flat = checked(source.peephole, 3 * units)
        fields["peephole"] = reorder(flat, orders[cell].replace("g", ""), "ifo").reshape(3, units)
    if source.projection:
        fields["projection"] = checked(source.projection, units, outputs).copy()
    return fields


def check_same_cell(name: str, cell: str, other_name: str, other_cell: str) -> None:
    if other_cell != cell:
        raise ValueError(
            f"The layers must have one kind of cell, but `{name}` is that of {NAMES[cell]} and "
            f"`{other_name}` that of {NAMES[other_cell]}. Convert each by itself."
        )


def param_dtype(params: Mapping[str, Mapping[str, np.ndarray]]) -> np.dtype:
    """The matrices' type. That of a bias may be wider, if it is a sum."""
    matrices = "kernel", "recurrent_kernel", "projection"
    dtypes = {fields[m].dtype for fields in params.values() for m in matrices if m in fields}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
