"""Trains a bidirectional tagger on ragged batches, split over all devices.

The sentences are generated. A few words in each are colours, and every word's tag is the colour
nearest to it, on either side, so one direction is not enough.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import training
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlstm

WORDS, COLOURS = 32, 4  # the first words of the vocabulary are the colours
PADDING = -1  # the tag past a sentence's end
VALIDATION_BATCHES = 8


class Model(nnx.Module):
    def __init__(self, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        unit_normal = jax.nn.initializers.normal(1.0)
        self.embed = nnx.Embed(WORDS, args.hidden, embedding_init=unit_normal, rngs=rngs)
        self.lstm = jaxlstm.nnx.LSTM(
            args.hidden,
            args.hidden,
            num_layers=args.layers,
            bidirectional=True,
            implementation=args.implementation,
            rngs=rngs,
        )
        self.output = nnx.Linear(2 * args.hidden, COLOURS, rngs=rngs)

    def score(self, words: jax.Array, tags: jax.Array, lengths: jax.Array) -> training.Metrics:
        """The mean loss and accuracy over a batch's words, padding aside."""
        logits = self.output(self.lstm(self.embed(words), seq_lengths=lengths))
        loss = jaxlstm.cross_entropy(logits, tags, ignore_index=PADDING, reduction="mean")
        is_right = logits.argmax(-1) == tags
        return {"loss": loss, "accuracy": is_right.sum() / lengths.sum()}


def sentence(key: jax.Array, longest: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Words and tags, both padded to `longest`, and the length."""
    keys = jax.random.split(key, 4)
    length = jax.random.randint(keys[0], (), 1, longest + 1)
    words = jax.random.randint(keys[1], (longest,), 0, WORDS)
    place = jax.random.randint(keys[2], (), 0, length)  # so that there is at least one colour
    positions = jnp.arange(longest)
    words = jnp.where(positions == place, jax.random.randint(keys[3], (), 0, COLOURS), words)
    is_colour = (words < COLOURS) & (positions < length)
    distances = jnp.where(is_colour, abs(positions[:, None] - positions), longest)
    return words, jnp.where(positions < length, words[distances.argmin(-1)], PADDING), length


def main(argv: list[str] | None = None) -> None:
    args = training.make_parser(
        "tagger", __doc__, steps=500, hidden=32, layers=1, batch=64, longest=30, learning_rate=1e-2
    ).parse_args(argv)
    devices = jax.device_count()
    if args.batch % devices:
        raise SystemExit(f"--batch {args.batch} is not a multiple of the {devices} devices")
    mesh = jax.make_mesh((devices,), ("rows",), (AxisType.Auto,))
    print(f"devices {devices}, each with {args.batch // devices} rows")

    def draw(key: jax.Array, index: jax.Array | int) -> tuple:
        """A batch with its rows split over the devices. JAX then sums the gradients across them."""
        keys = jax.random.split(jax.random.fold_in(key, index), args.batch)
        batch = jax.vmap(functools.partial(sentence, longest=args.longest))(keys)
        return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec("rows")))

    rngs = nnx.Rngs(args.seed)
    model = Model(args, rngs)
    lengths = jnp.full(args.batch, args.longest)
    training.print_implementation(
        model.lstm,
        args.batch,
        args.longest,
        seq_lengths=lengths,
        implementation=args.implementation,
    )
    graph, params = nnx.split(model)

    def loss_of(params: nnx.State, _: None, key: jax.Array, index: jax.Array) -> tuple:
        metrics = nnx.merge(graph, params).score(*draw(key, index))
        return metrics["loss"], (None, metrics)

    @jax.jit
    def validate(params: nnx.State, key: jax.Array, index: int) -> tuple:
        words, tags, lengths = draw(key, index)
        return nnx.merge(graph, params).score(words, tags, lengths), lengths.sum()

    optimizer = training.adam(args.learning_rate)
    state = training.State(params, optimizer.init(params))
    state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))  # a copy on each device
    step, train_key, validation_key = training.make_step(loss_of, optimizer), rngs(), rngs()
    with training.open_log(args.logdir) as log:
        trainer = training.Trainer(step, state, train_key, log, args.batch, "sentences")
        trainer.train(0, args.steps)
        trainer.print_speed()
        params = trainer.state.params
        results = [validate(params, validation_key, i) for i in range(VALIDATION_BATCHES)]
        metrics, counts = jax.tree.map(lambda *values: list(values), *results)
        means = jaxlstm.tensorboard.ValidationLogger(log)(args.steps, metrics, weights=counts)
    print(f"validation loss {means['loss']:.4f}, accuracy {means['accuracy']:.1%}")


if __name__ == "__main__":
    main()
