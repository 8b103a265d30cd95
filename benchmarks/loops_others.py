"""Loops that are no recurrent networks, or that have extreme sizes. `fuse` must not slow them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Loop = tuple[Callable[..., jax.Array], tuple[np.ndarray, ...]]  # a function, and its arguments


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


def recurrence(
    step: Callable[..., jax.Array], shape: tuple[int, ...], *weights: np.ndarray
) -> Loop:
    def run(xs: jax.Array, *weights: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (step(h, x, *weights),) * 2, xs[0], xs)[1]

    return run, (normal(*shape), *weights)


def average(steps: int, rows: int, size: int) -> Loop:
    """A size of 1 is no axis at all, so the carry may be a vector or a scalar."""
    return recurrence(lambda h, x: 0.9 * h + x, (steps, *(n for n in (rows, size) if n > 1)))


def rnn(steps: int, rows: int, units: int) -> Loop:
    matrix = normal(units, units) / np.float32(units**0.5)
    return recurrence(lambda h, x, w: jnp.tanh(h @ w + x), (steps, rows, units), matrix)


def advantages(steps: int, rows: int) -> Loop:
    def step(carry: Any, inputs: Any) -> Any:
        (advantage, next_value), (reward, value, done) = carry, inputs
        advantage = reward + (1 - done) * (0.99 * next_value + 0.95 * advantage) - value
        return (advantage, value), advantage

    def run(*inputs: jax.Array) -> jax.Array:
        return lax.scan(step, (inputs[0][0], inputs[1][0]), inputs, reverse=True)[1]

    return run, (normal(steps, rows),) * 3


def lorenz(steps: int, rows: int) -> Loop:
    def step(state: jax.Array, _: jax.Array) -> jax.Array:
        a, b, c = jnp.unstack(state, axis=-1)
        return state + 1e-3 * jnp.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], -1)

    return recurrence(step, (steps, rows, 3))


def heat(steps: int, size: int) -> Loop:
    def step(u: jax.Array, x: jax.Array) -> jax.Array:
        return 0.6 * u + 0.1 * sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) + x

    return recurrence(step, (steps, size, size))


def crf(steps: int, rows: int, tags: int) -> Loop:
    def step(scores: jax.Array, x: jax.Array, transitions: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(scores[..., None] + transitions, -2) + x

    return recurrence(step, (steps, rows, tags), normal(tags, tags))


def batch_norm(steps: int, rows: int, units: int) -> Loop:
    def step(h: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.tanh(0.5 * jax.nn.standardize(h @ w / units + x, axis=0))

    return recurrence(step, (steps, rows, units), normal(units, units))


def linear_attention(steps: int, rows: int, size: int) -> Loop:
    def step(state: jax.Array, x: jax.Array) -> Any:
        state = 0.9 * state + x[..., None] * jnp.tanh(x)[..., None, :]
        return state, jnp.einsum("bhd,bhde->bhe", x, state)

    return lambda xs: lax.scan(step, jnp.zeros((rows, 4, size, size)), xs)[1], (
        normal(steps, rows, 4, size),
    )


def layers(depth: int, rows: int, units: int) -> Loop:
    def run(x: jax.Array, matrices: jax.Array) -> jax.Array:
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, matrices)[0]

    return run, (normal(rows, units), normal(depth, units, units) / np.float32(0.3 * units**0.5))


# For each kind: what builds it, the names of its sizes, and their values.
LOOPS: dict[str, tuple[Callable[..., Loop], str, list[tuple[int, ...]]]] = {
    "A moving average": (
        average,
        "T B H",
        [(10000, 1, 1), (1000, 1, 256), (200, 64, 256), (20, 1, 1000000)],
    ),
    "Advantages, as in PPO": (advantages, "T B", [(1000, 8), (256, 64), (128, 4096)]),
    "A plain RNN of extreme sizes": (
        rnn,
        "T B H",
        [
            (2000, 1, 4),
            (2000, 1, 16),
            (100, 1024, 4),
            (2, 32, 64),
            (4, 2, 2048),
            (50, 1, 2048),
            (8, 512, 1024),
        ],
    ),
    "The Lorenz system": (lorenz, "T B", [(2000, 1), (100, 4096)]),
    "Heat on a square grid": (heat, "T side", [(100, 32), (20, 512)]),
    "A CRF's forward pass": (crf, "T B tags", [(100, 16, 9), (50, 32, 64)]),
    "An RNN with batch normalisation": (batch_norm, "T B H", [(100, 32, 64)]),
    "Linear attention with four heads": (linear_attention, "T B H", [(64, 8, 16), (32, 8, 64)]),
    "A scan over layers": (layers, "layers B H", [(8, 1, 256), (32, 8, 16), (8, 32, 128)]),
}
