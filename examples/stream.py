"""Trains a model to hear a tone in noise, and then serves it one frame at a time from a `Stream`.

The model has a convolutional front end, an LSTM and a head. Its latency runs from a frame's NumPy
array to that of the answer.
"""

import argparse
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tones
import training
from flax import nnx

import jaxlstm

FRAME, OVERLAP = 256, 32  # samples: those of a frame, and those that it needs of the one before
CLIP_FRAMES = 8


class Carry(NamedTuple):
    overlap: jax.Array
    lstm: tuple[jaxlstm.Carry, ...]


def fourier(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """Filters that start as pairs of a cosine and a sine, at evenly spaced frequencies."""
    taps, _, width = shape
    pair, is_sine = np.divmod(np.arange(width), 2)
    turns = np.arange(taps)[:, None, None] * pair / width - is_sine / 4
    return jnp.asarray(np.cos(2 * np.pi * turns) / np.sqrt(taps), dtype)


class Model(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.filters = nnx.Conv(
            1, width, 2 * OVERLAP, OVERLAP, padding="VALID", kernel_init=fourier, rngs=rngs
        )
        self.first = nnx.Conv(width, width, 3, 2, rngs=rngs)
        self.depthwise = nnx.Conv(width, width, 3, feature_group_count=width, rngs=rngs)
        self.second = nnx.Conv(width, width, 3, 2, rngs=rngs)
        self.norm = nnx.LayerNorm(2 * width, rngs=rngs)
        self.lstm = jaxlstm.nnx.LSTM(2 * width, width, rngs=rngs)
        self.output = jaxlstm.nnx.SoftmaxOutput(width, tones.PITCHES, rngs=rngs)

    def features(self, windows: jax.Array) -> jax.Array:
        """From [..., OVERLAP + FRAME] samples."""
        x = nnx.relu(self.first(jnp.square(self.filters(windows[..., None]))))
        x = nnx.relu(self.second(x + self.depthwise(x)))
        return self.norm(x.reshape(*windows.shape[:-1], -1))

    def loss(self, clips: jax.Array, pitches: jax.Array) -> jax.Array:
        """For whole clips, [B, samples], each of which starts from silence."""
        frames = clips.reshape(len(clips), -1, FRAME)
        overlaps = jnp.pad(frames[:, :-1, -OVERLAP:], [(0, 0), (1, 0), (0, 0)])
        features = self.features(jnp.concatenate([overlaps, frames], -1))
        return self.output.loss(self.lstm(features, return_sequences=False), pitches).mean()

    def step(self, carry: Carry, frames: jax.Array) -> tuple[Carry, jax.Array]:
        """From one frame of each stream, [B, FRAME], the log-probability of each pitch."""
        features = self.features(jnp.concatenate([carry.overlap, frames], -1))
        state, y = self.lstm.step(carry.lstm, features)
        return Carry(frames[:, -OVERLAP:], state), self.output(y)

    def silence(self, streams: int) -> Carry:
        return Carry(jnp.zeros((streams, OVERLAP)), self.lstm.initialize_carry(streams))


def train(model: Model, args: argparse.Namespace, rng: np.random.Generator) -> None:
    """Updates the model in place."""
    optimizer = nnx.Optimizer(model, optax.adam(args.learning_rate), wrt=nnx.Param)

    @nnx.jit
    def train_step(model: Model, optimizer: nnx.Optimizer, *batch: jax.Array) -> None:
        optimizer.update(model, nnx.grad(Model.loss)(model, *batch))

    for _ in range(args.steps):
        train_step(model, optimizer, *tones.sound(rng, args.batch, CLIP_FRAMES * FRAME))


def serve(model: Model, args: argparse.Namespace, rng: np.random.Generator) -> None:
    example = np.zeros((args.streams, FRAME), np.float32)
    stream = jaxlstm.Stream(model.step, model.silence(args.streams), example)
    seconds, is_right = [], []
    for _ in range(args.clips):
        clips, pitches = tones.sound(rng, args.streams, CLIP_FRAMES * FRAME)
        stream.reset()
        for frames in np.split(clips, CLIP_FRAMES, axis=1):
            begun = time.perf_counter()
            answer = stream(frames)
            seconds.append(time.perf_counter() - begun)
        is_right.append(answer.argmax(-1) == pitches)
    median, tail = 1e6 * np.percentile(seconds, [50, 99])
    print(f"{len(seconds)} frames of {args.streams} stream(s), accuracy {np.mean(is_right):.1%}")
    print(f"latency: median {median:.1f} us, 99th percentile {tail:.1f} us")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, training.positive(int)
    add("--width", type=count, default=128, help="the channels, and the LSTM's units")
    add("--steps", type=count, default=200, help="of training")
    add("--batch", type=count, default=32)
    add("--learning-rate", type=training.positive(float), default=1e-3)
    add("--int8", action="store_true", help="serve the LSTM and the head in int8")
    add("--streams", type=count, default=1, help="how many each call serves")
    add("--clips", type=count, default=500, help="how many each stream plays")
    args = parser.parse_args(argv)

    rng, model = np.random.default_rng(0), Model(args.width, nnx.Rngs(0))
    print(f"{sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))} weights")
    train(model, args, rng)
    serve(jaxlstm.nnx.quantize(model, int8_input=True) if args.int8 else model, args, rng)


if __name__ == "__main__":
    main()
