"""The benchmarks, run as users run them, and the tables that they write into the manual."""

import argparse
import importlib
import json
import re
import shutil
import sys

import layouts
import numpy as np
import pytest
import report
import timing
from backends import stress_only
from builds import ROOT
from processes import python

SCRIPTS = re.search(r"^BENCHMARKS := (.*)", (ROOT / "Makefile").read_text(), re.M)[1].split()


@pytest.fixture
def root(tmp_path):
    """A copy of the pages, with every table emptied."""
    (tmp_path / "docs").mkdir()
    for page in report.pages(ROOT):
        shutil.copy(page, tmp_path / page.relative_to(ROOT))
    for name, _ in regions(tmp_path):
        report.write_region(tmp_path, name, "")
    return tmp_path


def regions(root):
    texts = (page.read_text("utf-8") for page in report.pages(root))
    return [(match[1], match[0]) for text in texts for match in report.REGION.finditer(text)]


def written(root):
    return {name: text for name, text in regions(root) if "|" in text}


def run(script, root, *args):
    return python(ROOT / f"benchmarks/{script}.py", *args, "--quick", "--write", "--root", root)


def row(size, ours, peer, megabytes=100, against="plain JAX"):
    seconds, memory = (
        {"ours": [ours] * 2, against: [peer] * 2},
        {"ours": megabytes << 20, against: 100 << 20},
    )
    return timing.Row("work", {"H": size}, seconds, memory)


def test_each_table_has_one_place_in_the_pages_and_each_part_has_a_table():
    modules = {script: importlib.import_module(script) for script in SCRIPTS}
    tables = [(script, *item) for script in SCRIPTS for item in modules[script].TABLES.items()]
    assert sorted(name for name, _ in regions(ROOT)) == sorted(name for _, name, _ in tables)
    marks = "".join(page.read_text("utf-8") for page in report.pages(ROOT)).count("<!-- benchmark")
    assert marks == len(tables)
    shown = {p if "/" in p else f"{script}/{p}" for script, _, table in tables for p in table.parts}
    assert shown == {f"{script}/{part}" for script in SCRIPTS for part in modules[script].PARTS}


def test_a_line_is_bold_if_it_breaks_the_promise_and_names_the_sizes():
    kept = [row(1, 1.09, 1), row(2, 1, 4, megabytes=120)]
    assert layouts.summary(kept, "plain JAX") == {
        "Mean speed-up": "1.92x",
        "Range": "0.92x to 4.0x",
        "Memory": "1.00 to 1.20",
        "Weakest at": "H = 1",
    }
    broken = [*kept, row(3, 1.11, 1), row(4, 1, 4, megabytes=121)]
    assert layouts.summary(broken, "plain JAX")["Weakest at"] == "**H = 3; H = 4**"
    assert layouts.speed_ups([row(1, 2, 1, against="PyTorch")], "PyTorch") == "0.50x"


@pytest.mark.parametrize("wrong", [np.nan, 1.01])
def test_a_wrong_result_is_not_timed(wrong):
    functions = {"ours": lambda x: (x, x * wrong), "peer": lambda x: (x, x)}
    with pytest.raises(ArithmeticError, match="is off by"):
        timing.compare("work", {}, functions, [np.ones(3, np.float32)], 2, 1e-3)


@pytest.fixture
def main(monkeypatch):
    def main(parts, *args):
        monkeypatch.setattr(sys, "argv", ["script.py", *map(str, args)])
        parser, tables = (
            argparse.ArgumentParser(),
            {n: report.Table([n], layouts.each_row) for n in parts},
        )
        parser.add_argument("--size", default="usual")
        report.main(parser, parts, tables)

    return main


def test_a_failed_part_costs_only_its_own_table(main, root):
    parts = {"steps": lambda _: [row(1, 1, 2)], "softmax": lambda _: [row(1, 1, 3)]}
    main(parts, "--root", root)
    assert not written(root) and not (root / "runs").exists()
    main(parts, "--root", root, "--write")
    with pytest.raises(SystemExit, match="the part script/steps failed"):
        main(
            {"steps": lambda _: 1 / 0, "softmax": lambda _: [row(1, 1, 5)]},
            "--root",
            root,
            "--write",
        )
    assert "| 5.0x |" in written(root)["softmax"]
    assert [path.name for path in root.glob("runs/benchmarks/*/*")] == ["softmax.json"]


def test_kept_times_give_the_same_table_without_timing(main, root):
    main({"steps": lambda _: [row(1, 1, 2)]}, "--root", root, "--write")
    first = written(root)
    report.write_region(root, "steps", "")
    main({"steps": lambda _: 1 / 0}, "--root", root, "--write", "--saved")
    assert written(root) == first
    assert timing.machine() in first["steps"]


@pytest.mark.parametrize("flags", [["--quick"], ["--size", "other"]], ids=str)
def test_the_manual_takes_only_the_usual_work(main, flags, capsys):
    with pytest.raises(SystemExit):
        main({}, "--write", *flags)
    assert "give --write another --root" in capsys.readouterr().err


def test_a_table_never_mixes_machines():
    results = [report.Result(machine, {}, []) for machine in ("one", "another")]
    with pytest.raises(ValueError, match="different machines"):
        report.caption("script", results, "")


def test_lstm(root):
    run("lstm", root, "training", "inference")
    tables = written(root)
    assert set(tables) == {"lstm-training", "lstm-inference"}
    assert (
        "| Of the peak | Against `lax.scan` | Against Flax | Against PyTorch |"
        in tables["lstm-training"]
    )
    assert "\n| 3 | 2 | 5 | 7 | " in tables["lstm-inference"]
    (saved,) = json.loads((root / "runs/benchmarks/lstm/inference.json").read_text())["rows"]
    assert list(saved["seconds"]) == ["auto", "`lax.scan`", "Flax", "PyTorch", "ONNX Runtime"]


def test_idioms():
    output = python(ROOT / "benchmarks/idioms.py", "grad_of_vmap", "inner_axes", "--quick").stdout
    assert "with shared weights | T = 3, B = 2, D = 9, H = 7 | jaxlstm: " in output
    assert "with its gradient | rows = 1, V = 40, columns = 9 | jaxlstm: " in output


@stress_only
def test_the_whole_run_fills_every_table(root):
    for script in SCRIPTS:
        run(script, root)
    assert set(written(root)) == {name for name, _ in regions(root)}
    assert (root / "docs/lstm.png").read_bytes().startswith(b"\x89PNG")


@stress_only
def test_a_tied_output_layer():
    assert (
        "Against PyTorch" in python(ROOT / "benchmarks/output_layer.py", "--tied", "--quick").stdout
    )


@stress_only
def test_int8_accuracy():
    output = python(ROOT / "benchmarks/int8_accuracy.py", "--steps", 20).stdout
    assert output.count("validation loss") == 3
    assert output.count("in ONNX Runtime") == 5
