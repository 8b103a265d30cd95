"""The models whose training steps `steps.py` times: their weights, a batch, and their optimiser."""

import dataclasses
from typing import Any

import numpy as np

PADDING = -1  # the tag past a sentence's end
PPO_CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.5, 0.01
LARGEST_NORM = 1.0  # of the gradients, which are clipped to it


@dataclasses.dataclass(frozen=True)
class Work:
    """Kernels are [inputs, outputs], and each LSTM layer has the names of `jaxlstm.linen.LSTM`."""

    model: str  # the name of its loss, in steps_jax.py and steps_pytorch.py
    sizes: dict[str, int]
    weights: dict[str, Any]
    batch: dict[str, np.ndarray]
    optimizer: str  # "sgd" or "adam"
    learning_rate: float


def word_model(words: int, hidden: int, batch: int, steps: int) -> Work:
    """That of examples/word_lm.py, without dropout, so that the libraries' results can agree."""
    rng = np.random.default_rng(0)
    weights = {
        "embedding": _uniform(rng, words, hidden),
        "lstm": {f"layer_{i}": _lstm(rng, hidden, hidden) for i in range(2)},
        "output": _dense(rng, hidden, words),
    }
    text = (rng.zipf(1.2, (batch, steps + 1)) % words).astype(np.int32)
    sizes = {"V": words, "H": hidden, "B": batch, "T": steps}
    return Work("words", sizes, weights, {"words": text[:, :-1], "labels": text[:, 1:]}, "sgd", 0.1)


def tagger(words: int, tags: int, hidden: int, batch: int, steps: int) -> Work:
    """That of examples/tagger.py: both directions, over lengths that are spread evenly."""
    rng = np.random.default_rng(0)
    weights = {
        "embedding": _uniform(rng, words, hidden),
        "lstm": {name: _lstm(rng, hidden, hidden) for name in ("layer_0", "layer_0_reverse")},
        "output": _dense(rng, 2 * hidden, tags),
    }
    text = rng.integers(0, words, (batch, steps), np.int32)
    lengths = rng.permutation(np.linspace(1, steps, batch).astype(np.int32))
    labels = np.where(np.arange(steps) < lengths[:, None], text % tags, PADDING).astype(np.int32)
    data = {"words": text, "labels": labels, "lengths": lengths}
    sizes = {"V": words, "H": hidden, "B": batch, "T": steps}
    return Work("tagger", sizes, weights, data, "adam", 1e-3)


def ppo(features: int, actions: int, hidden: int, batch: int, steps: int) -> Work:
    """One minibatch of proximal policy optimisation. Episodes end within its rollouts."""
    rng, shape = np.random.default_rng(0), (batch, steps)
    weights = {
        "encoder": _dense(rng, features, hidden),
        "lstm": {"layer_0": _lstm(rng, hidden, hidden)},
        "output": _dense(rng, hidden, actions),
        "critic": _dense(rng, hidden, 1),
    }
    data = {
        "observations": rng.standard_normal((*shape, features), np.float32),
        "resets": rng.random(shape) < 0.02,
        "actions": rng.integers(0, actions, shape, np.int32),
        "old_log_p": np.full(shape, -np.log(actions), np.float32),
        "advantages": rng.standard_normal(shape, np.float32),
        "returns": 1 + rng.standard_normal(shape, np.float32),
    }
    return Work("ppo", {"H": hidden, "B": batch, "T": steps}, weights, data, "adam", 1e-3)


def _uniform(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.uniform(-0.05, 0.05, shape).astype(np.float32)


def _dense(rng: np.random.Generator, inputs: int, outputs: int) -> dict[str, np.ndarray]:
    return {"kernel": _uniform(rng, inputs, outputs), "bias": _uniform(rng, outputs)}


def _lstm(rng: np.random.Generator, inputs: int, hidden: int) -> dict[str, np.ndarray]:
    return _dense(rng, inputs, 4 * hidden) | {"recurrent_kernel": _uniform(rng, hidden, 4 * hidden)}
