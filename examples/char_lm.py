"""Trains a character-level language model, then prints its validation loss and a sample."""

import argparse
import functools
import pathlib
import pydoc_data.topics

import char_cells
import jax
import jax.numpy as jnp
import numpy as np
import training
from flax import nnx
from tensorboardX import SummaryWriter

import jaxlstm


class Model(nnx.Module):
    def __init__(self, characters: int, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        unit_normal = jax.nn.initializers.normal(1.0)
        self.embed = nnx.Embed(characters, args.embedding, embedding_init=unit_normal, rngs=rngs)
        sizes, implementation = (args.embedding, args.hidden), args.implementation
        if args.cell == "lstm":
            self.rnn = jaxlstm.nnx.LSTM(
                *sizes, num_layers=args.layers, implementation=implementation, rngs=rngs
            )
        else:
            self.rnn = char_cells.Stack(args.cell, *sizes, args.layers, implementation, rngs)
        self.output = nnx.Linear(args.hidden, characters, rngs=rngs)

    def losses(self, windows: jax.Array) -> jax.Array:
        """The loss in nats of each character but the first in [B, T + 1] windows."""
        logits = self.output(self.rnn(self.embed(windows[:, :-1])))
        return jaxlstm.cross_entropy(logits, windows[:, 1:])


def read_text(path: pathlib.Path | None, window: int) -> str:
    text = training.read_text(path) if path else "\n".join(pydoc_data.topics.topics.values())
    if len(text) < (least := 10 * (window + 1)):
        name = path or "Python's help text"
        raise SystemExit(f"{name} has {len(text)} characters, but --window {window} needs {least}")
    return text


def train(model: Model, tokens: jax.Array, args: argparse.Namespace, log: SummaryWriter) -> None:
    """Updates the model in place, on windows drawn at random."""
    graph, params = nnx.split(model)
    optimizer = training.adam(args.learning_rate)

    def loss_of(params: nnx.State, _: None, tokens: jax.Array, index: jax.Array) -> tuple:
        key = jax.random.fold_in(jax.random.key(args.seed), index)
        starts = jax.random.randint(key, (args.batch, 1), 0, len(tokens) - args.window)
        loss = nnx.merge(graph, params).losses(tokens[starts + jnp.arange(args.window + 1)]).mean()
        return loss, (None, {"loss": loss})

    step = training.make_step(loss_of, optimizer)
    state = training.State(params, optimizer.init(params))
    trainer = training.Trainer(step, state, tokens, log, args.batch * args.window, "characters")
    trainer.train(0, args.steps)
    trainer.print_speed()
    nnx.update(model, trainer.state.params)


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
        carry, y = model.rnn.step(state[0], model.embed(state[1]))
        token = jax.random.categorical(key, model.output(y) / 0.8)
        return (carry, token), token

    start = model.rnn.initialize_carry(), first
    return jaxlstm.scan(step, start, jax.random.split(key, length))[1]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = training.make_parser(
        "char_lm", __doc__, steps=1000, embedding=64, hidden=256, layers=1, learning_rate=3e-3
    )
    add = parser.add_argument
    add("--data", type=pathlib.Path, help="a UTF-8 text file; the default is Python's help text")
    add("--batch", type=training.positive(int), default=32, help="windows in each step")
    add("--window", type=training.positive(int), default=64, help="characters in each window")
    add("--cell", choices=("lstm", *char_cells.CELLS), default="lstm")
    args = parser.parse_args(argv)
    if args.cell == "slstm" and args.hidden % char_cells.SLSTM.heads:
        parser.error(f"argument --hidden: must be a multiple of {char_cells.SLSTM.heads} for slstm")
    if args.cell != "lstm" and args.implementation not in ("auto", "simd", "xla"):
        parser.error(f"argument --implementation: {args.implementation} has no {args.cell}")
    return args


def print_implementation(model: Model, args: argparse.Namespace) -> None:
    if args.cell == "lstm":
        options = {"implementation": args.implementation}
        training.print_implementation(model.rnn, args.batch, args.window, **options)
    elif args.implementation == "xla":
        print("implementation xla: it was asked for by name")
    else:
        x = jax.ShapeDtypeStruct((args.batch, args.window, args.embedding), jnp.float32)
        loop, *_ = jaxlstm.explain_loops(model.rnn, x)
        print(f"implementation {loop.implementation}: {loop.reason}")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    text = read_text(args.data, args.window)
    alphabet, indices = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    tokens = jnp.asarray(indices, jnp.int32)
    held_out = len(tokens) // 10

    model = Model(len(alphabet), args, nnx.Rngs(args.seed))
    print_implementation(model, args)
    with training.open_log(args.logdir) as log:
        train(model, tokens[:-held_out], args, log)
        loss = evaluate(model, tokens[-held_out:], args)
        jaxlstm.tensorboard.ValidationLogger(log)(args.steps, {"loss": loss})
    print(f"validation loss {loss:.4f}")
    drawn = sample(model, tokens[0], jax.random.key(args.seed), length=400)
    training.show("sample:\n" + "".join(map(chr, alphabet[np.asarray(drawn)])))


if __name__ == "__main__":
    main()
