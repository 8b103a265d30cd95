"""Checks the arguments that all cells share, and brings a call to the implementations' form."""

from collections import Counter
from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlstm._recurrence import cuda
from jaxlstm._recurrence.cell import Cell
from jaxlstm._recurrence.types import LIVE, MATRICES, RESET, Operands, Options
from jaxlstm._runtime import arguments, axes, int8, sharding
from jaxlstm._runtime.dispatch import is_symbolic
from jaxlstm._runtime.int8 import Floats, Matrix
from jaxlstm._runtime.numerics import accumulator

Container = TypeVar("Container")


class Kernels(Protocol):
    """The fields that the weights of every cell have."""

    @property
    def kernel(self) -> Matrix: ...

    @property
    def recurrent_kernel(self) -> Matrix: ...


_NARROW = {jnp.dtype("bfloat16")}, {jnp.dtype("float16")}  # see `Operands`

# RL code makes its first `done` flags with `jnp.zeros`, so a reset may be floats. A mask of floats
# may be additive, where 0 marks the steps to keep.
_AS_BOOLEANS = {"mask": arguments.booleans, "reset": arguments.nonzero}

CELL_WITH_GATES = {1: "a plain RNN", 3: "a GRU", 4: "an LSTM"}  # to say whose weights these are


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


def matrices_of(weights: Kernels) -> dict[str, Any]:
    """The matrices that some weights or operands have."""
    return {n: matrix for n in MATRICES if (matrix := getattr(weights, n, None)) is not None}


def groups_of(matrix: str, gates: int) -> int:
    """How many groups of columns the named matrix has in int8."""
    return 1 if matrix == "projection" else gates


def as_operand(matrix: Matrix) -> jax.Array:
    """A checked matrix, for the `Operands` that `prepare` takes. That unpacks a quantised one."""
    return cast(jax.Array, matrix)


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
    return x, _batch_shape(x, time_major)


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


def per_unit(weight: Floats | None, size: int, dtype: np.dtype) -> jax.Array:
    """A bias or the like, or zeros. It is cast to x's type as every weight is, and then widened."""
    wide = accumulator(dtype)
    if weight is None:
        return jnp.zeros(size, wide)
    return jnp.asarray(weight).astype(dtype).astype(wide)


def prepare(
    cell: Cell,
    call: Operands,
    *,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
    return_sequences: bool = True,
) -> tuple[Options, Operands]:
    """Completes a call whose shapes are checked: casts its arrays, and checks its options."""
    if checkpoint_every is not None:
        checkpoint_every = arguments.count("checkpoint_every", checkpoint_every)
    reverse, x = _check_reverse(reverse), call.x
    masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
    given = matrices_of(call)
    quantized = {name: m for name, m in given.items() if isinstance(m, int8.QuantizedMatrix)}
    in_int8 = {name: matrix for name, matrix in quantized.items() if matrix.is_int8}
    options = Options(
        implementation=arguments.implementation(implementation),
        dtype=x.dtype,
        batch_rank=x.ndim - 2,
        time_major=bool(time_major),
        reverse=reverse if isinstance(reverse, bool) else None,
        precision=arguments.precision(precision),
        cell=cell,
        projected=call.projection is not None,
        checkpoint_every=checkpoint_every,
        cuda_kernel=cuda.forced_kernel.get(),
        masking=tuple(name for name, value in masking.items() if value is not None),
        int8_matrices=tuple(in_int8),
        return_sequences=arguments.flag("return_sequences", return_sequences),
    )
    floats = {
        name: matrix.values if quantized else matrix
        for name, matrix in given.items()
        if name not in in_int8
    }
    stay_narrow = x.dtype == jnp.float32 and {m.dtype for m in floats.values()} in _NARROW
    matrices = {name: m if stay_narrow else m.astype(x.dtype) for name, m in floats.items()}
    for name, matrix in in_int8.items():
        matrices |= {name: matrix.values, f"{name}_scales": matrix.scales}
    batch = _batch_shape(x, time_major)
    return options, call._replace(
        **matrices,
        c=call.c.astype(accumulator(x.dtype)),
        h=call.h.astype(x.dtype),
        flags=_flags(options, x.shape[:-1], batch, reverse, **masking) if options.masking else None,
        reverse=None if isinstance(reverse, bool) else reverse,
    )


def _batch_shape(x: jax.Array, time_major: bool) -> tuple[int, ...]:
    return x.shape[1:-1] if time_major else x.shape[:-2]


def _to_match(weights: Kernels) -> str:
    return f"to match `weights.recurrent_kernel` of shape {weights.recurrent_kernel.shape}"


def _likely_mistake(shape: tuple[int, ...], gates: int) -> str:
    if len(shape) != 2:
        return ""
    if shape[0] == gates * shape[1]:
        return " Weights from PyTorch need transposing."
    for count, other in CELL_WITH_GATES.items():
        if shape[1] == count * shape[0]:
            return f" That shape is for {other}, and this is {CELL_WITH_GATES.get(gates, 'not')}."
    return ""


def _check_width(name: str, x: jax.Array, kernel: Matrix) -> None:
    if x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"The last axis of `{name}` must have size {kernel.shape[0]}, to match "
            f"`weights.kernel` of shape {kernel.shape}, but `{name}` has shape {x.shape}."
        )


def _check_reverse(reverse: object) -> bool | jax.Array:
    if not isinstance(reverse, jax.Array | np.ndarray):
        return arguments.flag("reverse", reverse)
    if reverse.shape != () or reverse.dtype != bool:
        raise TypeError(
            f"`reverse` must be a boolean scalar, but is {reverse.dtype} of shape {reverse.shape}."
        )
    return jnp.asarray(reverse)


def per_step(name: str, value: object, shape: tuple[int, ...], time_major: bool) -> jax.Array:
    """A user's `mask` or `reset`, as a boolean for each step of each row."""
    flags, axis = _AS_BOOLEANS[name](name, value), 0 if time_major else len(shape) - 1
    if flags.shape == (shape[axis],):  # the same for all rows
        return jax.lax.broadcast_in_dim(flags, shape, (axis,))
    swapped = Counter(flags.shape) == Counter(shape)
    hint = f" Check the order of its axes: `time_major` is {time_major}." * swapped
    arguments.check_shape(name, flags, shape, "that of `x` without its last axis, or [T]", hint)
    return flags


def _flags(
    options: Options,
    shape: tuple[int, ...],
    batch: tuple[int, ...],
    reverse: bool | jax.Array,
    seq_lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> jax.Array:
    """Folds lengths, mask and resets into one byte for each step of each row."""
    axis = options.time_axis

    given = {
        name: axes.NamedArray(
            per_step(name, value, shape, options.time_major), options.axes_of("flags")
        )
        for name, value in {"mask": mask, "reset": reset}.items()
        if value is not None
    }
    if seq_lengths is not None:
        lengths = arguments.lengths("seq_lengths", seq_lengths, shape[axis])
        arguments.check_shape("seq_lengths", lengths, batch, "the batch axes of `x`")
        given["seq_lengths"] = axes.NamedArray(lengths, options.batch_axes)
    # On an explicit mesh they may be sharded in ways that disagree, or along time.
    aligned = axes.values(sharding.align(given))
    time = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    inside = jnp.ones(shape, bool)
    if seq_lengths is not None:
        inside = time < jnp.expand_dims(aligned["seq_lengths"], axis)
    live = inside if mask is None else inside & aligned["mask"]
    flags = live.astype(jnp.uint8) * LIVE
    if reset is not None:
        starts = inside & aligned["reset"]
        # Going backward, the boundary between t - 1 and t is met on reaching t - 1.
        ends = jnp.roll(starts & (time > 0), -1, axis)
        flags |= jnp.where(reverse, ends, starts).astype(jnp.uint8) * RESET
    return flags
