"""The GRU: its weights, its arithmetic and its public functions."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._recurrence import activations as activation_functions
from jaxlstm._recurrence import preparing, validation
from jaxlstm._recurrence.activations import ActivationLike
from jaxlstm._recurrence.cell import SUMS, Blocks, Cell, Multiplier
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

    Examples:
        >>> kernel, recurrent_kernel = jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8))  # D = 3, H = 8
        >>> weights = jaxlstm.GRUWeights(kernel, recurrent_kernel, bias=jnp.zeros(3 * 8))
    """

    kernel: MatrixType
    recurrent_kernel: MatrixType
    bias: Floats | None = None
    recurrent_bias: Floats | None = None


class _AnyGRU(Cell):
    """The sums are those of r and z, x's part of n, and h's part of n.

    A step reads the old h from the memory, where it has not been rounded to the input's type.
    """

    gates = GATES

    def add_products(self, from_x: jax.Array, from_h: jax.Array, bias: jax.Array) -> Blocks:
        r_from_x, z_from_x, n_from_x = jnp.split(from_x, GATES, -1)
        r_from_h, z_from_h, n_from_h = jnp.split(from_h, GATES, -1)
        return [r_from_x + r_from_h, z_from_x + z_from_h, n_from_x, _plus_n_bias(n_from_h, bias)]

    def input_part(self, sums: jax.Array) -> jax.Array:
        return sums[..., : sums.shape[-1] // SUMS * GATES]

    def recurrent_part(self, sums: jax.Array) -> jax.Array:
        units = sums.shape[-1] // SUMS
        return jnp.concatenate([sums[..., : 2 * units], sums[..., 3 * units :]], -1)


def _plus_n_bias(n_from_h: jax.Array, bias: jax.Array) -> jax.Array:
    n_bias = bias[GATES * n_from_h.shape[-1] :]
    return n_from_h + jnp.expand_dims(n_bias, range(n_from_h.ndim - 1))


class GRU(_AnyGRU):
    """The standard cell. ffi/core/cells/gru.h has the kernels' version of this and the next."""

    name, memory_gate = "gru", 1
    saved_activations = "sigmoid", "sigmoid", None, None

    def step(self, gates: Blocks, old_h: jax.Array, peepholes: Blocks) -> Values:
        r, z, n_from_x, n_from_h = gates
        n = jnp.tanh(n_from_x + r * n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_h}


class GeneralGRU(_AnyGRU):
    """The cell with any activations."""

    name = "gru_general"

    def step(self, gates: Blocks, old_h: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate = self.activations
        r, z, n_from_x, n_from_h = gates
        r, z = gate(r), gate(z)
        n = candidate(n_from_x + r * n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_h}


class ResetBeforeGRU(_AnyGRU):
    """The older form, in which r scales h before its product. A step then needs two products, one
    after the other, which the kernels cannot do."""

    name = None

    def make_sums(
        self, multiplier: Multiplier, bias: jax.Array
    ) -> Callable[[jax.Array, jax.Array], Blocks]:
        gate, units = self.activations[0], len(bias) // SUMS
        multiply_gates, multiply_n = map(multiplier, (slice(2 * units), slice(2 * units, None)))

        def sums(from_x: jax.Array, h: jax.Array) -> Blocks:
            gates_from_x, n_from_x = jnp.split(from_x, [2 * units], -1)
            r, z = jnp.split(gates_from_x + multiply_gates(h), 2, -1)
            n_from_h = multiply_n(gate(r) * h.astype(r.dtype))
            return [r, z, n_from_x, _plus_n_bias(n_from_h, bias)]

        return sums

    def step(self, gates: Blocks, old_h: jax.Array, peepholes: Blocks) -> Values:
        gate, candidate = self.activations
        r, z, n_from_x, n_from_h = gates
        r, z, n = gate(r), gate(z), candidate(n_from_x + n_from_h)
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * old_h}


def gru(
    x: ArrayLike,
    weights: GRUWeights[Matrix],
    carry: ArrayLike | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    return_sequences: bool = True,
    reset_after: bool = True,
    activations: Sequence[ActivationLike] = STANDARD,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Runs one GRU layer over a batch of sequences.

    At a skipped step y is 0, the carry is kept, and x has no effect on any value or gradient, even
    if it is NaN.

    Args:
        x: [*batch, T, D], or [T, *batch, D] if `time_major`. The weights are cast to its type.
        weights: The layer's weights, or what `quantize` made of them.
        carry: The initial h, [*batch, H], or [H] for all rows. The default is zero.
        seq_lengths: As in `lstm`.
        mask: As in `lstm`.
        reset: As in `lstm`. It starts a new segment, and has nothing to do with the reset gate.
        reverse: As in `lstm`.
        time_major: As in `lstm`.
        return_sequences: As in `lstm`.
        reset_after: Whether the reset gate scales the product of h, as in PyTorch, Flax and cuDNN.
            If not, it scales h before the product. That older form has no kernel, and runs
            in `jaxlstm.scan`.
        activations: Those of the gates and the candidate, each as in `lstm`. The standard ones are
            ("sigmoid", "tanh").
        precision: As in `lstm`.
        checkpoint_every: As in `lstm`.
        implementation: "auto", "xla", "simd" or "cuda". A named one runs or raises ValueError.

    Returns:
        The final h, and y, which has the shape of `x` with H in place of D. With 16-bit input that
        h is float32, so that a sequence gives the same result in chunks as it does whole.

    Examples:
        >>> weights = jaxlstm.GRUWeights(jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8)))
        >>> h, y = jaxlstm.gru(jnp.ones((2, 10, 3)), weights, seq_lengths=jnp.array([10, 4]))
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
        reset_after=reset_after,
        activations=activations,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )
    results = run(options, call)
    return results["final_memory"], results["y"]


def gru_step(
    x_t: ArrayLike,
    weights: GRUWeights[Matrix],
    carry: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_after: bool = True,
    activations: Sequence[ActivationLike] = STANDARD,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Runs a single step. T calls of this equal one call of `gru`.

    Args:
        x_t: [*batch, D].
        weights: As in `gru`.
        carry: The h before the step, [*batch, H].
        mask: Booleans [*batch]. Where false, the step is skipped: y is 0 and the carry is kept.
        reset: Booleans or numbers [*batch]. Where not 0, the carry is zeroed before the step.
        reset_after: As in `gru`.
        activations: As in `gru`.
        precision: As in `gru`.
        implementation: As in `gru`.

    Returns:
        The new carry, and the output [*batch, H].

    Examples:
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
        sharding.replicated(preparing.bias_or_zeros(bias, 3 * units, x.dtype))
        for bias in (weights.bias, weights.recurrent_bias)
    )
    n = 2 * units  # where that gate starts; the two biases of r and z just add
    bias = jnp.concatenate([of_x[:n] + of_h[:n], of_x[n:], of_h[n:]])
    cell, matrices = choose_cell(activations, reset_after), validation.matrices_of(weights)
    memory = h  # which `prepare` keeps wide, while it rounds h to the type of x
    return preparing.prepare(cell, x, matrices, bias, memory, h, time_major=time_major, **options)
