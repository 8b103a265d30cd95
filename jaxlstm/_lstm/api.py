"""The public LSTM functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._lstm import dispatch, gradient, reference, segments, validation
from jaxlstm._lstm.cell import STANDARD
from jaxlstm._lstm.types import Carry, LSTMWeights, Operands, Options
from jaxlstm._runtime import arguments, axes, sharding
from jaxlstm._runtime.dispatch import Explanation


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
    activations: Sequence[Any] = STANDARD,
    cell_clip: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_every: int | None = None,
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
        activations: Those of the gates, the candidate and the output. Each is a name or
            (name, alpha[, beta]): "sigmoid", "tanh", "relu", "affine", "leaky_relu",
            "thresholded_relu", "scaled_tanh", "hard_sigmoid", "elu", "softsign" or "softplus".
        cell_clip: A bound on the size of the new c. The clipped value is carried.
        precision: As in `jax.lax.dot`.
        checkpoint_every: Keep only every so many steps' carry for the backward pass, which then
            runs the steps between them again.
        implementation: "auto", "xla", "simd", "onednn" or "cuda". A named one runs or raises
            ValueError.

    Returns:
        The final carry, in the type of container that was passed, and y, which has the shape of
        `x` with H, or P if there is a projection, in place of D.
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
        activations=activations,
        cell_clip=cell_clip,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )
    results = _run(options, call)
    final = results["final_c"], results["final_h"]
    if carry is None:
        return Carry(*final), results["y"]
    rebuild: Any = getattr(carry, "_make", type(carry))
    return rebuild(final), results["y"]


@functools.partial(jax.jit, static_argnums=0)
def _run(options: Options, call: Operands) -> axes.Values:
    may_be_native = dispatch.request(options).may_be_native()  # which raises if it is refused
    call = Operands(**axes.values(sharding.align(options.named(call.present()))))
    if 0 in (*call.x.shape[:-1], *call.c.shape):  # no step to run
        y = jnp.zeros_like(
            call.x.sum(-1, keepdims=True) + jnp.expand_dims(call.h, options.time_axis)
        )
        return {"y": y, "final_c": call.c, "final_h": call.h}
    if call.x.shape[-1] == 0:  # one input that is always 0 does the same
        x = jnp.pad(call.x, [(0, 0)] * (call.x.ndim - 1) + [(0, 1)])
        call = call._replace(x=x, kernel=jnp.pad(call.kernel, [(0, 1), (0, 0)]))
    if options.checkpoint_every is not None:
        return segments.run(options, call, may_be_native)
    if may_be_native:
        return axes.values(gradient.LSTM(options, options.named(call.present())))
    return reference.run(options, call)


def lstm_step(
    x_t: ArrayLike,
    weights: LSTMWeights,
    carry: Sequence[ArrayLike],
    *,
    reset: ArrayLike | None = None,
    activations: Sequence[Any] = STANDARD,
    cell_clip: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str = "auto",
) -> tuple[Carry, jax.Array]:
    """Runs a single step. T calls of this equal one call of `lstm`.

    Args:
        x_t: [*batch, D].
        weights: The layer's weights.
        carry: The (c, h) before the step, each [*batch, H].
        reset: Booleans [*batch]. Where true, the carry is zeroed before the step.
        activations: As in `lstm`.
        cell_clip: As in `lstm`.
        precision: As in `lstm`.
        implementation: As in `lstm`.

    Returns:
        The new carry, and the output [*batch, H].
    """
    x_t = arguments.floats("x_t", x_t)
    validation.check_width("x_t", x_t, validation.check_weights(weights))
    if reset is not None:
        reset = arguments.booleans("reset", reset)
        arguments.check_shape("reset", reset, x_t.shape[:-1], "that of `x_t` without its last axis")
        reset = reset[None]
    new_carry, y = lstm(
        x_t[None],
        weights,
        carry,
        reset=reset,
        time_major=True,
        activations=activations,
        cell_clip=cell_clip,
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
    dtype = arguments.float_dtype("dtype", weights.kernel.dtype if dtype is None else dtype)
    batch = arguments.shape("batch_shape", batch_shape)
    return validation.zeros(batch, weights, dtype)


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
    platform = arguments.platform(platform)
    leaves, structure = jax.tree.flatten((x, weights, options))
    abstract = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.ShapeDtypeStruct)}
    explanations = []

    def trace(arrays: dict[int, jax.Array]) -> None:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        x, weights, options = jax.tree.unflatten(structure, filled)
        explanations.append(dispatch.explain(*validation.prepare(x, weights, **options), platform))

    jax.eval_shape(trace, abstract)
    return explanations[0]
