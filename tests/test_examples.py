"""The examples. They run in this process, on its four devices, but for one run as a script."""

import argparse
import io
import pathlib
import re
import shutil
import subprocess
import sys

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

pytest.importorskip("tensorboardX")
EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

import char_lm  # noqa: E402
import checkpoints  # noqa: E402
import corpus  # noqa: E402
import equinox_classifier  # noqa: E402
import events  # noqa: E402
import policy  # noqa: E402
import tagger  # noqa: E402
import training  # noqa: E402
import word_lm  # noqa: E402

TEXT = "Zoë's café sells 日本茶.\nThe quick brown fox jumps over it.\n" * 40
# An epoch of TEXT is 17 steps, and the learning rate falls after the first.
WORD_LM = "--data . --hidden 12 --batch 5 --window 6 --init-range 0.5 --dropout 0.1"
WORD_LM += " --epochs 4 --constant-epochs 1 --decay 1.2 --tie"


@pytest.fixture(autouse=True)
def as_users_run_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def run(capsys):
    def run(example, flags):
        example.main(flags.split())
        return capsys.readouterr().out

    return run


def write_corpus(folder, text=TEXT, encoding="utf-8", newline="\n"):
    for name in corpus.FILES.values():
        (folder / name).write_text(text, encoding, newline=newline)


def figure(label, output):
    return float(re.search(rf"^{label} ([\d.]+)", output, re.MULTILINE)[1])


def refusal(example, flags):
    """The one line that Python prints before it exits with status 1."""
    with pytest.raises(SystemExit) as caught:
        example.main(flags.split())
    assert "\n" not in caught.value.code
    return caught.value.code


def test_char_lm_learns(run, tmp_path):
    sizes = "--hidden 32 --window 16 --batch 8"
    output = run(char_lm, f"--data train.txt {sizes} --steps 155 --learning-rate 0.02")
    assert re.match(r"implementation (simd|cuda).*\n\d+ characters per second\n", output)
    assert figure("validation loss", output) < 0.3
    assert "日本茶" in output
    (folder,) = (tmp_path / "runs/char_lm").iterdir()
    logged = events.scalars(folder)
    for tag in "train/loss", "train/characters_per_second":
        assert [step for step, _ in logged[tag]] == [*range(10, 160, 10), 155]
    loss = pytest.approx(figure("validation loss", output), abs=1e-4)
    assert logged["validation/loss"] == [(155, loss)]


@pytest.mark.parametrize("cell", ["slstm", "layer_norm"])
def test_char_lm_learns_with_another_cell(run, cell, lenient):
    sizes = "--hidden 32 --window 16 --batch 8"
    output = run(
        char_lm, f"--data train.txt --cell {cell} {sizes} --steps 155 --learning-rate 0.02"
    )
    assert backends.ON_GPU or output.startswith("implementation simd: all its steps")
    assert figure("validation loss", output) < 0.3


def test_char_lm_runs_as_a_script_on_its_own_text():
    command = [sys.executable, EXAMPLES / "char_lm.py", "--hidden", "8", "--steps", "1"]
    output = subprocess.check_output(command, encoding="utf-8")
    assert re.search(r"\n\d+ characters per second\nvalidation loss \d", output)


def test_a_terminal_that_lacks_a_character_gets_a_replacement(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    training.show("café 茶")
    assert terminal.buffer.getvalue() == b"caf\xe9 ?\n"


def test_a_truncated_checkpoint_is_refused_in_one_line(tmp_path):
    state = training.State(jnp.asarray(np.random.default_rng(0).random(10_000), jnp.float32), None)
    checkpoints.save(tmp_path / "saved", 3, state, {})
    files = (path for path in (tmp_path / "saved").rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(SystemExit, match=r"^cannot read the checkpoint .* damaged.*\Z"):
        checkpoints.restore(tmp_path / "saved", state, {})


@pytest.mark.parametrize(
    ("step", "value", "message"),
    [(4, np.nan, "diverged by step 4"), (2, 5.0, "another run has saved step 3")],
)
def test_a_checkpoint_is_never_lost_without_a_word(tmp_path, step, value, message):
    good = training.State(jnp.ones(2), jnp.int32(3))
    checkpoints.save(tmp_path / "saved", 3, good, {})
    with pytest.raises(SystemExit, match=message):
        checkpoints.save(tmp_path / "saved", step, good._replace(params=jnp.array([1, value])), {})
    saved_step, saved = checkpoints.restore(tmp_path / "saved", good, {})
    assert (saved_step, saved.params.tolist()) == (3, [1, 1])


def test_each_run_logs_to_a_folder_of_its_own():
    assert word_lm.parse_arguments([]).logdir != word_lm.parse_arguments([]).logdir


def test_how_a_file_was_saved_makes_no_difference(tmp_path):
    clean = corpus.load(tmp_path, 1)
    write_corpus(tmp_path, encoding="utf-8-sig", newline="\r\n")
    assert corpus.load(tmp_path, 1).digest() == clean.digest()
    assert char_lm.read_text(tmp_path / "train.txt", 16) == TEXT


@pytest.mark.parametrize(
    ("example", "name", "content", "message"),
    [
        (char_lm, "train.txt", None, "cannot read train.txt: No such file"),
        (char_lm, "train.txt", b"", "train.txt has 0 characters"),
        (char_lm, "train.txt", b"short", "has 5 characters, but --window 64 needs 650"),
        (char_lm, "train.txt", "é".encode("utf-16"), "train.txt is not UTF-8"),
        (char_lm, "train.txt", "plain text".encode("utf-16-le"), "it holds NUL, as UTF-16"),
        (word_lm, "test.txt", None, "cannot read test.txt: No such file"),
        (word_lm, "train.txt", b"", "train.txt has no words"),
        (word_lm, "valid.txt", b"\xef\xbb\xbf \r\n\r\n", "valid.txt has no words"),
        (word_lm, "train.txt", b"too short", "has 3 tokens, but --batch and --window need 401"),
        (word_lm, "valid.txt", "é".encode("latin-1"), "valid.txt is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, example, name, content, message):
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert message in refusal(example, f"--data {name if example is char_lm else '.'}")


@pytest.mark.parametrize(
    ("example", "flags", "message"),
    [
        (char_lm, "--steps 0", "--steps: must be positive, not 0"),
        (policy, "--learning-rate nan", "--learning-rate: must be positive"),
        (word_lm, "--dropout 1", "--dropout: must be in [0, 1)"),
        (word_lm, "--devices 3", "--devices: must divide --batch"),
        (word_lm, "--flax --implementation xla", "not allowed with --implementation"),
    ],
)
def test_a_bad_flag_is_named(capsys, example, flags, message):
    with pytest.raises(SystemExit):
        example.main(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "vocabulary", "expected"),
    [
        ("a b a\nb c\n", ["<unk>", "<eos>", "a", "b"], [2, 0, 0, 1]),
        ("a <unk> c", ["<unk>", "<eos>", "a", "c"], [2, 3, 0, 1]),
    ],
)
def test_unseen_words_are_unknown_and_training_has_some(tmp_path, train, vocabulary, expected):
    write_corpus(tmp_path, "a c unseen\n")
    (tmp_path / "train.txt").write_text(train)
    data = corpus.load(tmp_path, 1)
    assert data.vocabulary == vocabulary
    assert data.tokens["validation"].tolist() == expected
    assert 0 in data.tokens["train"]


def test_each_row_of_the_batches_is_one_stream():
    inputs, labels = corpus.batches(np.arange(10, 20), rows=2, window=3)
    assert inputs.tolist() == [[[10, 11, 12], [16, 17, 18]], [[13, 14, 15], [0, 0, 0]]]
    assert labels.tolist() == [[[11, 12, 13], [17, 18, 19]], [[14, 15, 16], [-1, -1, -1]]]


def test_flags_override_a_preset_and_its_schedule_holds():
    args = word_lm.parse_arguments(["--batch", "3", "--preset", "medium"])
    assert (args.batch, args.hidden, args.window, args.dropout) == (3, 650, 35, 0.5)
    rates = word_lm.learning_rate(args, jnp.arange(8))
    np.testing.assert_allclose(rates, [1] * 6 + [1 / 1.2, 1 / 1.44], rtol=1e-6)


def test_evaluation_carries_the_state_and_scores_each_token_once():
    args = word_lm.parse_arguments(f"{WORD_LM} --batch 1 --eval-tokens 20".split())
    model, tokens = word_lm.Model(7, args, nnx.Rngs(0)), np.arange(31) ** 2 % 7
    metrics, text = word_lm.evaluate(model, tokens, args)
    whole = nnx.jit(lambda model, batch: model(None, batch, deterministic=True)[1] / 20)
    expected = whole(model, (tokens[None, :20], tokens[None, 1:21]))
    np.testing.assert_allclose(metrics["perplexity"], np.exp(expected), rtol=1e-5)
    assert text.endswith("(on the first 20 of 30 tokens)")


def test_word_lm_learns_and_resumes_to_the_same_result(run, tmp_path):
    whole = run(word_lm, f"{WORD_LM} --checkpoints whole --logdir log")
    assert figure("test perplexity", whole) < 2  # of 13 words
    logged = events.scalars(tmp_path / "log")
    assert [step for step, _ in logged["validation/perplexity"]] == [17, 34, 51, 68]
    assert {"train/loss", "train/words_per_second", "test/perplexity"} < set(logged)

    parts = f"{WORD_LM} --checkpoints parts"
    run(word_lm, f"{parts} --steps 23")  # within an epoch, where the carry matters
    resumed = run(word_lm, parts)
    assert "resuming after step 23" in resumed
    finished = run(word_lm, parts)
    assert "per second" not in finished
    assert whole.splitlines()[-2:] == resumed.splitlines()[-2:] == finished.splitlines()[-2:]

    args = word_lm.parse_arguments(WORD_LM.split())
    initial = word_lm.prepare(word_lm.Model(13, args, nnx.Rngs(0)), args, 17)[1]
    states = [checkpoints.restore(tmp_path / name, initial, {}) for name in ("whole", "parts")]
    jax.tree.map(np.testing.assert_array_equal, *states)

    assert "is at step 68, but this run ends at 5" in refusal(word_lm, f"{parts} --steps 5")
    assert "made with seed 0, not 1" in refusal(word_lm, f"{parts} --seed 1")
    assert "made with tie True, not False" in refusal(word_lm, parts.replace("--tie", ""))
    shutil.rmtree(tmp_path / "whole/68/state")
    assert "cannot read the checkpoint" in refusal(word_lm, f"{WORD_LM} --checkpoints whole")
    write_corpus(tmp_path, TEXT.replace("fox", "dog"))
    assert "made with data" in refusal(word_lm, parts)


@pytest.mark.parametrize("tie", ["--tie", ""])
def test_word_lm_on_flax_is_the_same_model(tie):
    batches = corpus.batches(np.arange(80) ** 2 % 13, rows=5, window=6)
    losses = {}
    for flax in "--flax", "":
        args = word_lm.parse_arguments(f"{WORD_LM.replace('--tie', tie)} {flax}".split())
        model = word_lm.Model(13, args, nnx.Rngs(0))
        step, state = word_lm.prepare(model, args, 3)
        lowered = jax.jit(step).lower(state, batches, 0)
        assert ("jaxlstm_" in lowered.as_text()) == (not flax)
        compiled, losses[flax] = lowered.compile(), []
        for index in range(5):
            state, metrics = compiled(state, batches, index)
            losses[flax].append(metrics["loss"])
        nnx.update(model, state.params)
        losses[flax].append(word_lm.total_loss(model, batches))
    np.testing.assert_allclose(losses["--flax"], losses[""], rtol=1e-5)


@pytest.mark.skipif(backends.ON_GPU, reason="needs several devices")
def test_word_lm_on_two_devices(run):
    flags = f"{WORD_LM} --batch 4 --steps 5 --devices"
    one, two = (figure("test perplexity", run(word_lm, f"{flags} {count}")) for count in (1, 2))
    assert two == pytest.approx(one, abs=0.011)  # it is printed to two places


def test_word_lm_learns_its_own_text_in_bfloat16(run):
    output = run(word_lm, "--hidden 16 --layers 1 --steps 40 --eval-tokens 500 --dtype bfloat16")
    assert figure("test perplexity", output) < int(output.split()[0]) / 4
    assert "(on the first 500 of" in output


def test_tagger_learns_with_its_rows_on_every_device(run, monkeypatch):
    trainers, train = [], training.Trainer.train
    monkeypatch.setattr(
        training.Trainer, "train", lambda self, *steps: (trainers.append(self), train(self, *steps))
    )
    output = run(tagger, "--steps 150 --hidden 16 --batch 32 --longest 12 --learning-rate 0.03")
    assert float(re.search(r"accuracy (\S+)%", output)[1]) > 90
    program = trainers[0]._run.as_text()
    assert "all-gather" not in program
    assert ("all-reduce" in program) == (jax.device_count() > 1)


@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
def test_tagger_refuses_a_batch_that_does_not_split():
    assert "--batch 1 is not a multiple of the" in refusal(tagger, "--batch 1")


def test_the_equinox_model_learns_as_it_does_on_equinox_s_own_cell(run):
    flags = "--steps 100 --hidden 32 --length 24 --learning-rate 0.01"
    ours, theirs = run(equinox_classifier, flags), run(equinox_classifier, f"{flags} --equinox")
    assert re.match(r"implementation (simd|cuda)", ours)
    assert figure("validation loss", ours) < 1  # from log(8)
    assert figure("validation loss", ours) == pytest.approx(figure("validation loss", theirs), 0.02)


@pytest.mark.parametrize("cell", backends.sample(["lstm", "gru"], "gru"))
def test_policy_learns_with_every_seed(run, cell):
    output = run(policy, f"--steps 150 --seeds 2 --seed 5 --hidden 16 --corridor 3 --cell {cell}")
    successes = dict(re.findall(r"seed (\d+): success (\S+)%", output))
    assert list(successes) == ["5", "6"]
    assert all(float(success) > 90 for success in successes.values())


def test_policy_replays_what_it_acted_on():
    args = argparse.Namespace(cell="lstm", hidden=8, batch=3, corridor=3, implementation="auto")
    model, keys = policy.Policy(args, nnx.Rngs(0)), jax.random.split(jax.random.key(0), 20)

    @jax.jit
    def logits():
        start = model.rnn.initialize_carry(3), policy.Corridors.begin(keys[0], args)
        middle, _ = model.act(start, keys[1:3], args)
        (carry, _), rollout = model.act(middle, keys[3:], args)
        return model.output(carry[0].h), model.replay(middle[0], rollout)[-1]

    np.testing.assert_allclose(*logits(), atol=1e-6)
