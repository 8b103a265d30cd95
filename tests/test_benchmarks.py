"""The benchmarks, run as users run them."""

import json
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def run(folder, script, *args):
    command = [sys.executable, ROOT / script, *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=folder)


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
