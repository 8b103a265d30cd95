"""The example and the benchmark, run as users run them."""

import json
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
TEXT = "Zoë's café sells 日本茶.\nThe quick brown fox jumps over it.\n" * 40


def run(folder, script, *args):
    command = [sys.executable, ROOT / script, *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=folder)


def char_lm(folder, *args):
    pytest.importorskip("tensorboardX")
    return run(folder, "examples/char_lm.py", "--hidden", 32, "--window", 16, "--batch", 8, *args)


def test_char_lm_learns_and_ignores_how_the_file_was_saved(tmp_path):
    outputs = []
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"):
        (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
        result = char_lm(tmp_path, "--data", "text", "--steps", 155, "--learning-rate", 0.02)
        assert result.returncode == 0, result.stderr
        outputs.append(re.sub(r"\d+ characters per second", "SPEED", result.stdout))
    assert outputs[0] == outputs[1]
    assert re.match(r"implementation (simd|cuda).*\nSPEED\n", outputs[0])
    assert float(re.search(r"validation loss (\S+)", outputs[0])[1]) < 0.3
    assert "日本茶" in outputs[0]
    events = next((tmp_path / "runs/char_lm").iterdir()).read_bytes()
    assert b"train/loss" in events
    assert b"validation/loss" in events


def test_char_lm_has_its_own_text(tmp_path):
    assert "validation loss" in char_lm(tmp_path, "--steps", 1).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "has 0 characters"), (TEXT.encode("utf-16"), "not UTF-8")],
    ids=["missing", "empty", "utf-16"],
)
def test_char_lm_refuses_a_bad_file_in_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = char_lm(tmp_path, "--data", "text")
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_softmax_benchmark(tmp_path):
    args = "--shape", 3, 50, "--dtype", "bfloat16", "--rounds", 2
    result = run(tmp_path, "benchmarks/softmax.py", *args)
    assert result.returncode == 0, result.stderr
    assert "| cross_entropy | bfloat16 | 3 x 50 |" in result.stdout
    assert "times the logits" in result.stdout


def test_benchmark(tmp_path):
    pytest.importorskip("matplotlib")
    result = run(
        tmp_path, "benchmarks/lstm.py", "--shape", 3, 2, 5, 7, "--rounds", 2, "--output", "."
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("auto against the faster of lax.scan and Flax") == 2
    inference, training = json.loads((tmp_path / "lstm.json").read_text())["results"]
    assert {"auto", "xla", "lax.scan", "Flax"} <= set(inference["times"]) & set(training["times"])
    assert (tmp_path / "lstm.png").read_bytes().startswith(b"\x89PNG")
