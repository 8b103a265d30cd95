"""What a type checker makes of users' programs, after a plain `import jaxlstm`."""

import pathlib
import re
import subprocess
import sys
import typing

import pytest

import jaxlstm
from jaxlstm._runtime import extension

ROOT = pathlib.Path(__file__).parents[1]
PROGRAM = ROOT / "tests" / "typed_program.py"


def test_mypy_knows_the_results_and_finds_each_mistake():
    pytest.importorskip("mypy")
    # From the root, so that mypy reuses what `make lint` has cached about JAX and Flax.
    command = [sys.executable, "-m", "mypy", str(PROGRAM)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = re.findall(r"^(.+?):(\d+): error: .*\[([a-z-]+)\]$", report.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.read_text("utf-8").splitlines(), 1)
    expected = {
        (PROGRAM.name, str(number), line.rpartition("# error: ")[2])
        for number, line in lines
        if "  # error: " in line
    }
    errors = {(pathlib.Path(path).name, number, code) for path, number, code in found}
    assert errors == expected, report.stdout + report.stderr


def test_the_type_of_implementation_has_every_name():
    assert set(typing.get_args(jaxlstm.Implementation)) == {"auto", "xla", *extension.PLATFORMS}
