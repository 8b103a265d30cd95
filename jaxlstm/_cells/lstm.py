"""The LSTM: its weights, its arithmetic and its public functions."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._recurrence import activations as activation_functions
from jaxlstm._recurrence import preparing, validation
from jaxlstm._recurrence.activations import ActivationLike
from jaxlstm._recurrence.cell import Blocks, Cell
from jaxlstm._recurrence.run import run
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.int8 import Floats, Matrix, MatrixType
from jaxlstm._runtime.numerics import accumulator

GATES = 4
STANDARD = ("sigmoid", "tanh", "tanh")


@validation.public_container
class LSTMWeights(NamedTuple, Generic[MatrixType]):
    """The weights of one layer and direction. The gates lie side by side as i, f, g, o.

    Attributes:
        kernel: [D, 4H], applied to the input.
        recurrent_kernel: [H, 4H], applied to h; [P, 4H] if there is a projection.
        bias: [4H], or None.
        peephole: [3, H], or None: how the i and f gates read the old c, and the o gate the new.
        projection: [H, P], or None. It is applied to the cell's output to give h.

    Examples:
        >>> kernel, recurrent_kernel = jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8))  # D = 3, H = 8
        >>> weights = jaxlstm.LSTMWeights(kernel, recurrent_kernel, bias=jnp.zeros(4 * 8))
    """

    kernel: MatrixType
    recurrent_kernel: MatrixType
    bias: Floats | None = None
    peephole: Floats | None = None
    projection: MatrixType | None = None


@validation.public_container
class Carry(NamedTuple):
    """The state between steps, in Flax's order.

    Attributes:
        c: `[*batch, H]`, the cell state. It is float32 when the input has 16 bits.
        h: `[*batch, H]`, the last output, in the input's type; `[*batch, P]` if it is projected.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> carry = jaxlstm.Carry(c=jnp.zeros((2, 8)), h=jnp.ones((2, 8)))
        >>> carry, y = jaxlstm.lstm(jnp.ones((2, 10, 3)), weights, carry)
    """

    c: jax.Array
    h: jax.Array


class LSTM(Cell):
    """The standard cell. ffi/core/cells/lstm.h has the kernels' version of this and the next."""

    name, gates, memory_gate = "lstm", GATES, 1
    saved_activations = "sigmoid", "sigmoid", "tanh", "sigmoid"

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        i, f, g, o = gates
        c = f * old_c + i * g
        return {"i": i, "f": f, "g": g, "o": o, "c": c, "h": o * jnp.tanh(c)}


class GeneralLSTM(Cell):
    """The cell with peepholes, clipping and any activations."""

    name, gates = "lstm_general", GATES

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate, output = self.activations
        i, f, g, o = gates
        if peepholes:
            i, f = i + peepholes[0] * old_c, f + peepholes[1] * old_c
        i, f, g = gate(i), gate(f), candidate(g)
        c = f * old_c + i * g
        if self.clip is not None:
            # Unlike `jnp.clip`, this passes the whole gradient at the bound, where c often is.
            c = jnp.where(c > self.clip, self.clip, jnp.where(c < -self.clip, -self.clip, c))
        o = gate(o + peepholes[2] * c if peepholes else o)
        return {"i": i, "f": f, "g": g, "o": o, "c": c, "h": o * output(c)}

    def peephole_terms(
        self, gates: Blocks, old_c: jax.Array, peepholes: Blocks, dsums: Blocks
    ) -> Blocks:
        di, df, _, do = dsums
        c, _ = self.forward(gates, old_c, peepholes)
        return [di * old_c, df * old_c, do * c]


def lstm(
    x: ArrayLike,
    weights: LSTMWeights[Matrix],
    carry: Sequence[ArrayLike] | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    return_sequences: bool = True,
    activations: Sequence[ActivationLike] = STANDARD,
    cell_clip: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: Implementation = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs one LSTM layer over a batch of sequences.

    At a skipped step y is 0, the carry is kept, and x has no effect on any value or gradient, even
    if it is NaN.

    Args:
        x: [*batch, T, D], or [T, *batch, D] if `time_major`. Weights and h are cast to its type.
        weights: The layer's weights, or what `quantize` made of them.
        carry: The initial (c, h), each [*batch, H], or [H] for all rows. The default is zero.
            A named tuple must have the fields c and h.
        seq_lengths: Integers [*batch], clamped to [0, T]. Steps at or past the length are skipped.
        mask: Booleans with the shape of `x` without D, or [T] for all rows. Steps where it is false
            are skipped.
        reset: Booleans or numbers, with a shape that `mask` may have. Where `reset[t]` is not 0, a
            new segment starts from a zero carry: no state crosses between t - 1 and t, in either
            direction.
        reverse: Whether to read each row from its last valid step. y stays in input order. It may
            be a traced scalar, so that one `vmap` runs both directions.
        time_major: Whether time is the first axis of `x`, `mask`, `reset` and y.
        return_sequences: If False, y loses its time axis. It is each row's last output in reading
            order, or 0 if no step is live, and inference stores no other.
        activations: Those of the gates, the candidate and the output. Each is a name or
            (name, alpha[, beta]): "sigmoid", "tanh", "relu", "affine", "leaky_relu",
            "thresholded_relu", "scaled_tanh", "hard_sigmoid", "elu", "softsign", "softplus" or
            "identity". JAX's own function, such as `jnp.tanh`, may stand for a name. The standard
            ones are ("sigmoid", "tanh", "tanh").
        cell_clip: A bound on the size of the new c. The clipped value is carried.
        precision: As in `jax.lax.dot`.
        checkpoint_every: Keep only every so many steps' carry for the backward pass, which then
            runs the steps between them again.
        implementation: "auto", "xla", "simd", "onednn" or "cuda". A named one runs or raises
            ValueError.

    Returns:
        The final carry, in the type of container that was passed, and y, which has the shape of
        `x` with H, or P if there is a projection, in place of D.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> (c, h), y = jaxlstm.lstm(jnp.ones((2, 10, 3)), weights, seq_lengths=jnp.array([10, 4]))
    """
    options, call = prepare(
        x,
        weights,
        carry,
        seq_lengths=seq_lengths,
        mask=mask,
        reset=reset,
        reverse=reverse,
        time_major=time_major,
        return_sequences=return_sequences,
        activations=activations,
        cell_clip=cell_clip,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )
    results = run(options, call)
    final = results["final_memory"], results["final_h"]
    if carry is None:
        return Carry(*final), results["y"]
    rebuild: Any = getattr(carry, "_make", type(carry))
    return rebuild(final), results["y"]


def lstm_step(
    x_t: ArrayLike,
    weights: LSTMWeights[Matrix],
    carry: Sequence[ArrayLike],
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    activations: Sequence[ActivationLike] = STANDARD,
    cell_clip: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs a single step. T calls of this equal one call of `lstm`.

    Args:
        x_t: [*batch, D].
        weights: As in `lstm`.
        carry: The (c, h) before the step, each [*batch, H].
        mask: Booleans [*batch]. Where false, the step is skipped: y is 0 and the carry is kept.
        reset: Booleans or numbers [*batch]. Where not 0, the carry is zeroed before the step.
        activations: As in `lstm`.
        cell_clip: As in `lstm`.
        precision: As in `lstm`.
        implementation: As in `lstm`.

    Returns:
        The new carry, and the output [*batch, H].

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> carry = jaxlstm.zero_carry(weights, batch_shape=2)
        >>> carry, y_t = jaxlstm.lstm_step(jnp.ones((2, 3)), weights, carry)
    """
    weights = check_weights(weights)
    validation.check_order("x_t", x_t, carry, weights)
    x, masking = validation.check_step(x_t, weights.kernel, mask=mask, reset=reset)
    new_carry, y = lstm(
        x,
        weights,
        carry,
        mask=masking.get("mask"),
        reset=masking.get("reset"),
        time_major=True,
        activations=activations,
        cell_clip=cell_clip,
        precision=precision,
        implementation=implementation,
    )
    return new_carry, y[0]


def choose_cell(
    activations: Sequence[ActivationLike], cell_clip: float | None, has_peepholes: bool
) -> Cell:
    """From users' arguments."""
    functions = activation_functions.check(
        activations, ["the gates", "the candidate", "the output"]
    )
    if cell_clip is not None and not (activation_functions.is_number(cell_clip) and cell_clip > 0):
        raise ValueError(
            f"`cell_clip` must be a positive Python number or None, but is {cell_clip!r}."
        )
    clip = None if cell_clip in (None, math.inf) else float(cell_clip)
    is_given = {
        "weights.peephole": has_peepholes,
        "cell_clip": clip is not None,
        "activations": tuple(activation.name for activation in functions) != STANDARD,
    }
    extras = tuple(filter(is_given.get, is_given))
    return GeneralLSTM(functions, clip, extras) if extras else LSTM()


def check_weights(weights: LSTMWeights[Matrix]) -> LSTMWeights[Matrix]:
    """Returns the weights as JAX arrays whose shapes fit each other."""
    weights = validation.check_container(weights, LSTMWeights, LSTM.gates)
    units = validation.check_kernels(weights, LSTM.gates, weights.projection)
    validation.check_optional(weights, "bias", 4 * units)
    validation.check_optional(weights, "peephole", 3, units)
    return weights


def zeros(weights: LSTMWeights[Matrix], batch: tuple[int, ...], dtype: DTypeLike) -> Carry:
    """The carry for input of this type."""
    outputs, gates = weights.recurrent_kernel.shape
    c = jnp.zeros((*batch, gates // 4), accumulator(dtype))
    return Carry(c, jnp.zeros((*batch, outputs), dtype))


def prepare(
    x: ArrayLike,
    weights: LSTMWeights[Matrix],
    carry: Sequence[ArrayLike] | None = None,
    *,
    activations: Sequence[ActivationLike] = STANDARD,
    cell_clip: float | None = None,
    time_major: bool = False,
    **options: Any,
) -> tuple[Options, Operands]:
    """Checks the arguments of `lstm`."""
    weights = check_weights(weights)
    validation.check_order("x", x, carry, weights)
    x, batch = validation.check_input(x, weights.kernel, time_major)
    c, h = zeros(weights, batch, x.dtype) if carry is None else _check_carry(carry, weights, batch)
    peephole = None if weights.peephole is None else preparing.per_unit(weights.peephole, x.dtype)
    bias = preparing.bias_or_zeros(weights.bias, weights.kernel.shape[1], x.dtype)
    cell = choose_cell(activations, cell_clip, peephole is not None)
    matrices = validation.matrices_of(weights)
    return preparing.prepare(
        cell, x, matrices, bias, c, h, peephole, time_major=time_major, **options
    )


def _check_carry(carry: object, weights: LSTMWeights[Matrix], batch: tuple[int, ...]) -> Carry:
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        length = f" of {len(carry)}" if isinstance(carry, tuple | list) else ""
        raise TypeError(f"`carry` must be a pair (c, h), but is a {type(carry).__name__}{length}.")
    validation.check_carry_fields("carry", carry)
    (c, h), (outputs, gates) = carry, weights.recurrent_kernel.shape
    letter = "H" if weights.projection is None else "P"
    return Carry(
        validation.check_state("carry.c", c, batch, gates // 4),
        validation.check_state("carry.h", h, batch, outputs, letter),
    )
