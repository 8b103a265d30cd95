"""Checks the weights, the input and the carry of an LSTM or a GRU."""

from collections import Counter
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._recurrence.types import MATRICES
from jaxlstm._runtime import arguments, axes, int8
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.int8 import Matrix

Container = TypeVar("Container")


class Kernels(Protocol):
    """The fields that the weights of both cells have."""

    @property
    def kernel(self) -> Matrix: ...

    @property
    def recurrent_kernel(self) -> Matrix: ...


# RL code makes its first `done` flags with `jnp.zeros`, so a reset may be floats. A mask of floats
# may be additive, where 0 marks the steps to keep.
_AS_BOOLEANS = {"mask": arguments.booleans, "reset": arguments.nonzero}

_CELL_WITH_GATES = {1: "a plain RNN", 3: "a GRU", 4: "an LSTM"}  # to say whose weights these are


def public_container(container: type[Container]) -> type[Container]:
    """Makes pickles and `jax.export` know a named tuple by its public name, which never moves."""
    container.__module__ = "jaxlstm"
    name = f"jaxlstm.{container.__name__}"
    return jax.export.register_namedtuple_serialization(container, serialized_name=name)


def check_container(weights: Any, container: Any, gates: int) -> Any:
    """Returns the weights, which must be this kind of named tuple, as JAX arrays of floats.

    Either all the matrices or none may be a `QuantizedMatrix` instead.
    """
    if not isinstance(weights, container):
        raise TypeError(
            f"`weights` must be a jaxlstm.{container.__name__}, but is a {type(weights).__name__}."
        )

    def checked(name: str, value: object) -> Matrix | None:
        if value is None and name in container._field_defaults:
            return None
        if name in MATRICES and isinstance(value, int8.QuantizedMatrix):
            return int8.check(f"weights.{name}", value, groups_of(name, gates), name == "kernel")
        int8.check_restored(f"weights.{name}", value)
        return arguments.floats(f"weights.{name}", value)

    weights = container._make(checked(*field) for field in weights._asdict().items())
    is_quantized = {n: isinstance(m, int8.QuantizedMatrix) for n, m in matrices_of(weights).items()}
    if len(set(is_quantized.values())) > 1:
        names = " and ".join(filter(is_quantized.get, is_quantized))
        raise TypeError(
            "The matrices of `weights` must be all quantised or all floats, but only "
            f"{names} went through `jaxlstm.quantize`."
        )
    return weights


def matrices_of(weights: Kernels) -> dict[str, Matrix]:
    """The matrices that the weights have."""
    return {n: matrix for n in MATRICES if (matrix := getattr(weights, n, None)) is not None}


def groups_of(matrix: str, gates: int) -> int:
    """How many groups of columns the named matrix has in int8."""
    return 1 if matrix == "projection" else gates


def check_kernels(weights: Kernels, gates: int, projection: Matrix | None = None) -> int:
    """`weights.kernel` and `weights.recurrent_kernel` must have so many gates. Returns H."""
    kernel, recurrent = weights.kernel, weights.recurrent_kernel
    if projection is not None:
        if projection.ndim != 2:
            raise ValueError(
                f"`weights.projection` must have shape [H, P], but has {projection.shape}."
            )
        why = f"[P, {gates}H] to match `weights.projection` of shape {projection.shape}"
        shape = projection.shape[1], gates * projection.shape[0]
        arguments.check_shape("weights.recurrent_kernel", recurrent, shape, why)
    elif recurrent.ndim != 2 or recurrent.shape[1] != gates * recurrent.shape[0]:
        raise ValueError(
            f"`weights.recurrent_kernel` must have shape [H, {gates}H], but has {recurrent.shape}."
            + _likely_mistake(recurrent.shape, gates)
        )
    width = recurrent.shape[1]
    if kernel.ndim != 2 or kernel.shape[1] != width:
        raise ValueError(
            f"`weights.kernel` must have shape [D, {width}], {_to_match(weights)}, "
            f"but has {kernel.shape}."
        )
    return width // gates


def check_optional(weights: Kernels, field: str, *shape: int) -> None:
    """One field of the weights must have this shape, if it is there."""
    if (value := getattr(weights, field)) is not None:
        arguments.check_shape(f"weights.{field}", value, shape, _to_match(weights))


def check_input(
    x: ArrayLike, kernel: Matrix, time_major: bool
) -> tuple[jax.Array, tuple[int, ...]]:
    """Returns x as a JAX array, and the sizes of its batch axes."""
    time_major, x = arguments.flag("time_major", time_major), arguments.floats("x", x)
    if x.ndim < 2:
        layout = "[T, *batch, D]" if time_major else "[*batch, T, D]"
        raise ValueError(f"`x` must have shape {layout}, but has {x.shape}.")
    steps = x.shape[0 if time_major else -2]
    if not is_symbolic(steps) and steps >= 2**31:
        raise ValueError(f"`x` must have fewer than 2**31 steps, but has {steps}.")
    _check_width("x", x, kernel)
    return x, batch_shape(x, time_major)


def check_step(x_t: ArrayLike, kernel: Matrix, **masking: object) -> tuple[jax.Array, axes.Values]:
    """Returns one step's input, and its mask and resets if given, as time-major sequences."""
    x_t = arguments.floats("x_t", x_t)
    _check_width("x_t", x_t, kernel)
    given = {n: _AS_BOOLEANS[n](n, value) for n, value in masking.items() if value is not None}
    for name, value in given.items():
        arguments.check_shape(name, value, x_t.shape[:-1], "that of `x_t` without its last axis")
    return x_t[None], {name: value[None] for name, value in given.items()}


def check_order(name: str, x: object, carry: object, weights: Kernels) -> None:
    """Refuses a carry in the place of the input. Stacked into one array, it might even fit."""
    if not getattr(carry, "shape", ()):
        return
    if isinstance(x, tuple):
        is_swapped = any(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(x))
    else:
        inputs, outputs = weights.kernel.shape[:1], weights.recurrent_kernel.shape[:1]
        widths = getattr(x, "shape", ())[-1:], getattr(carry, "shape", ())[-1:]
        is_swapped = inputs != outputs and widths == (outputs, inputs)
    if is_swapped:
        raise TypeError(
            f"`{name}` and the carry seem to be swapped: `{name}` has the shapes "
            f"{jax.tree.map(jnp.shape, x)}, and the carry has {jax.tree.map(jnp.shape, carry)}. A "
            "layer's `step` takes (carry, x_t). Every other call takes the input first."
        )


def check_carry_fields(name: str, carry: object) -> None:
    """A named tuple says what it holds, and Haiku's, for one, has h first."""
    fields = getattr(carry, "_fields", ("c", "h"))
    if fields != ("c", "h"):
        raise TypeError(
            f"`{name}` must hold (c, h) in that order, but has a {type(carry).__name__} with the "
            f"fields {fields}. Pass `jaxlstm.Carry(c=..., h=...)` or a plain pair in its place."
        )


def check_state(
    name: str, value: object, batch: tuple[int, ...], width: int, letter: str = "H"
) -> jax.Array:
    """Returns one array of the carry, with batch axes. `letter` is what the docs call its width."""
    state = arguments.floats(name, value)
    if state.shape == (width,):
        return jnp.broadcast_to(state, (*batch, width))
    why = f"the batch axes of `x` and then the {letter} of `weights.recurrent_kernel`"
    arguments.check_shape(name, state, (*batch, width), why)
    return state


def batch_shape(x: jax.Array, time_major: bool) -> tuple[int, ...]:
    return x.shape[1:-1] if time_major else x.shape[:-2]


def _to_match(weights: Kernels) -> str:
    return f"to match `weights.recurrent_kernel` of shape {weights.recurrent_kernel.shape}"


def _likely_mistake(shape: tuple[int, ...], gates: int) -> str:
    if len(shape) != 2:
        return ""
    if shape[0] == gates * shape[1]:
        return " Weights from PyTorch need transposing."
    for count, other in _CELL_WITH_GATES.items():
        if shape[1] == count * shape[0]:
            return f" That shape is for {other}, and this is {_CELL_WITH_GATES[gates]}."
    return ""


def _check_width(name: str, x: jax.Array, kernel: Matrix) -> None:
    if x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"The last axis of `{name}` must have size {kernel.shape[0]}, to match "
            f"`weights.kernel` of shape {kernel.shape}, but `{name}` has shape {x.shape}."
        )


def per_step(name: str, value: object, shape: tuple[int, ...], time_major: bool) -> jax.Array:
    """A user's `mask` or `reset`, as a boolean for each step of each row."""
    flags, axis = _AS_BOOLEANS[name](name, value), 0 if time_major else len(shape) - 1
    if flags.shape == (shape[axis],):  # the same for all rows
        return jax.lax.broadcast_in_dim(flags, shape, (axis,))
    swapped = Counter(flags.shape) == Counter(shape)
    hint = f" Check the order of its axes: `time_major` is {time_major}." * swapped
    arguments.check_shape(name, flags, shape, "that of `x` without its last axis, or [T]", hint)
    return flags
