"""Trains a character-level language model, then prints its validation loss and a sample."""

import argparse
import functools
import pathlib
import pydoc_data.topics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tensorboardX import SummaryWriter
from tqdm import tqdm

import jaxlstm

STEPS_PER_CALL = 10  # the jitted loop runs this many steps between updates of the progress bar


class Model(nnx.Module):
    def __init__(self, characters: int, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        unit_normal = jax.nn.initializers.normal(1.0)
        self.embed = nnx.Embed(characters, args.embedding, embedding_init=unit_normal, rngs=rngs)
        self.lstm = jaxlstm.nnx.LSTM(
            args.embedding,
            args.hidden,
            num_layers=args.layers,
            implementation=args.implementation,
            rngs=rngs,
        )
        self.output = nnx.Linear(args.hidden, characters, rngs=rngs)

    def losses(self, windows: jax.Array) -> jax.Array:
        """The loss in nats of each character but the first in [B, T + 1] windows."""
        logits = self.output(self.lstm(self.embed(windows[:, :-1])))
        return jaxlstm.cross_entropy(logits, windows[:, 1:])


def read_text(path: pathlib.Path | None, window: int) -> str:
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error}") from error
    if len(text) < (least := 10 * (window + 1)):
        raise SystemExit(f"{path} has {len(text)} characters, but --window {window} needs {least}")
    return text


def train(model: Model, tokens: jax.Array, args: argparse.Namespace, log: SummaryWriter) -> float:
    """Updates the model in place, and returns characters per second, compilation aside."""
    graph, params = nnx.split(model)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))

    def loss_of(params: nnx.State, windows: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).losses(windows).mean()

    def run(state: tuple, tokens: jax.Array, first: int, last: int) -> tuple:
        def step(index: jax.Array, carried: tuple) -> tuple:
            (params, moments), total = carried
            key = jax.random.fold_in(jax.random.key(args.seed), index)
            starts = jax.random.randint(key, (args.batch, 1), 0, len(tokens) - args.window)
            windows = tokens[starts + jnp.arange(args.window + 1)]
            loss, gradients = jax.value_and_grad(loss_of)(params, windows)
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(params, updates), moments), total + loss

        state, total = jax.lax.fori_loop(first, last, step, (state, 0.0))
        return state, total / (last - first)

    state = params, optimizer.init(params)
    compiled = jax.jit(run).lower(state, tokens, 0, 1).compile()
    start = time.perf_counter()
    with tqdm(total=args.steps, unit="step") as progress:
        for first in range(0, args.steps, STEPS_PER_CALL):
            last = min(first + STEPS_PER_CALL, args.steps)
            state, loss = compiled(state, tokens, first, last)
            log.add_scalar("train/loss", float(loss), last)
            speed = last * args.batch * args.window / (time.perf_counter() - start)
            log.add_scalar("train/characters_per_second", speed, last)
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            progress.update(last - first)
    nnx.update(model, state[0])
    return speed


def evaluate(model: Model, tokens: jax.Array, args: argparse.Namespace) -> float:
    """The mean loss over consecutive windows, each read from a zero carry as in training."""
    starts = np.arange(0, len(tokens) - args.window, args.window)
    windows = np.asarray(tokens)[starts[:, None] + np.arange(args.window + 1)]
    losses = nnx.jit(Model.losses)
    batches = np.split(windows, range(args.batch, len(windows), args.batch))
    return float(np.concatenate([losses(model, batch) for batch in batches]).mean())


@functools.partial(nnx.jit, static_argnames="length")
def sample(model: Model, first: jax.Array, key: jax.Array, length: int) -> jax.Array:
    def step(state: tuple, key: jax.Array) -> tuple:
        carry, y = model.lstm.step(state[0], model.embed(state[1]))
        token = jax.random.categorical(key, model.output(y) / 0.8)
        return (carry, token), token

    start = model.lstm.initialize_carry(), first
    return jax.lax.scan(step, start, jax.random.split(key, length))[1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=pathlib.Path, help="a UTF-8 text file; the default is Python's help text")
    add("--steps", type=int, default=1000)
    add("--embedding", type=int, default=64)
    add("--hidden", type=int, default=256)
    add("--layers", type=int, default=1)
    add("--batch", type=int, default=32, help="windows in each step")
    add("--window", type=int, default=64, help="characters in each window")
    add("--learning-rate", type=float, default=3e-3)
    add("--implementation", default="auto", choices=("auto", *jaxlstm.features().implementations))
    add("--seed", type=int, default=0)
    add("--logdir", default="runs/char_lm", help="the folder for TensorBoard's scalars")
    args = parser.parse_args()
    for name in ("steps", "embedding", "hidden", "layers", "batch", "window", "learning_rate"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {getattr(args, name)}")
    return args


def main() -> None:
    args = parse_arguments()
    text = read_text(args.data, args.window)
    alphabet, indices = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    tokens = jnp.asarray(indices, jnp.int32)
    held_out = len(tokens) // 10

    model = Model(len(alphabet), args, nnx.Rngs(args.seed))
    layer = model.lstm.layer_0
    weights = jaxlstm.LSTMWeights(layer.kernel[...], layer.recurrent_kernel[...])
    x = jax.ShapeDtypeStruct((args.batch, args.window, args.embedding), jnp.float32)
    print("implementation", jaxlstm.explain(x, weights, implementation=args.implementation))

    with SummaryWriter(args.logdir) as log:
        print(f"{train(model, tokens[:-held_out], args, log):.0f} characters per second")
        loss = evaluate(model, tokens[-held_out:], args)
        log.add_scalar("validation/loss", loss, args.steps)
    print(f"validation loss {loss:.4f}")
    drawn = sample(model, tokens[0], jax.random.key(args.seed), length=400)
    print("sample:\n" + "".join(map(chr, alphabet[np.asarray(drawn)])))


if __name__ == "__main__":
    main()
