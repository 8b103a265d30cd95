"""Reports what int8 costs trained models, with the default and with `int8_input=True`.

It prints each model's validation loss. It also prints each quantised part's error on validation
input, as a share of the norm of its float32 output, beside that of ONNX Runtime's dynamic int8 with
a scale for each column. The language models read embeddings, and the other two read raw spectra.
"""

import argparse
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx_layers
import speaker_encoder
import timing
from flax import nnx

import jaxlstm

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import char_lm
import corpus
import tones
import training
import word_lm

ROWS, STEPS = 8, 100  # of the validation text on which the errors are measured
LOUDEST_BIN = 1e4  # in the spectra of tones, as a multiple of the quietest


class Trained(NamedTuple):
    model: Any  # with a stack, and perhaps a layer called `output`
    x: jax.Array  # what the stack reads in validation
    loss_of: Callable[[Any], float] | None = None  # from that model, or a quantised copy
    stack: str = "lstm"  # its name in the model


def train_characters(args: argparse.Namespace, log: Any) -> Trained:
    flags = char_lm.parse_arguments(["--steps", str(args.steps)])
    text = char_lm.read_text(args.text, flags.window)
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    tokens, held_out = jnp.asarray(tokens, jnp.int32), len(tokens) // 10
    model = char_lm.Model(len(alphabet), flags, nnx.Rngs(0))
    char_lm.train(model, tokens[:-held_out], flags, log)
    validation = tokens[-held_out:]
    x = model.embed(np.resize(validation, (ROWS, STEPS)))
    return Trained(model, x, lambda model: char_lm.evaluate(model, validation, flags), "rnn")


def train_words(args: argparse.Namespace, log: Any) -> Trained:
    flags = word_lm.parse_arguments(["--eval-tokens", str(args.eval_tokens)])
    words = flags.batch * flags.window
    data = corpus.load(args.words, least=words + 1)
    epoch_steps = (len(data.tokens["train"]) - 1) // words
    model = word_lm.Model(len(data.vocabulary), flags, nnx.Rngs(0))
    text = data.tokens["train"][: epoch_steps * words + 1]
    batches = corpus.batches(text, flags.batch, flags.window)
    step, state = word_lm.prepare(model, flags, epoch_steps)
    trainer = training.Trainer(step, state, jax.device_put(batches), log, words, "words")
    trainer.train(0, args.steps)
    nnx.update(model, trainer.state.params)
    validation = data.tokens["validation"]
    x = model.embed(np.resize(validation, (ROWS, STEPS)))
    return Trained(model, x, lambda model: word_lm.evaluate(model, validation, flags)[0]["loss"])


def train_tones(args: argparse.Namespace, _: Any) -> Trained:
    """A classifier of spectra whose bins differ in size. It is trained on standardised bins, and
    the scaling is then folded into its kernel, so that the served model reads them raw."""
    rng, rngs, units = np.random.default_rng(0), nnx.Rngs(0), 64
    model = nnx.Dict(
        lstm=jaxlstm.nnx.LSTM(tones.FRAME, units, num_layers=2, rngs=rngs),
        output=jaxlstm.nnx.SoftmaxOutput(units, tones.PITCHES, rngs=rngs),
    )
    optimizer = nnx.Optimizer(model, training.adam(3e-3), wrt=nnx.Param)

    def loss_of(model: Any, clips: jax.Array, pitches: jax.Array) -> jax.Array:
        return model.output.loss(model.lstm(clips, return_sequences=False), pitches).mean()

    @nnx.jit
    def step(model: Any, optimizer: nnx.Optimizer, *batch: jax.Array) -> None:
        optimizer.update(model, nnx.grad(loss_of)(model, *batch))

    for _ in range(args.steps):
        step(model, optimizer, *tones.draw(rng, 32, tones.CLIP_FRAMES))
    sizes = np.geomspace(1, LOUDEST_BIN, tones.FRAME, dtype=np.float32)
    model.lstm.layer_0.kernel[...] /= sizes[:, None]
    clips, pitches = tones.draw(rng, 500, tones.CLIP_FRAMES)
    raw = jnp.asarray(clips * sizes)
    return Trained(model, raw, lambda model: loss_of(model, raw, pitches))


def load_speakers(args: argparse.Namespace, _: Any) -> Trained:
    lstm = speaker_encoder.load(args.encoder)
    return Trained(nnx.Dict(lstm=lstm), jnp.asarray(speaker_encoder.features(args.speech)))


def errors(trained: Trained, served: list[Any]) -> dict[str, list[float]]:
    """For each part, those of the served models and then ONNX Runtime's. All get the float model's
    input to that part."""

    def in_onnx_runtime(layer: Any, feeds: dict[str, np.ndarray]) -> np.ndarray:
        return onnx_layers.session(onnx_layers.quantized(layer)).run(None, feeds)[0]

    model, x = trained.model, trained.x
    stack, *copies = (getattr(each, trained.stack) for each in (model, *served))
    theirs = x.swapaxes(0, 1)
    for weights in stack._weights().values():
        feeds = onnx_layers.feeds(theirs, jaxlstm.zero_carry(weights, len(x)))
        theirs = in_onnx_runtime(onnx_layers.model(weights), feeds)[:, 0]
    y = stack(x)
    outputs = {"LSTM": [y, *(copy(x) for copy in copies), theirs.swapaxes(0, 1)]}
    if isinstance(getattr(model, "output", None), jaxlstm.nnx.SoftmaxOutput):
        logits = in_onnx_runtime(onnx_layers.dense(model.output.kernel[...]), {"X": np.asarray(y)})
        theirs = jax.nn.log_softmax(logits + model.output.bias[None, None])
        outputs["SoftmaxOutput"] = [model.output(y), *(copy.output(y) for copy in served), theirs]
    return {
        part: [timing.relative_error(output, floats) for output in quantized]
        for part, (floats, *quantized) in outputs.items()
    }


def report(name: str, trained: Trained) -> None:
    model, loss_of = trained.model, trained.loss_of
    model.eval()
    served = [jaxlstm.nnx.quantize(model, int8_input=flag) for flag in (False, True)]
    if loss_of:
        floats, default, rounded = (float(loss_of(copy)) for copy in (model, *served))
        print(
            f"{name}: validation loss {floats:.4f} in float32, {default:.4f} in int8, and "
            f"{rounded:.4f} with int8_input"
        )
    for part, (default, rounded, theirs) in errors(trained, served).items():
        print(
            f"{name}: error of the {part} {default:.3%}, {rounded:.3%} with int8_input, and "
            f"{theirs:.3%} in ONNX Runtime"
        )


def main(argv: list[str] | None = None) -> None:
    sources = {
        "characters": train_characters,
        "words": train_words,
        "tones": train_tones,
        "speakers": load_speakers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, training.positive(int)
    add("--models", nargs="+", choices=sources, default=["characters", "words", "tones"])
    add("--text", type=pathlib.Path, help="`--data` of char_lm.py")
    add("--words", type=pathlib.Path, help="`--data` of word_lm.py")
    add("--encoder", type=pathlib.Path, help="pretrained.pt, from the package Resemblyzer")
    add("--speech", type=pathlib.Path, nargs="+", help="WAV files: 16 kHz, 16 bits, one channel")
    add("--steps", type=count, default=1000, help="of training")
    add("--eval-tokens", type=count, default=20000, help="as in word_lm.py")
    args = parser.parse_args(argv)
    if "speakers" in args.models and not (args.encoder and args.speech):
        parser.error("the model `speakers` needs --encoder and --speech")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, training.open_log(folder) as log:
            trained = sources[name](args, log)
        report(name, trained)


if __name__ == "__main__":
    main()
