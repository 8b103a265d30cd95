"""The example that trains a model on whole clips, and serves it one frame at a time."""

import re
import sys

import jax
import pytest
from builds import ROOT

pytest.importorskip("tensorboardX")
sys.path.insert(0, str(ROOT / "examples"))

import stream


def test_it_learns_and_streams(capsys, lenient):
    flags = "--width 64 --steps 100 --streams 3 --clips 50 --int8"
    with jax.default_device(jax.devices("cpu")[0]):
        stream.main(flags.split())
    output = capsys.readouterr().out
    accuracy = re.search(r"400 frames of 3 stream\(s\), accuracy ([\d.]+)%", output)[1]
    assert float(accuracy) > 85  # a guess would get 12.5
    median, tail = re.search(r"median ([\d.]+) us, 99th percentile ([\d.]+) us", output).groups()
    assert 0 < float(median) <= float(tail)
