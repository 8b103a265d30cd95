"""Trains a word-level language model, then prints its validation and test perplexity.

The presets are the small and medium models of Zaremba, Sutskever and Vinyals, "Recurrent Neural
Network Regularization" (2014).
"""

import argparse
import pathlib
from typing import Any

import checkpoints
import corpus
import flax_layers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import training
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlstm

# The learning rate is divided by `decay` for each epoch after the first `constant_epochs`.
COMMON = {"layers": 2, "batch": 20, "learning_rate": 1.0, "clip": 5.0}
SMALL = {"hidden": 200, "window": 20, "dropout": 0.0, "init_range": 0.1}
MEDIUM = {"hidden": 650, "window": 35, "dropout": 0.5, "init_range": 0.05}
PRESETS = {
    "small": COMMON | SMALL | {"epochs": 13, "constant_epochs": 4, "decay": 2.0},
    "medium": COMMON | MEDIUM | {"epochs": 39, "constant_epochs": 6, "decay": 1.2},
}
# What a resumed run must share with its checkpoint, beside the data.
SETTINGS = sorted({*PRESETS["small"], "tie", "dtype", "flax", "seed"} - {"epochs"})


class Model(nnx.Module):
    def __init__(self, words: int, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        def init(key: jax.Array, shape: Any, dtype: Any = float, out_sharding: Any = None) -> Any:
            return jax.random.uniform(key, shape, dtype, -args.init_range, args.init_range)

        common = {"dtype": args.dtype, "kernel_init": init, "bias_init": init, "rngs": rngs}
        self.embed = nnx.Embed(words, args.hidden, embedding_init=init, rngs=rngs)
        self.dropout = nnx.Dropout(args.dropout)
        self.lstm: Any = jaxlstm.nnx.LSTM(
            args.hidden,
            args.hidden,
            num_layers=args.layers,
            dropout_rate=args.dropout,
            recurrent_kernel_init=init,
            implementation=args.implementation,
            **common,
        )
        self.output: Any = jaxlstm.nnx.SoftmaxOutput(
            args.hidden,
            words,
            embedding=self.embed if args.tie else None,
            # oneDNN has an LSTM but no loss.
            implementation="auto" if args.implementation == "onednn" else args.implementation,
            **common,
        )
        if args.flax:
            self.lstm = flax_layers.LSTM(self.lstm, args.layers, args.dropout, args.dtype)
            self.output = flax_layers.SoftmaxOutput(self.output, args.dtype)

    def __call__(self, carry: Any, batch: tuple, **dropout: Any) -> tuple[Any, jax.Array]:
        """The next carry, and the summed loss of a batch of inputs and labels."""
        inputs, labels = batch
        x = self.dropout(self.embed(inputs), **dropout)
        carry, y = self.lstm(x, carry, return_carry=True, **dropout)
        y = self.dropout(y, **dropout)
        # With a reduction, the gradients are formed together with the loss, which is faster.
        return carry, self.output.loss(y, labels, ignore_index=corpus.PADDING, reduction="sum")


def learning_rate(args: argparse.Namespace, epoch: Any) -> jax.Array:
    """Epochs count from 0."""
    return args.learning_rate / args.decay ** jnp.maximum(epoch + 1 - args.constant_epochs, 0)


def prepare(
    model: Model, args: argparse.Namespace, epoch_steps: int
) -> tuple[training.Step, training.State]:
    """The training step, and the state before the first."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.chain(
        optax.clip_by_global_norm(args.clip),
        optax.sgd(lambda step: learning_rate(args, step // epoch_steps)),
    )

    def loss_of(params: nnx.State, carry: Any, batches: tuple, index: jax.Array) -> tuple:
        # The carry is an argument, so gradients stop at it. Each epoch starts from zero.
        position = index % epoch_steps
        carry = jax.tree.map(lambda array: jnp.where(position == 0, 0, array), carry)
        batch = tuple(array[position] for array in batches)
        rngs = nnx.Rngs(dropout=jax.random.fold_in(jax.random.key(args.seed), index))
        carry, total = nnx.merge(graph, params, rest)(carry, batch, rngs=rngs)
        return total / args.batch, (carry, {"loss": total / (args.batch * args.window)})

    state = training.State(params, optimizer.init(params), model.lstm.initialize_carry(args.batch))
    return training.make_step(loss_of, optimizer), state


def spread(state: training.State, batches: tuple, devices: int) -> tuple[training.State, tuple]:
    """Gives each device some rows of the carry and of every batch, and a copy of the rest."""
    mesh = jax.make_mesh((devices,), ("rows",), (AxisType.Auto,))
    copied, of_carry, of_batches = (
        NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["rows"], [None, "rows"])
    )
    return jax.device_put((state, batches), (training.State(copied, copied, of_carry), of_batches))


@nnx.jit
def total_loss(model: Model, batches: tuple) -> jax.Array:
    def step(carry: Any, batch: tuple) -> tuple[Any, jax.Array]:
        # Flax's RNN refuses variables that were made outside the scan.
        return nnx.clone(model)(carry, batch, deterministic=True)

    return jax.lax.scan(step, model.lstm.initialize_carry(batches[0].shape[1]), batches)[1].sum()


def evaluate(model: Model, tokens: np.ndarray, args: argparse.Namespace) -> tuple[dict, str]:
    """A split's metrics, and its perplexity as text."""
    whole = len(tokens) - 1
    count = min(whole, args.eval_tokens or whole)
    loss = total_loss(model, corpus.batches(tokens[: count + 1], args.batch, args.window)) / count
    note = f" (on the first {count} of {whole} tokens)" if count < whole else ""
    return {"loss": loss, "perplexity": jnp.exp(loss)}, f"perplexity {jnp.exp(loss):.2f}{note}"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = training.make_parser("word_lm", __doc__)
    add, count = parser.add_argument, training.positive(int)
    add("--data", type=pathlib.Path, help="a folder with train.txt, valid.txt and test.txt")
    add("--preset", default="small", choices=PRESETS)
    for name, value in PRESETS["small"].items():
        kind = float if name == "dropout" else training.positive(type(value))
        add(f"--{name.replace('_', '-')}", type=kind, help="default: the preset's")
    add("--tie", action="store_true", help="use the embedding as the output layer's kernel")
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    add("--flax", action="store_true", help="run on Flax's RNN and Optax's loss")
    add("--steps", type=count, help="stop after this step, if the epochs last that long")
    add("--eval-tokens", type=count, help="score only this many validation and test tokens")
    add("--devices", type=count, default=1, help="split each batch over this many")
    add("--checkpoints", type=pathlib.Path, help="a folder to save to and resume from")
    parser.set_defaults(**PRESETS[parser.parse_args(argv).preset])
    args = parser.parse_args(argv)
    if not 0 <= args.dropout < 1:
        parser.error(f"argument --dropout: must be in [0, 1), not {args.dropout}")
    if args.devices > jax.device_count() or args.batch % args.devices:
        parser.error(
            f"argument --devices: must divide --batch, and be at most {jax.device_count()}"
        )
    if args.flax and args.implementation != "auto":
        parser.error("argument --flax: not allowed with --implementation")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    words = args.batch * args.window
    data = corpus.load(args.data, least=words + 1)
    epoch_steps = (len(data.tokens["train"]) - 1) // words
    last = min(args.steps or np.inf, args.epochs * epoch_steps)
    print(f"{len(data.vocabulary)} words in the vocabulary, {epoch_steps} steps in an epoch")
    shares = (f"{np.mean(tokens == 0):.1%} of {split}" for split, tokens in data.tokens.items())
    print(corpus.UNKNOWN, "is", ", ".join(shares))

    model = Model(len(data.vocabulary), args, nnx.Rngs(args.seed))
    if args.flax:
        print("implementation Flax's RNN and Optax's loss")
    else:
        training.print_implementation(
            model.lstm, args.batch, args.window, args.dtype, implementation=args.implementation
        )
    step, state = prepare(model, args, epoch_steps)
    done = 0
    if args.checkpoints:
        settings = {name: getattr(args, name) for name in SETTINGS} | {"data": data.digest()}
        done, state = checkpoints.restore(args.checkpoints, state, settings)
        if done > last:
            raise SystemExit(f"the checkpoint is at step {done}, but this run ends at {last}")
        if done:
            print(f"resuming after step {done}")
            nnx.update(model, state.params)

    with training.open_log(args.logdir) as log:
        if done == last:
            validation = evaluate(model, data.tokens["validation"], args)[1]
        else:
            tokens = data.tokens["train"][: epoch_steps * words + 1]
            batches = corpus.batches(tokens, args.batch, args.window)
            state, batches = spread(state, batches, args.devices)
            trainer = training.Trainer(step, state, batches, log, words, "words")
            for epoch in range(done // epoch_steps, -(-last // epoch_steps)):
                first, done = done, min((epoch + 1) * epoch_steps, last)
                trainer.train(first, done)
                if args.checkpoints:
                    checkpoints.save(args.checkpoints, done, trainer.state, settings)
                nnx.update(model, trainer.state.params)
                metrics, validation = evaluate(model, data.tokens["validation"], args)
                jaxlstm.tensorboard.ValidationLogger(log)(done, metrics)
                rate = learning_rate(args, epoch)
                print(f"epoch {epoch + 1}, step {done}, learning rate {rate:.3g}: {validation}")
            trainer.print_speed()
        metrics, test = evaluate(model, data.tokens["test"], args)
        jaxlstm.tensorboard.ValidationLogger(log, prefix="test")(done, metrics)
    print(f"validation {validation}\ntest {test}")


if __name__ == "__main__":
    main()
