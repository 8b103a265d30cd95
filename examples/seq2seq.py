"""Trains an encoder and a decoder with attention to spell out numbers, and decodes by beam search.

The encoder reads digits in both directions. The decoder learns from whole sentences in one call,
and generates one word at a time with `step`.
"""

import argparse
import functools
from typing import Any, NamedTuple

import beam_search
import jax
import jax.numpy as jnp
import numpy as np
import training
from flax import nnx

import jaxlstm

SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
WORDS = ["<end>", "<start>", *SMALL, *TENS, "hundred", "thousand"]
END, START, PADDING = 0, 1, -1
MOST_DIGITS, MOST_WORDS = 6, 10  # the words include END
DRAWN, VALIDATION = 30_000, 200  # numbers


class Batch(NamedTuple):
    digits: Any  # [B, MOST_DIGITS]
    lengths: Any  # [B]
    words: Any  # [B, MOST_WORDS], with PADDING after END


def spell(number: int) -> list[str]:
    for size, name in (1000, "thousand"), (100, "hundred"):
        if number >= size:
            count, rest = divmod(number, size)
            return [*spell(count), name, *(spell(rest) if rest else [])]
    if number < 20:
        return [SMALL[number]]
    tens, rest = divmod(number, 10)
    return [TENS[tens - 2], *(spell(rest) if rest else [])]


def make_batch(numbers: list[int]) -> Batch:
    digits = np.zeros((len(numbers), MOST_DIGITS), np.int32)
    words = np.full((len(numbers), MOST_WORDS), PADDING, np.int32)
    for row, number in enumerate(numbers):
        sentence = [*map(WORDS.index, spell(number)), END]
        digits[row, : len(str(number))] = list(map(int, str(number)))
        words[row, : len(sentence)] = sentence
    return Batch(digits, np.array([len(str(number)) for number in numbers], np.int32), words)


def draw_numbers(digits: int, seed: int) -> tuple[list[int], list[int]]:
    """Numbers of every length to train on, and others to validate on."""
    rng = np.random.default_rng(seed % 2**32)
    drawn = rng.integers(10 ** rng.integers(1, digits + 1, DRAWN)).tolist()
    # Those that come last are the rarer ones, so the few short numbers all stay in training.
    distinct = list(dict.fromkeys(drawn))
    held_out = set(distinct[-min(VALIDATION, len(distinct) // 10) :])
    return [number for number in drawn if number not in held_out], sorted(held_out)


class Model(nnx.Module):
    def __init__(self, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        units, unit_normal = args.hidden, jax.nn.initializers.normal(1.0)
        lstm = functools.partial(jaxlstm.nnx.LSTM, implementation=args.implementation, rngs=rngs)
        self.embed_digit = nnx.Embed(10, units, embedding_init=unit_normal, rngs=rngs)
        self.embed_word = nnx.Embed(len(WORDS), units, embedding_init=unit_normal, rngs=rngs)
        self.encoder = lstm(units, units, bidirectional=True, merge="sum")
        self.decoder = lstm(units, units)
        self.output = nnx.Linear(2 * units, len(WORDS), rngs=rngs)

    def encode(self, digits: jax.Array, lengths: jax.Array) -> tuple[Any, jax.Array]:
        """The decoder's first carry, and a vector for each digit for it to attend to."""
        x = self.embed_digit(digits)
        ((forward, backward),), memory = self.encoder(x, seq_lengths=lengths, return_carry=True)
        return (jax.tree.map(jnp.add, forward, backward),), memory

    def logits(self, y: jax.Array, memory: jax.Array, length: jax.Array) -> jax.Array:
        """For one number, from any count of the decoder's outputs: its steps, or its beams."""
        attention = jaxlstm.softmax(y @ memory.T, where=jnp.arange(len(memory))[None] < length)
        return self.output(jnp.concatenate([y, attention @ memory], -1))

    def loss(self, batch: Batch) -> jax.Array:
        """The mean over the words. The decoder reads the right ones, a step late."""
        carry, memory = self.encode(batch.digits, batch.lengths)
        previous = jnp.pad(batch.words[:, :-1], [(0, 0), (1, 0)], constant_values=START)
        counts = (batch.words != PADDING).sum(1)
        y = self.decoder(self.embed_word(previous.clip(0)), carry, counts)
        logits = jax.vmap(self.logits)(y, memory, batch.lengths)
        return jaxlstm.cross_entropy(logits, batch.words, ignore_index=PADDING).sum() / counts.sum()

    def translate(self, digits: jax.Array, length: jax.Array, beams: int) -> tuple:
        """The sentences that beam search finds for one number, and their log-probabilities."""
        carry, memory = self.encode(digits, length)

        def step(carry: Any, words: jax.Array) -> tuple[Any, jax.Array]:
            carry, y = self.decoder.step(carry, self.embed_word(words))
            return carry, jaxlstm.log_softmax(self.logits(y, memory, length))

        return beam_search.search(
            step, carry, start=START, end=END, beams=beams, longest=MOST_WORDS
        )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = training.make_parser(
        "seq2seq", __doc__, steps=1000, hidden=64, batch=64, learning_rate=5e-3
    )
    add = parser.add_argument
    add("--digits", type=int, choices=range(2, MOST_DIGITS + 1), default=MOST_DIGITS)
    add("--beams", type=int, choices=range(1, 65), default=4, metavar="1..64", help="default: 4")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    seen, held_out = draw_numbers(args.digits, args.seed)
    model = Model(args, nnx.Rngs(args.seed))
    lengths = jnp.full(args.batch, MOST_WORDS)
    training.print_implementation(
        model.decoder,
        args.batch,
        MOST_WORDS,
        seq_lengths=lengths,
        implementation=args.implementation,
    )
    graph, params = nnx.split(model)

    def loss_of(params: nnx.State, _: None, data: Batch, index: jax.Array) -> tuple:
        key = jax.random.fold_in(jax.random.key(args.seed), index)
        rows = jax.random.randint(key, (args.batch,), 0, len(seen))
        loss = nnx.merge(graph, params).loss(jax.tree.map(lambda array: array[rows], data))
        return loss, (None, {"loss": loss})

    @jax.jit
    def translate(params: nnx.State, batch: Batch) -> tuple:
        one = functools.partial(nnx.merge(graph, params).translate, beams=args.beams)
        return jax.vmap(one)(batch.digits, batch.lengths)

    optimizer, validation = training.adam(args.learning_rate), make_batch(held_out)
    step, state = (
        training.make_step(loss_of, optimizer),
        training.State(params, optimizer.init(params)),
    )
    with training.open_log(args.logdir) as log:
        data = jax.device_put(make_batch(seen))
        trainer = training.Trainer(step, state, data, log, args.batch, "sentences")
        trainer.train(0, args.steps)
        trainer.print_speed()
        sentences, scores = jax.device_get(translate(trainer.state.params, validation))
        expected = np.where(validation.words == PADDING, END, validation.words)
        accuracy = (sentences[:, 0] == expected).all(1).mean()
        jaxlstm.tensorboard.ValidationLogger(log)(args.steps, {"accuracy": accuracy})
    print(f"validation accuracy {accuracy:.1%} of {len(held_out)} unseen numbers")
    for row in 0, len(held_out) // 2, -1:
        print(held_out[row])
        for sentence, score in zip(sentences[row, :2], scores[row], strict=False):
            print(f"  {np.exp(score):6.1%}", *(WORDS[word] for word in sentence if word != END))


if __name__ == "__main__":
    main()
