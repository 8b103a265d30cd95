"""The public LSTM functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm import _arguments, _sharding
from jaxlstm._dispatch import Explanation
from jaxlstm._lstm import dispatch, gradient, reference, validation
from jaxlstm._lstm.types import LIVE, Carry, LSTMWeights, Operands, Options


def lstm(
    x: ArrayLike,
    weights: LSTMWeights,
    carry: Sequence[ArrayLike] | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reverse: bool | jax.Array = False,
    time_major: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs one LSTM layer over a batch of sequences.

    At a skipped step y is 0, the carry is kept, and x has no effect on any value or gradient, even
    if it is NaN.

    Args:
        x: [*batch, T, D], or [T, *batch, D] if `time_major`. Weights and h are cast to its type.
        weights: The layer's weights.
        carry: The initial (c, h), each [*batch, H]. The default is zero.
        seq_lengths: Integers [*batch], clamped to [0, T]. Steps at or past the length are skipped.
        mask: Booleans with the shape of `x` without D. Steps where it is false are skipped.
        reset: Booleans with the shape of `x` without D. Where `reset[t]` is true, a new segment
            starts from a zero carry: no state crosses between t - 1 and t, in either direction.
        reverse: Whether to read each row from its last valid step. y stays in input order. It may
            be a traced scalar, so that one `vmap` runs both directions.
        time_major: Whether time is the first axis of `x`, `mask`, `reset` and y.
        precision: As in `jax.lax.dot`.
        implementation: "auto", "xla", "simd", "onednn" or "cuda". A named one runs or raises
            ValueError. Only "xla" supports `jax.jvp`.

    Returns:
        The final carry, in the type of container that was passed, and y, which has the shape of
        `x` with H in place of D.
    """
    options, call = validation.prepare(
        x,
        weights,
        carry,
        seq_lengths=seq_lengths,
        mask=mask,
        reset=reset,
        reverse=reverse,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    if isinstance(call.reverse, bool):
        y, c, h = _run(options, call.reverse, call._replace(reverse=None))
    else:
        y, c, h = _run(options, None, call)
    if carry is None:
        return Carry(c, h), y
    rebuild: Any = getattr(carry, "_make", type(carry))
    return rebuild((c, h)), y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(options: Options, static_reverse: bool | None, call: Operands) -> Sequence[jax.Array]:
    if static_reverse is not None:
        call = call._replace(reverse=static_reverse)
    is_native = bool(dispatch.request(options).native_choices())
    if is_native:
        flags = jnp.full(call.x.shape[:-1], LIVE, jnp.uint8) if call.flags is None else call.flags
        call = call._replace(flags=flags, reverse=jnp.asarray(call.reverse))
    call = Operands._make(_sharding.align(call, options.operand_axes()))
    if 0 in (*call.x.shape[:-1], *call.h.shape):  # no step to run
        return jnp.zeros_like(call.x @ call.kernel)[..., ::4], call.c, call.h
    if call.x.shape[-1] == 0:  # one input that is always 0 does the same
        x = jnp.pad(call.x, [(0, 0)] * (call.x.ndim - 1) + [(0, 1)])
        call = call._replace(x=x, kernel=jnp.pad(call.kernel, [(0, 1), (0, 0)]))
    return (
        gradient.native_lstm(options)(*call) if is_native else reference.inference(options, *call)
    )


def lstm_step(
    x_t: ArrayLike,
    weights: LSTMWeights,
    carry: Sequence[ArrayLike],
    *,
    reset: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs a single step. T calls of this equal one call of `lstm`.

    Args:
        x_t: [*batch, D].
        weights: The layer's weights.
        carry: The (c, h) before the step, each [*batch, H].
        reset: Booleans [*batch]. Where true, the carry is zeroed before the step.
        precision: As in `lstm`.
        implementation: As in `lstm`.

    Returns:
        The new carry, and the output [*batch, H].
    """
    x_t = _arguments.floats("x_t", x_t)
    validation.check_width("x_t", x_t, validation.check_weights(weights))
    if reset is not None:
        reset = _arguments.booleans("reset", reset)
        _arguments.check_shape(
            "reset", reset, x_t.shape[:-1], "that of `x_t` without its last axis"
        )
        reset = reset[None]
    new_carry, y = lstm(
        x_t[None],
        weights,
        carry,
        reset=reset,
        time_major=True,
        precision=precision,
        implementation=implementation,
    )
    return new_carry, y[0]


def zero_carry(
    weights: LSTMWeights, batch_shape: int | Sequence[int] = (), dtype: DTypeLike | None = None
) -> Carry:
    """A carry of zeros, with the types that `lstm` returns.

    Args:
        weights: The layer's weights, which give H.
        batch_shape: The batch axes.
        dtype: The type of the input x. The default is that of `weights.kernel`.
    """
    weights = validation.check_weights(weights)
    dtype = _arguments.float_dtype("dtype", weights.kernel.dtype if dtype is None else dtype)
    batch = _arguments.shape("batch_shape", batch_shape)
    return validation.zeros((*batch, weights.recurrent_kernel.shape[0]), dtype)


def explain(
    x: Any, weights: LSTMWeights, *, platform: str | None = None, **options: Any
) -> Explanation:
    """Says which implementation `lstm` would run, and why. It raises whatever `lstm` would.

    Args:
        x: As in `lstm`. Any array here may be a `jax.ShapeDtypeStruct`.
        weights: As in `lstm`.
        platform: "cpu", "cuda", "rocm" or "tpu". The default is that of JAX's default device.
        **options: Any other arguments of `lstm`.
    """
    platform = _arguments.platform(platform)
    leaves, structure = jax.tree.flatten((x, weights, options))
    abstract = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.ShapeDtypeStruct)}
    explanations = []

    def trace(arrays: dict[int, jax.Array]) -> None:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        x, weights, options = jax.tree.unflatten(structure, filled)
        explanations.append(dispatch.explain(*validation.prepare(x, weights, **options), platform))

    jax.eval_shape(trace, abstract)
    return explanations[0]
