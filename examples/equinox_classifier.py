"""Trains an Equinox model that is written for one sequence, and batched by `jax.vmap`.

Each generated sequence is a noisy sine wave, and its class is its frequency. `--equinox` runs the
same model, from the same weights, on `eqx.nn.LSTMCell` and `jax.lax.scan`.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import training

import jaxlstm

CLASSES = 8
VALIDATION_SEQUENCES = 512


def run_jaxlstm(
    cell: eqx.nn.LSTMCell, x: jax.Array, implementation: jaxlstm.Implementation
) -> jax.Array:
    """The output at every step of one sequence. Equinox's gates are in our order, transposed."""
    weights = jaxlstm.LSTMWeights(cell.weight_ih.T, cell.weight_hh.T, cell.bias)
    return jaxlstm.lstm(x, weights, implementation=implementation)[1]


def run_equinox(cell: eqx.nn.LSTMCell, x: jax.Array) -> jax.Array:
    """The same, as Equinox's manual has it."""

    def step(state: tuple[jax.Array, jax.Array], x_t: jax.Array) -> tuple:
        h, c = cell(x_t, state)
        return (h, c), h

    zeros = jnp.zeros(cell.hidden_size)
    return jax.lax.scan(step, (zeros, zeros), x)[1]


class Model(eqx.Module):
    embed: eqx.nn.Linear
    cell: eqx.nn.LSTMCell
    output: eqx.nn.Linear
    # None stands for Equinox's own loop.
    implementation: jaxlstm.Implementation | None = eqx.field(static=True)

    def __init__(self, args: argparse.Namespace, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Linear(1, args.hidden, key=keys[0])
        self.cell = eqx.nn.LSTMCell(args.hidden, args.hidden, key=keys[1])
        self.output = eqx.nn.Linear(args.hidden, CLASSES, key=keys[2])
        self.implementation = None if args.equinox else args.implementation

    def __call__(self, wave: jax.Array) -> jax.Array:
        """From one wave, [T], the logits of its class."""
        x = jax.vmap(self.embed)(wave[:, None])
        if self.implementation is None:
            y = run_equinox(self.cell, x)
        else:
            y = run_jaxlstm(self.cell, x, self.implementation)
        return self.output(y.mean(0))


def draw(key: jax.Array, count: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Some waves, and their classes."""
    keys = jax.random.split(key, 3)
    labels = jax.random.randint(keys[0], (count,), 0, CLASSES)
    phases = jax.random.uniform(keys[1], (count, 1), maxval=2 * jnp.pi)
    angles = 0.3 * (1.0 + labels[:, None]) * jnp.arange(length) + phases
    return jnp.sin(angles) + 0.5 * jax.random.normal(keys[2], angles.shape), labels


def score(model: Model, waves: jax.Array, labels: jax.Array) -> training.Metrics:
    logits = jax.vmap(model)(waves)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": losses.mean(), "accuracy": (logits.argmax(-1) == labels).mean()}


def main(argv: list[str] | None = None) -> None:
    sizes = {"steps": 200, "hidden": 128, "batch": 32, "length": 64, "learning_rate": 3e-3}
    parser = training.make_parser("equinox_classifier", __doc__, **sizes)
    parser.add_argument("--equinox", action="store_true", help="use Equinox's cell and lax.scan")
    args = parser.parse_args(argv)
    model_key, train_key, validation_key = jax.random.split(jax.random.key(args.seed), 3)
    model = Model(args, model_key)
    if not args.equinox:
        weights = jaxlstm.LSTMWeights(model.cell.weight_ih.T, model.cell.weight_hh.T)
        training.print_choice(weights, args.batch, args.length, implementation=args.implementation)

    def loss_of(model: Model, _: None, key: jax.Array, index: jax.Array) -> tuple:
        metrics = score(model, *draw(jax.random.fold_in(key, index), args.batch, args.length))
        return metrics["loss"], (None, metrics)

    optimizer = training.adam(args.learning_rate)
    step, state = (
        training.make_step(loss_of, optimizer),
        training.State(model, optimizer.init(model)),
    )
    with training.open_log(args.logdir) as log:
        trainer = training.Trainer(step, state, train_key, log, args.batch, "sequences")
        trainer.train(0, args.steps)
        trainer.print_speed()
        held_out = draw(validation_key, VALIDATION_SEQUENCES, args.length)
        metrics = jax.jit(score)(trainer.state.params, *held_out)
        means = jaxlstm.tensorboard.ValidationLogger(log)(args.steps, metrics)
    print(f"validation loss {means['loss']:.4f}, accuracy {means['accuracy']:.1%}")


if __name__ == "__main__":
    main()
