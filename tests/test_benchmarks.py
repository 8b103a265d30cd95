"""The benchmarks, run as users run them."""

import json

import pytest
from backends import sample, stress_only
from builds import ROOT
from processes import python

PEERS = "lax.scan", "Flax", "PyTorch", "ONNX Runtime"
OTHER_CELLS = [("gru", "Flax and PyTorch"), ("projected", "xla and PyTorch")]


def run(script, *args):
    return python(ROOT / "benchmarks" / script, *args, "--rounds", 2).stdout


@stress_only
def test_softmax():
    output = run("softmax.py", "--shape", 3, 50, "--dtype", "bfloat16")
    assert "| cross_entropy | bfloat16 | 3 x 50 |" in output


@stress_only
@pytest.mark.parametrize("flags", [(), ("--reduction", "none", "--tied")], ids=str)
def test_output_layer(flags):
    assert "Against PyTorch" in run("output_layer.py", "--shape", 30, 5, 70, *flags)


@stress_only
@pytest.mark.parametrize("work", ["small", "tagger", "ppo"])
def test_steps(work):
    output = run("steps.py", "--work", work)
    assert "| against Flax | against PyTorch |" in output
    assert f"| {work} |" in output


def test_lstm(tmp_path):
    pytest.importorskip("matplotlib")
    output = run("lstm.py", "--shape", 3, 2, 5, 7, "--only", *PEERS, "--output", tmp_path)
    assert output.count("auto against the faster of lax.scan and Flax") == 2
    inference, training = json.loads((tmp_path / "lstm.json").read_text())["results"]
    assert set(inference["times"]) == {"auto", *PEERS} == {*training["times"], "ONNX Runtime"}
    assert (tmp_path / "lstm.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("cell", "peers"), sample(OTHER_CELLS, OTHER_CELLS[0]))
def test_other_cells(tmp_path, cell, peers):
    flags = "--cell", cell, "--mode", "training", "--only", *peers.split(" and ")
    output = run("lstm.py", *flags, "--shape", 3, 2, 5, 7, "--output", tmp_path)
    assert f"auto against the faster of {peers}" in output


@stress_only
def test_lstm_cases():
    output = run("lstm_cases.py", "--shape", 3, 2, 5, 7, "--case", "ragged", "mapped")
    assert output.count("| 3, 2, 5, 7 |") == 4


@stress_only
def test_libraries():
    assert run("libraries.py", "--shape", 3, 2, 5, 7).count("| training |") == 3


def test_idioms():
    groups = "--group", "grad_of_vmap", "inner_axes"
    output = run("idioms.py", *groups, "--shape", 3, 2, 5, 7, "--rows", 40, 9)
    assert "| grad(vmap) | 3, 2, 5, 7 |" in output
    assert "| log_softmax on axis 0, with gradient | 40, 9 |" in output


@stress_only
def test_serving():
    assert run("serving.py", "--shape", 3, 2, 20, 24).count("geometric mean") == 18


@stress_only
def test_loops():
    output = run("loops.py", "--shape", 3, 2, 32)
    assert output.count("The geometric mean is") == 4
    assert "| lorenz 100x4096 | left to XLA | left to XLA |" in output


@stress_only
def test_int8_accuracy():
    output = python(ROOT / "benchmarks/int8_accuracy.py", "--steps", 20).stdout
    assert output.count("validation loss") == 3
    assert output.count("in ONNX Runtime") == 5
