"""Trains and exports a step in this process, and serves it from a fresh one."""

import re
import sys

import jax
import pytest
from builds import ROOT
from processes import python

pytest.importorskip("tensorboardX")
sys.path.insert(0, str(ROOT / "examples"))

import export_step
import stream


def test_export_and_stream(tmp_path, capsys):
    path = tmp_path / "step.bin"
    flags = "--hidden 32 --layers 1 --steps 150 --learning-rate 0.01 --streams 3"
    with jax.numpy_dtype_promotion("standard"), jax.default_device(jax.devices("cpu")[0]):
        export_step.main([str(path), *flags.split()])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+)% in", output))
    assert before > 90 and after > before - 1  # a guess would get 12.5
    assert "jaxlstm_simd_gru_int8" in stream.load(path).mlir_module()

    output = python(ROOT / "examples/stream.py", path, "--clips", 50).stdout
    assert float(re.search(r"800 frames of 3 stream\(s\), accuracy ([\d.]+)%", output)[1]) > 85
    median, tail = re.search(r"median (\d+) us, 99th percentile (\d+) us", output).groups()
    assert 0 < int(median) <= int(tail)

    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(SystemExit, match="is not an exported step"):
        stream.main([str(path)])


def test_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot read .*: No such file"):
        stream.main([str(tmp_path / "absent")])
