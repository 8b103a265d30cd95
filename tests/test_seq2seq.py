"""The sequence-to-sequence example, and its beam search."""

import itertools
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tensorboardX")
sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))

import beam_search
import seq2seq

pytestmark = pytest.mark.usefixtures("lenient")


def test_a_wide_beam_ranks_every_sequence():
    """The model reads the last two tokens, so a carry that follows the wrong beam would show."""
    table = np.log(np.random.default_rng(0).dirichlet(np.ones(3), (3, 3))).astype(np.float32)
    expected = {}
    for tokens in itertools.product(range(3), repeat=4):
        length = (*tokens, 0).index(0) + 1  # token 0 ends a sequence
        text = (1, 1, *tokens[:length])
        score = sum(table[text[i : i + 3]] for i in range(len(text) - 2))
        expected[(*tokens[:length], 0, 0, 0)[:4]] = score

    def step(before, last):
        return last, jnp.asarray(table)[before, last]

    sequences, scores = jax.jit(
        lambda: beam_search.search(
            step, jnp.array(1), start=1, end=0, beams=len(expected), longest=4
        )
    )()
    found = list(map(tuple, sequences.tolist()))
    assert set(found) == set(expected)
    np.testing.assert_allclose(scores, [expected[tokens] for tokens in found], rtol=1e-6)
    np.testing.assert_allclose(scores, sorted(expected.values(), reverse=True), rtol=1e-6)


def test_the_numbers_are_spelt_and_kept_apart():
    assert " ".join(seq2seq.spell(900_017)) == "nine hundred thousand seventeen"
    assert " ".join(seq2seq.spell(340)) == "three hundred forty"
    assert seq2seq.make_batch([999_999]).words[0, -1] == seq2seq.END
    seen, held_out = seq2seq.draw_numbers(3, seed=0)
    assert len(held_out) == 100 and not set(seen) & set(held_out)


def test_it_spells_numbers_that_it_has_not_seen(capsys, tmp_path):
    flags = "--digits 3 --steps 200 --hidden 24 --batch 32 --learning-rate 0.02 --beams 3"
    seq2seq.main([*flags.split(), "--logdir", str(tmp_path)])
    assert float(re.search(r"validation accuracy (\S+)%", capsys.readouterr().out)[1]) > 80
