"""Tables of verdicts, by which exports and jobs of several processes get the CUDA kernels.

As a script, it is one process of such a job, on the emulated GPU.
"""

import concurrent.futures
import json
import os
import socket
import sys
import warnings

import backends
import jax
import pytest
from oracle import assert_close, problem
from processes import python
from test_trials import (
    CALL,
    CHECK,
    EVERY_PASS,
    PROBLEM,
    WIN,
    explain,
    gpu,  # noqa: F401, since pytest uses it for every test
    infer_and_train,
    own_setup,
    use_auto,
)

import jaxlstm
from jaxlstm._check import calls
from jaxlstm._runtime import cache_key
from jaxlstm._runtime.trials import cache, machine, process, table
from jaxlstm._runtime.trials.types import Verdict

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")


@pytest.fixture
def saved(monkeypatch, tmp_path):
    """The path of a table in which the kernels win, which JAXLSTM_TABLE names."""
    path = tmp_path / "table.json"
    table.add(path, own_setup(), {calls.case_for(CALL).name: WIN})
    monkeypatch.setenv("JAXLSTM_TABLE", str(path))
    monkeypatch.setattr(process, "run", pytest.fail)
    return path


@pytest.fixture
def in_a_job(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)


def one_of_two(address, index):
    """Prints the kernels that a sharded gradient ran, once it has checked their numbers."""
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(index), **options)
    p = problem(3, 2 * CALL.rows, 4, CALL.width, precision="highest")
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))

    def sharded(array):
        rows = jax.NamedSharding(mesh, jax.P("rows"))
        return jax.make_array_from_callback(array.shape, rows, lambda part: array[part])

    def gradient(x, carry, cotangents):
        _, pull_back = jax.vjp(lambda w: jaxlstm.lstm(x, w, carry, **p.options), p.weights)
        return pull_back(cotangents)[0]

    args = jax.tree.map(sharded, (p.x, p.carry, p.cotangents))
    compiled = jax.jit(gradient).lower(*args).compile()
    assert_close(compiled(*args), p.expected()[1][1])
    print(json.dumps([backends.targets(compiled.as_text()), cache_key.digest("a call")]))


def test_a_job_of_two_processes_runs_the_kernels_of_a_saved_table(tmp_path):
    cache.write(own_setup(), calls.case_for(CALL).name, WIN)  # as the emulator never would
    path = tmp_path / "table.json"
    assert f"Set JAXLSTM_TABLE={path}" in python("-P", *CHECK, "--save", path).stdout
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(index):
        variables = {"JAXLSTM_TABLE": str(path), "XDG_CACHE_HOME": str(tmp_path / str(index))}
        result = python(__file__, address, index, timeout=300, **variables)
        return json.loads(result.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == second
    assert first[0] == ["cuda_lstm_forward", "cuda_lstm_backward"]


def test_without_a_table_a_job_ignores_the_verdicts_that_another_process_may_lack(in_a_job):
    cache.write(own_setup(), calls.case_for(CALL).name, WIN)
    assert use_auto() == (set(), [])
    assert "the table of measured results lacks" in explain().reason


def test_an_export_goes_by_the_table(saved, monkeypatch):
    def exported():
        function = jax.jit(lambda *args: infer_and_train(*args))
        export = jax.export.export(function, disabled_checks=jaxlstm.export_checks())
        return export(PROBLEM.args, PROBLEM.cotangents)

    program = exported()
    assert set(backends.targets(program.mlir_module())) == EVERY_PASS
    assert_close(program.call(PROBLEM.args, PROBLEM.cotangents), PROBLEM.expected())
    monkeypatch.delenv("JAXLSTM_TABLE")
    assert not backends.targets(exported().mlir_module())


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "other kernels": (
        rewrite(lambda text: text.replace(machine.kernels().encode(), b"0" * 16)),
        "another version of the CUDA kernels",
    ),
    "another card": (
        rewrite(lambda text: text.replace(own_setup().card.encode(), b"NVIDIA T4")),
        "nothing for the card",
    ),
    "cut short": (rewrite(lambda text: text[:-20]), "not JSON"),
    "empty": (rewrite(lambda text: b""), "not JSON"),
    "binary": (rewrite(lambda text: b"\x80\x04\xff\0"), "not JSON"),
    "nested": (rewrite(lambda text: b"[" * 100_000), "not JSON"),
    "huge": (lambda path: os.truncate(path, 1 << 32), "larger than 16 MB"),
    "a list": (rewrite(lambda text: b"[1]"), "does not list cards"),
    "other JSON": (rewrite(lambda text: b'{"rate": 0.1}'), "'rate' lacks the kernels"),
    "NaN": (rewrite(lambda text: text.replace(b": 1.0", b": NaN")), "not a pair of times"),
    "infinity": (rewrite(lambda text: text.replace(b": 2.0", b": Infinity")), "not a pair"),
    "missing": (lambda path: path.unlink(), "No such file"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_table_that_cannot_be_trusted_costs_one_warning(saved, in_a_job, name):
    damage, cause = DAMAGE[name]
    damage(saved)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [explain().implementation for _ in range(3)] == ["xla"] * 3
    (message,) = (str(warning.message) for warning in caught)
    assert all(part in message for part in (str(saved), cause, "check --save"))


def test_a_call_is_right_without_its_damaged_table(saved, in_a_job):
    saved.write_text("{")
    ran, warned = use_auto()
    assert (ran, len(warned)) == (set(), 1)


def test_a_table_that_an_editor_has_saved_is_the_same(saved, in_a_job):
    text = saved.read_text().replace(": 1.0", ": 1").replace("\n", "\r\n")
    saved.write_text(text, "utf-8-sig")
    assert explain().implementation == "cuda"


def test_a_saved_table_adds_to_the_shipped_one_and_overrules_it(saved, monkeypatch, tmp_path):
    name, card, fault = calls.case_for(CALL).name, own_setup().card, Verdict(fault="they crashed")
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped.json")
    table.add(table.SHIPPED, own_setup(), {name: fault, "another case": fault})
    assert [table.read(card, case) for case in (name, "another case")] == [WIN, fault]
    monkeypatch.delenv("JAXLSTM_TABLE")
    assert table.read("another card", name) is None


def test_the_shipped_table_does_not_stand_in_for_a_damaged_one(saved, monkeypatch, tmp_path):
    monkeypatch.setattr(table, "SHIPPED", saved.rename(tmp_path / "shipped.json"))
    with pytest.warns(RuntimeWarning, match="cannot be read"):
        assert table.read(own_setup().card, calls.case_for(CALL).name) is None


def test_the_shipped_table_must_be_of_these_kernels_too(saved, in_a_job, monkeypatch):
    monkeypatch.delenv("JAXLSTM_TABLE")
    monkeypatch.setattr(table, "SHIPPED", saved)
    assert explain().implementation == "cuda"
    monkeypatch.setattr(machine, "kernels", lambda: "newer")
    with pytest.warns(RuntimeWarning, match="another version of the CUDA kernels"):
        assert explain().implementation == "xla"


def test_the_shipped_table_holds_only_what_cards_measured_of_these_kernels():
    for card, entry in table.load(table.SHIPPED).items():
        assert card.startswith("NVIDIA")
        assert entry.kernels == machine.kernels(), "measure it again, or empty it"


def test_saving_drops_only_what_other_kernels_did_on_the_same_card(monkeypatch, tmp_path):
    path, setup = tmp_path / "table.json", own_setup()
    with monkeypatch.context() as older:
        older.setattr(machine, "kernels", lambda: "older")
        table.add(path, setup._replace(card="another"), {"a": WIN})
        table.add(path, setup, {"b": WIN})
    table.add(path, setup._replace(driver="older", build="elsewhere"), {"c": WIN})
    table.add(path, setup, {"d": WIN})
    names = {card: list(entry.verdicts) for card, entry in table.load(path).items()}
    assert names == {"another": ["a"], setup.card: ["c", "d"]}


def test_saving_overwrites_no_other_file(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text('{"rate": 0.1}')
    result = python("-P", *CHECK, "--save", path, check=False)
    assert "is not a table, and would be lost" in result.stderr
    assert (result.returncode, path.read_text()) == (1, '{"rate": 0.1}')


def test_the_key_of_a_sharded_program_covers_what_the_table_says(saved, monkeypatch, tmp_path):
    def key(name, text):
        (tmp_path / name).write_text(text)
        monkeypatch.setenv("JAXLSTM_TABLE", str(tmp_path / name))
        return cache_key.digest("a call")

    first, text = cache_key.digest("a call"), saved.read_text()
    assert key("copy", text) == first
    assert len({first, key("slower", text.replace(": 1.0", ": 3.0")), key("damaged", "{")}) == 3


if __name__ == "__main__":
    one_of_two(*sys.argv[1:])
