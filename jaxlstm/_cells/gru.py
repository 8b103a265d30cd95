"""The GRU: its weights, its arithmetic and its public functions."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._recurrence import activations as activation_functions
from jaxlstm._recurrence import validation
from jaxlstm._recurrence.activations import ActivationLike
from jaxlstm._recurrence.cell import Blocks, Cell, Multiplier, as_blocks
from jaxlstm._recurrence.run import run
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import arguments, sharding
from jaxlstm._runtime.arguments import Implementation
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.int8 import Floats, Matrix, MatrixType
from jaxlstm._runtime.numerics import accumulator

GATES = 3
STANDARD = ("sigmoid", "tanh")


@validation.public_container
class GRUWeights(NamedTuple, Generic[MatrixType]):
    """The weights of one layer and direction. The gates lie side by side as r, z, n.

    Attributes:
        kernel: [D, 3H], applied to the input.
        recurrent_kernel: [H, 3H], applied to h.
        bias: [3H], added to the input's product; or None.
        recurrent_bias: [3H], added to the product of h; or None. The reset gate scales its n block.

    Example:
        >>> kernel, recurrent_kernel = jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8))  # D = 3, H = 8
        >>> weights = jaxlstm.GRUWeights(kernel, recurrent_kernel, bias=jnp.zeros(3 * 8))
    """

    kernel: MatrixType
    recurrent_kernel: MatrixType
    bias: Floats | None = None
    recurrent_bias: Floats | None = None


class GRU(Cell):
    """The standard cell. ffi/core/cells/gru.h has the kernels' version of this and the next.

    Its memory, c, is its output before that is rounded to the input's type.
    """

    name, gates, separate_gates, memory_gate = "gru", GATES, 1, 1
    saved_activations = "sigmoid", "sigmoid", None, None

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        r, z, n_from_x, n_from_h = gates
        n = jnp.tanh(n_from_x + r * n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_c}


class GeneralGRU(Cell):
    """The cell with any activations."""

    name, gates, separate_gates = "gru_general", GATES, 1

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate = self.activations
        r, z, n_from_x, n_from_h = gates
        r, z = gate(r), gate(z)
        n = candidate(n_from_x + r * n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_c}


class ResetBeforeGRU(Cell):
    """The older form, in which r scales h before its product. A step then needs two products, one
    after the other, which the kernels cannot do."""

    name, gates, separate_gates = None, GATES, 1

    def make_sums(
        self, multiplier: Multiplier, bias: jax.Array
    ) -> Callable[[jax.Array, jax.Array], Blocks]:
        gate, units = self.activations[0], len(bias) // self.sums
        multiply_gates, multiply_n = map(multiplier, (slice(2 * units), slice(2 * units, None)))

        def sums(from_x: jax.Array, h: jax.Array) -> Blocks:
            gates_from_x, n_from_x = jnp.split(from_x, [2 * units], -1)
            r, z = jnp.split(gates_from_x + multiply_gates(h), 2, -1)
            (n_bias,) = as_blocks(bias[None, 3 * units :], h.ndim)
            return [r, z, n_from_x, multiply_n(gate(r) * h.astype(r.dtype)) + n_bias]

        return sums

    def step(self, gates: Blocks, old_c: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate = self.activations
        r, z, n_from_x, n_from_h = gates
        r, z, n = gate(r), gate(z), candidate(n_from_x + n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_c}


def gru(
    x: ArrayLike,
    weights: GRUWeights[Matrix],
    carry: ArrayLike | None = None,
    *,
    reset_after: bool = True,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    activations: Sequence[ActivationLike] = STANDARD,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: Implementation = "auto",
    return_sequences: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """Runs one GRU layer over a batch of sequences.

    At a skipped step y is 0, the carry is kept, and x has no effect on any value or gradient, even
    if it is NaN.

    Args:
        x: [*batch, T, D], or [T, *batch, D] if `time_major`. The weights are cast to its type.
        weights: The layer's weights, or what `quantize` made of them.
        carry: The initial h, [*batch, H], or [H] for all rows. The default is zero.
        reset_after: Whether the reset gate scales the product of h, as in PyTorch, Flax and cuDNN.
            If not, it scales h before the product. That older form runs on `xla` only.
        seq_lengths: As in `lstm`.
        mask: As in `lstm`.
        reset: As in `lstm`. It starts a new segment, and has nothing to do with the reset gate.
        reverse: As in `lstm`.
        time_major: As in `lstm`.
        activations: Those of the gates and the candidate, each as in `lstm`. The standard ones are
            ("sigmoid", "tanh").
        precision: As in `lstm`.
        checkpoint_every: As in `lstm`.
        implementation: "auto", "xla", "simd" or "cuda". A named one runs or raises ValueError.
        return_sequences: As in `lstm`.

    Returns:
        The final h, and y, which has the shape of `x` with H in place of D. With 16-bit input that
        h is float32, so that a sequence gives the same result in chunks as it does whole.

    Example:
        >>> weights = jaxlstm.GRUWeights(jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8)))
        >>> h, y = jaxlstm.gru(jnp.ones((2, 10, 3)), weights, seq_lengths=jnp.array([10, 4]))
    """
    options, call = prepare(
        x,
        weights,
        carry,
        reset_after=reset_after,
        seq_lengths=seq_lengths,
        mask=mask,
        reset=reset,
        reverse=reverse,
        time_major=time_major,
        activations=activations,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
        return_sequences=return_sequences,
    )
    results = run(options, call)
    return results["final_c"], results["y"]


def gru_step(
    x_t: ArrayLike,
    weights: GRUWeights[Matrix],
    carry: ArrayLike,
    *,
    reset_after: bool = True,
    reset: ArrayLike | None = None,
    activations: Sequence[ActivationLike] = STANDARD,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
    mask: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a single step. T calls of this equal one call of `gru`.

    Args:
        x_t: [*batch, D].
        weights: As in `gru`.
        carry: The h before the step, [*batch, H].
        reset_after: As in `gru`.
        reset: Booleans or numbers [*batch]. Where not 0, the carry is zeroed before the step.
        activations: As in `gru`.
        precision: As in `gru`.
        implementation: As in `gru`.
        mask: Booleans [*batch]. Where false, the step is skipped: y is 0 and the carry is kept.

    Returns:
        The new carry, and the output [*batch, H].

    Example:
        >>> weights = jaxlstm.GRUWeights(jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8)))
        >>> h, y_t = jaxlstm.gru_step(jnp.ones((2, 3)), weights, jnp.zeros((2, 8)))
    """
    weights = check_weights(weights)
    validation.check_order("x_t", x_t, carry, weights)
    x, masking = validation.check_step(x_t, weights.kernel, mask=mask, reset=reset)
    new_carry, y = gru(
        x,
        weights,
        carry,
        reset_after=reset_after,
        mask=masking.get("mask"),
        reset=masking.get("reset"),
        time_major=True,
        activations=activations,
        precision=precision,
        implementation=implementation,
    )
    return new_carry, y[0]


def choose_cell(activations: Sequence[ActivationLike], reset_after: bool) -> Cell:
    """From users' arguments."""
    functions = activation_functions.check(activations, ["the gates", "the candidate"])
    if not arguments.flag("reset_after", reset_after):
        return ResetBeforeGRU(functions, extras=("reset_after=False",))
    is_standard = tuple(activation.name for activation in functions) == STANDARD
    return GRU() if is_standard else GeneralGRU(functions)


def check_weights(weights: GRUWeights[Matrix]) -> GRUWeights[Matrix]:
    """Returns the weights as JAX arrays whose shapes fit each other."""
    weights = validation.check_container(weights, GRUWeights, GRU.gates)
    units = validation.check_kernels(weights, GRU.gates)
    validation.check_optional(weights, "bias", 3 * units)
    validation.check_optional(weights, "recurrent_bias", 3 * units)
    return weights


def zeros(weights: GRUWeights[Matrix], batch: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """The carry for input of this type."""
    return jnp.zeros((*batch, weights.recurrent_kernel.shape[0]), accumulator(dtype))


def prepare(
    x: ArrayLike,
    weights: GRUWeights[Matrix],
    carry: ArrayLike | None = None,
    *,
    reset_after: bool = True,
    activations: Sequence[ActivationLike] = STANDARD,
    time_major: bool = False,
    **options: Any,
) -> tuple[Options, Operands]:
    """Checks the arguments of `gru`."""
    weights = check_weights(weights)
    validation.check_order("x", x, carry, weights)
    x, batch = validation.check_input(x, weights.kernel, time_major)
    units = weights.recurrent_kernel.shape[0]
    if isinstance(carry, tuple):
        raise TypeError(
            f"`carry` must be one array, h, in a GRU, but is a {type(carry).__name__} of "
            f"{len(carry)}. The pair (c, h) is an LSTM's."
        )
    if carry is None:
        carry = zeros(weights, batch, x.dtype)
    h = validation.check_state("carry", carry, batch, units)
    of_x, of_h = (
        sharding.replicated(validation.per_unit(bias, 3 * units, x.dtype))
        for bias in (weights.bias, weights.recurrent_bias)
    )
    n = 2 * units  # where that gate starts; the two biases of r and z just add
    bias = jnp.concatenate([of_x[:n] + of_h[:n], of_x[n:], of_h[n:]])
    kernel, recurrent_kernel = map(validation.as_operand, weights[:2])
    call = Operands(x, kernel, recurrent_kernel, bias, c=h, h=h)
    cell = choose_cell(activations, reset_after)
    return validation.prepare(cell, call, time_major=time_major, **options)
