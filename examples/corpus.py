"""Reads the training, validation and test words of `word_lm.py`, and cuts them into batches."""

import collections
import hashlib
import pathlib
import pydoc_data.topics
import re
from typing import NamedTuple

import numpy as np
import training

FILES = {"train": "train.txt", "validation": "valid.txt", "test": "test.txt"}
END, UNKNOWN = "<eos>", "<unk>"
PADDING = -1  # the label of a position that is not scored


class Corpus(NamedTuple):
    vocabulary: list[str]
    tokens: dict[str, np.ndarray]  # for each split, indices into the vocabulary

    def digest(self) -> str:
        contents = repr(self.vocabulary) + repr([split.tolist() for split in self.tokens.values()])
        return hashlib.sha256(contents.encode()).hexdigest()[:12]


def load(folder: pathlib.Path | None, least: int) -> Corpus:
    """Reads a folder, or Python's help text. Training needs `least` tokens."""
    if folder is None:
        texts = help_text()
    else:
        texts = {split: training.read_text(folder / name) for split, name in FILES.items()}
    words = {}
    for split, text in texts.items():
        name = folder / FILES[split] if folder else "Python's help text"
        if not text.strip():
            raise SystemExit(f"{name} has no words")
        lines = text.removesuffix("\n").split("\n")
        words[split] = [word for line in lines for word in (*line.split(), END)]
        if split == "train" and (count := len(words[split])) < least:
            raise SystemExit(f"{name} has {count} tokens, but --batch and --window need {least}")

    # A model can predict UNKNOWN only if it trains on it. If the text has none, the words that it
    # has only once stand in for those that it lacks.
    counts = collections.Counter(words["train"])
    known = {word for word, count in counts.items() if count > 1 or UNKNOWN in counts}
    vocabulary = [UNKNOWN, *sorted((known | {END}) - {UNKNOWN})]
    indices = {word: index for index, word in enumerate(vocabulary)}
    tokens = {
        split: np.array([indices.get(word, 0) for word in sequence], np.int32)
        for split, sequence in words.items()
    }
    return Corpus(vocabulary, tokens)


def help_text() -> dict[str, str]:
    """A paragraph on each line. Of every ten, one is for validation and one for the test."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).lower().split("\n\n")
    lines = (" ".join(re.findall(r"\w+|[.,:;()]", paragraph)) for paragraph in paragraphs)
    splits = collections.defaultdict(list)
    for index, line in enumerate(dict.fromkeys(filter(None, lines))):  # topics repeat each other
        splits[{8: "validation", 9: "test"}.get(index % 10, "train")].append(line)
    return {split: "\n".join(lines) for split, lines in splits.items()}


def batches(tokens: np.ndarray, rows: int, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and labels, [batches, rows, window]. Each row goes on where the last batch's ended.

    Every token but the first is a label once, and PADDING fills what is left.
    """

    def cut(sequence: np.ndarray, fill: int) -> np.ndarray:
        padded = np.pad(sequence, (0, -len(sequence) % (rows * window)), constant_values=fill)
        return padded.reshape(rows, -1, window).swapaxes(0, 1)

    return cut(tokens[:-1], 0), cut(tokens[1:], PADDING)
