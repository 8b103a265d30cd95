"""Trains the examples' language models, and reports what int8 costs them.

It prints the validation loss in float32 and in int8. It also prints each quantised part's error on
validation text, as a share of the norm of its float32 output, beside that of ONNX Runtime's
dynamic int8 with a scale for each column.
"""

import argparse
import pathlib
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_layers
import timing
from flax import nnx

import jaxlstm

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import char_lm
import corpus
import training
import word_lm

ROWS, STEPS = 8, 100  # of the validation text on which the errors are measured


def train_characters(args: argparse.Namespace, log: Any) -> tuple[Any, Any, np.ndarray]:
    """The model, a function from a model to its validation loss, and the validation tokens."""
    own = char_lm.parse_arguments(["--steps", str(args.steps)])
    text = char_lm.read_text(args.text, own.window)
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    tokens, held_out = jnp.asarray(tokens, jnp.int32), len(tokens) // 10
    model = char_lm.Model(len(alphabet), own, nnx.Rngs(0))
    char_lm.train(model, tokens[:-held_out], own, log)
    validation = tokens[-held_out:]
    return model, lambda model: char_lm.evaluate(model, validation, own), np.asarray(validation)


def train_words(args: argparse.Namespace, log: Any) -> tuple[Any, Any, np.ndarray]:
    own = word_lm.parse_arguments(["--eval-tokens", str(args.eval_tokens)])
    words = own.batch * own.window
    data = corpus.load(args.words, least=words + 1)
    epoch_steps = (len(data.tokens["train"]) - 1) // words
    model = word_lm.Model(len(data.vocabulary), own, nnx.Rngs(0))
    batches = corpus.batches(data.tokens["train"][: epoch_steps * words + 1], own.batch, own.window)
    step, state = word_lm.prepare(model, own, epoch_steps)
    trainer = training.Trainer(step, state, jax.device_put(batches), log, words, "words")
    trainer.train(0, args.steps)
    nnx.update(model, trainer.state.params)
    validation = data.tokens["validation"]
    return model, lambda model: word_lm.evaluate(model, validation, own)[0]["loss"], validation


def errors(model: Any, served: Any, tokens: np.ndarray) -> dict[str, tuple[float, float]]:
    """Ours and ONNX Runtime's, for each part. Both get the float model's input to that part."""

    def in_onnx_runtime(layer: Any, feeds: dict[str, np.ndarray]) -> np.ndarray:
        return onnx_layers.session(onnx_layers.quantized(layer)).run(None, feeds)[0]

    x = model.embed(np.resize(tokens, (ROWS, STEPS)))
    theirs = x.swapaxes(0, 1)
    for weights in model.lstm._weights().values():
        feeds = onnx_layers.feeds(theirs, jaxlstm.zero_carry(weights, ROWS))
        theirs = in_onnx_runtime(onnx_layers.model(weights), feeds)[:, 0]
    y = model.lstm(x)
    outputs = {"LSTM": (y, served.lstm(x), theirs.swapaxes(0, 1))}
    if isinstance(model.output, jaxlstm.nnx.SoftmaxOutput):
        logits = in_onnx_runtime(onnx_layers.dense(model.output.kernel[...]), {"X": np.asarray(y)})
        theirs = jax.nn.log_softmax(logits + model.output.bias[None, None])
        outputs["SoftmaxOutput"] = model.output(y), served.output(y), theirs
    return {
        part: (timing.relative_error(ours, floats), timing.relative_error(theirs, floats))
        for part, (floats, ours, theirs) in outputs.items()
    }


def main(argv: list[str] | None = None) -> None:
    trainers = {"characters": train_characters, "words": train_words}
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, training.positive(int)
    add("--models", nargs="+", choices=trainers, default=list(trainers))
    add("--text", type=pathlib.Path, help="`--data` of char_lm.py")
    add("--words", type=pathlib.Path, help="`--data` of word_lm.py")
    add("--steps", type=count, default=1000, help="of training")
    add("--eval-tokens", type=count, default=20000, help="as in word_lm.py")
    args = parser.parse_args(argv)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, training.open_log(folder) as log:
            model, loss_of, tokens = trainers[name](args, log)
        model.eval()
        served = jaxlstm.nnx.quantize(model)
        before, after = float(loss_of(model)), float(loss_of(served))
        change = f"{after / before - 1:+.3%}"
        print(f"{name}: validation loss {before:.4f} in float32, {after:.4f} in int8 ({change})")
        for part, (ours, theirs) in errors(model, served, tokens).items():
            print(f"{name}: error of the {part} {ours:.3%}, and {theirs:.3%} in ONNX Runtime")


if __name__ == "__main__":
    main()
