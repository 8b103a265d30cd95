"""Trains a GRU to hear a tone in noise, quantises it, and exports its step for `stream.py`."""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tones
import training
from flax import nnx

import jaxlstm


class Model(nnx.Module):
    def __init__(self, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        own = {"implementation": args.implementation, "rngs": rngs}
        self.gru = jaxlstm.nnx.GRU(tones.FRAME, args.hidden, num_layers=args.layers, **own)
        self.output = jaxlstm.nnx.SoftmaxOutput(args.hidden, tones.PITCHES, **own)

    def summary(self, clips: jax.Array) -> jax.Array:
        """From [B, T, FRAME], the last layer's output after each clip."""
        return self.gru(clips, return_sequences=False)


def train(model: Model, args: argparse.Namespace, rng: np.random.Generator) -> None:
    """Updates the model in place."""
    graph, params = nnx.split(model)
    optimizer = training.adam(args.learning_rate)

    def loss_of(params: nnx.State, clips: jax.Array, pitches: jax.Array) -> jax.Array:
        model = nnx.merge(graph, params)
        return model.output.loss(model.summary(clips), pitches).mean()

    @jax.jit
    def step(params: nnx.State, moments: optax.OptState, *batch: jax.Array) -> tuple:
        updates, moments = optimizer.update(jax.grad(loss_of)(params, *batch), moments)
        return optax.apply_updates(params, updates), moments

    moments = optimizer.init(params)
    for _ in range(args.steps):
        params, moments = step(params, moments, *tones.draw(rng, args.batch, tones.CLIP_FRAMES))
    nnx.update(model, params)


@nnx.jit
def accuracy(model: Model, clips: jax.Array, pitches: jax.Array) -> jax.Array:
    return (model.output(model.summary(clips)).argmax(-1) == pitches).mean()


def export(model: Model, streams: int) -> bytes:
    """The step (carry, frames, starts) -> (carry, log-probabilities), with the weights inside."""

    def step(carry: tuple, frames: jax.Array, starts: jax.Array) -> tuple:
        carry, y = model.gru.step(carry, frames, reset=starts)
        return carry, model.output(y)

    examples = (
        model.gru.initialize_carry(streams),
        jnp.zeros((streams, tones.FRAME)),
        jnp.zeros(streams, bool),
    )
    exporter = jax.export.export(
        jax.jit(step), platforms=["cpu"], disabled_checks=jaxlstm.export_checks()
    )
    return bytes(exporter(*examples).serialize())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, training.positive(int)
    add("path", type=pathlib.Path, help="the file to write")
    add("--streams", type=count, default=1, help="how many the exported step serves at once")
    add("--hidden", type=count, default=256)
    add("--layers", type=count, default=2)
    add("--steps", type=count, default=100, help="of training")
    add("--batch", type=count, default=32)
    add("--learning-rate", type=training.positive(float), default=3e-3)
    add("--implementation", default="auto", choices=("auto", "simd", "xla"))
    args = parser.parse_args(argv)

    rng, model = np.random.default_rng(0), Model(args, nnx.Rngs(0))
    train(model, args, rng)
    served = jaxlstm.nnx.quantize(model)
    held_out = tones.draw(rng, 500, tones.CLIP_FRAMES)
    before, after = accuracy(model, *held_out), accuracy(served, *held_out)
    print(f"accuracy {before:.1%} in float32, {after:.1%} in int8")
    try:
        size = args.path.write_bytes(export(served, args.streams))
    except OSError as error:
        raise SystemExit(f"cannot write {args.path}: {error.strerror}") from error
    print(f"wrote {size} bytes to {args.path}")


if __name__ == "__main__":
    main()
