"""`auto` on a GPU, end to end: real trials in child processes, with the emulator for a card."""

import dataclasses
import os
import re
import subprocess
import sys
import warnings
from unittest import mock

import backends
import emulated_gpu
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, problem
from processes import python

import jaxlstm
from jaxlstm._check import calls, problems
from jaxlstm._check.trial import Trial
from jaxlstm._runtime import cache_key
from jaxlstm._runtime.trials import cache, choice, machine, process
from jaxlstm._runtime.trials.types import MODES, Case, Lowering, NoVerdict, Times, Verdict

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")

PROBLEM = problem(3, 3, 4, 40, precision="highest")
CALL = Case("lstm", "float32", rows=3, width=40, steps=3, traits=("highest",))
CHECK = "-m", "jaxlstm", "check", "--lstm", "3", "3", "40", "--highest"
WIN = Verdict(times=dict.fromkeys(MODES, Times(cuda=1.0, xla=2.0)))
EVERY_PASS = {"cuda_lstm_inference", "cuda_lstm_forward", "cuda_lstm_backward"}


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path, tmp_path_factory):
    """An emulated GPU with no verdicts yet. The children share their compiled programs."""
    variables = emulated_gpu.environment() | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAXLSTM_TRIALS": "",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": os.pathsep.join([str(emulated_gpu.SITE), *sys.path]),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(emulated_gpu.SITE)
    monkeypatch.setattr(choice, "_TRIALS", choice._Trials())
    with emulated_gpu.installed():
        yield


@pytest.fixture
def trials(monkeypatch):
    """Stands in for the child process, where a test is not about that, and records its orders."""
    monkeypatch.setattr(process, "run", mock.Mock(return_value=WIN))
    return process.run


def tried(trials):
    return [call.args[0] for call in trials.call_args_list]


def own_setup():
    return machine.setup(jax.devices()[0])


def start_again():
    """Forgets what a new process would not know."""
    choice._TRIALS = choice._Trials()


def kernels(function, *args):
    return set(backends.targets(jax.jit(lambda *args: function(*args)).lower(*args).as_text()))


def infer_and_train(args, cotangents, implementation="auto"):
    def layer(*args):
        return jaxlstm.lstm(*args, **PROBLEM.options, implementation=implementation)

    return layer(*args), jax.vjp(layer, *args)[1](cotangents)


def use_auto():
    """Checks the numbers of `auto`, and returns the kernels that it ran and its warnings."""
    args = PROBLEM.args, PROBLEM.cotangents
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = jax.jit(lambda *args: infer_and_train(*args)).lower(*args)
    text = lowered.as_text()
    if text not in backends.compiled_programs:
        backends.compiled_programs[text] = lowered.compile()
    assert_close(backends.compiled_programs[text](*args), PROBLEM.expected())
    return set(backends.targets(text)), [str(warning.message) for warning in caught]


def explain():
    return jaxlstm.explain(PROBLEM.x, PROBLEM.weights, **PROBLEM.options)


def test_kernels_that_win_are_taken_and_a_later_run_makes_no_trial(monkeypatch):
    monkeypatch.setenv("TRIAL_FAULT", "slow-xla")
    assert use_auto() == (EVERY_PASS, [])
    first = explain()
    assert first.implementation == "cuda"
    assert len(re.findall(r"[\d.]+ ms against [\d.]+ ms", first.reason)) == 2
    start_again()
    monkeypatch.setattr(process, "run", pytest.fail)
    assert use_auto() == (EVERY_PASS, [])
    assert explain() == first


@pytest.mark.parametrize(
    ("variable", "fault", "message"),
    [
        ("EMULATOR_FAULT", "barrier", r"\w+ was wrong in inference"),
        ("EMULATOR_FAULT", "overrun", "they crashed .*a write outside shared memory"),
        ("TRIAL_FAULT", "segfault", r"they crashed \(Segmentation fault"),
        ("TRIAL_FAULT", "hang", "they did not finish in 2 s"),
    ],
)
def test_faulty_kernels_cost_one_warning(monkeypatch, variable, fault, message):
    monkeypatch.setenv(variable, fault)
    if fault == "hang":
        monkeypatch.setattr(process, "KERNEL_SECONDS", 2)
    ran, (warning,) = use_auto()
    assert not ran
    assert re.search(message, warning)
    start_again()
    monkeypatch.setattr(process, "run", pytest.fail)
    assert use_auto() == (set(), [])
    assert re.search(message, explain().reason)
    assert kernels(lambda: infer_and_train(PROBLEM.args, PROBLEM.cotangents, "cuda")) == EVERY_PASS


def test_two_processes_check_slow_kernels_at_once(monkeypatch):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = [subprocess.Popen([sys.executable, "-P", *CHECK], **options) for _ in range(2)]
    reports = [child.communicate()[0] for child in children]
    assert [child.returncode for child in children] == [0, 0], reports
    for report in reports:
        assert f"build {own_setup().build}" in report
        assert re.search("trial, the kernels agreed with xla.*training, .* runs on xla", report)
    assert len(list(cache.folder(own_setup()).iterdir())) == 1
    monkeypatch.setattr(process, "run", pytest.fail)
    assert use_auto() == (set(), [])
    assert "agreed with xla" in explain().reason


def test_check_reports_a_fault_that_an_earlier_run_met():
    cache.write(own_setup(), calls.case_for(CALL).name, WIN)
    cache.write(own_setup(), "another case", Verdict(fault="they crashed"))
    result = python("-P", *CHECK, "--softmax", 2, 3, check=False)
    assert result.returncode == 1
    assert "took 1 ms against 2 ms in inference" in result.stdout
    assert "another case\n  In an earlier trial, the kernels failed" in result.stdout
    assert "without a trial, as 6 elements are too few" in result.stdout


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (sys, "executable", "/no/such/python", "could not start"),
        (sys, "executable", "", "no Python interpreter"),
        (process, "TOTAL_SECONDS", 0.05, "took more than 0.05 s"),
        (machine, "_digest", lambda _: "stale", "before the kernels ran .*build='stale'"),
    ],
    ids=["missing", "embedded", "timeout", "another build"],
)
def test_a_trial_that_cannot_be_made_leaves_no_verdict(monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    ran, (warning,) = use_auto()
    assert not ran
    assert re.search(message, warning)
    assert not cache.read_all(own_setup())


def test_a_launch_without_memory_is_not_kept_as_a_crash(monkeypatch):
    monkeypatch.setenv("EMULATOR_FAULT", "memory")
    ran, (warning,) = use_auto()
    assert not ran
    assert re.search("too little free memory.*RESOURCE_EXHAUSTED", warning)
    assert not cache.read_all(own_setup())


@pytest.mark.parametrize(
    "error",
    [
        "",  # the system killed it
        "JaxRuntimeError: INTERNAL: " + "Failed to launch. " * 20 + "CUDA_ERROR_OUT_OF_MEMORY",
        "JaxRuntimeError: INTERNAL: CUBLAS_STATUS_ALLOC_FAILED",
        "MemoryError:",
    ],
    ids=["killed", "CUDA", "cuBLAS", "host"],
)
def test_the_kernels_are_not_blamed_for_a_lack_of_memory(monkeypatch, error):
    output = f"{process.KERNELS_START}\n{process.ERROR}{error}\n".encode()
    child = subprocess.CompletedProcess([], 1 if error else -9, output, b"")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: child)
    with pytest.raises(NoVerdict, match=r"stopped from outside|too little free memory"):
        process.run(CALL, own_setup(), 0)


def test_a_process_warns_once_and_gives_up_on_trials_that_keep_failing(trials):
    trials.side_effect = NoVerdict("the card is busy")
    with pytest.warns(RuntimeWarning, match="the card is busy") as caught:
        findings = [choice.find(dataclasses.replace(CALL, rows=2**n)) for n in range(6)]
    assert {finding.implementation("training") for finding in findings} == {"xla"}
    assert (len(caught), trials.call_count) == (1, 3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"\xff\xfe\0",
        lambda text: b"[1]",
        lambda text: text.replace(b"1.0", b"NaN"),
        lambda text: text.replace(b"lstm", b"gru"),
    ],
    ids=["cut short", "binary", "other JSON", "NaN", "another case"],
)
def test_a_damaged_verdict_is_replaced(trials, damage):
    explain()
    (path,) = cache.folder(own_setup()).iterdir()
    intact = path.read_bytes()
    path.write_bytes(damage(intact))
    start_again()
    assert use_auto() == (EVERY_PASS, [])
    assert (trials.call_count, path.read_bytes()) == (2, intact)


def test_a_cache_that_cannot_be_written_costs_one_warning(trials, tmp_path):
    (tmp_path / "jaxlstm").touch()  # which stops root too, as a folder's permissions would not
    ran, (warning,) = use_auto()
    assert ran == EVERY_PASS
    assert "XDG_CACHE_HOME" in warning
    assert use_auto() == (EVERY_PASS, [])
    assert trials.call_count == 1


@pytest.mark.parametrize("ours", [WIN, Verdict(fault="they crashed")], ids=["win", "fault"])
def test_the_first_verdict_to_be_written_stands_unless_a_fault_follows(trials, ours):
    theirs = Verdict(times=dict.fromkeys(MODES, Times(cuda=2.0, xla=1.0)))
    trials.side_effect = lambda case, setup, _: cache.write(setup, case.name, theirs) or ours
    verdict = choice.make_trial(CALL, jax.devices()[0]).verdict
    assert verdict == cache.read(own_setup(), CALL.name) == (ours if ours.fault else theirs)
    assert choice.make_trial(CALL, jax.devices()[0], overrule=True).verdict == ours


@pytest.mark.parametrize("field", ["card", "driver", "build", "jaxlib"])
def test_a_verdict_holds_for_one_setup(field):
    cache.write(own_setup(), CALL.name, WIN)
    assert cache.read(own_setup(), CALL.name) == WIN
    assert cache.read(own_setup()._replace(**{field: "another"}), CALL.name) is None


def test_inference_and_training_each_need_a_win_of_a_tenth(trials):
    trials.return_value = Verdict(times={"inference": Times(0.91, 1), "training": Times(0.89, 1)})
    assert use_auto() == (EVERY_PASS - {"cuda_lstm_inference"}, [])


def test_the_variable_turns_trials_off(trials, monkeypatch):
    monkeypatch.setenv("JAXLSTM_TRIALS", "0")
    assert use_auto() == (set(), [])
    assert "JAXLSTM_TRIALS is 0" in explain().reason
    cache.write(own_setup(), calls.case_for(CALL).name, WIN)
    assert use_auto() == (EVERY_PASS, [])
    assert not trials.called
    monkeypatch.setenv("JAXLSTM_TRIALS", "no")
    with pytest.raises(ValueError, match="JAXLSTM_TRIALS must be 0 or 1"):
        explain()


def test_compiling_for_a_card_that_is_not_here_makes_no_trial(trials, monkeypatch):
    topology = mock.Mock(**{"devices.return_value": [mock.Mock(device_kind="Card X")]})
    finding = choice.find(CALL, Lowering(topology, for_export=False))
    assert re.search("another machine.* lacks .* on Card X", finding.reason)
    topology.devices()[0].device_kind = ""  # as in one that is made from a target's properties
    assert "on an unnamed card" in choice.find(CALL, Lowering(topology, for_export=False)).reason
    monkeypatch.setattr(machine, "devices", list)
    assert "there is no GPU here" in explain().reason
    assert not trials.called


def test_rules_come_before_trials(trials):
    assert not kernels(jaxlstm.lstm, PROBLEM.x[:, :1], PROBLEM.weights)
    assert not kernels(jaxlstm.lstm, PROBLEM.x[:0], PROBLEM.weights)
    assert not kernels(jaxlstm.softmax, np.zeros((64, 1000), np.float32))
    assert not trials.called


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (Case("lstm", "bfloat16", 64, 512, 128), (32, 1, 64)),
        (Case("lstm", "bfloat16", 1024, 256, 128, models=8), (32, 2, 1024)),
        (Case("gru", "bfloat16", 8192, 256, 128), (32, 1, 2048)),
        (Case("lstm", "bfloat16", 8, 1024, 20, models=100), (8, 8, 8)),  # for the weights' sake
    ],
    ids=["whole", "seeds", "rows", "ensemble"],
)
def test_a_trial_cuts_models_and_rows_and_not_steps(call, expected):
    case = calls.case_for(call)
    assert (case.steps, case.models, case.rows) == expected


@pytest.mark.parametrize(
    ("dtype", "batch", "units", "is_tried"),
    [
        ("bfloat16", 4096, 1024, False),  # the kernel would take 128 launches
        ("float32", 8192, 512, False),  # likewise, and a trial of fewer rows would flatter it
        ("bfloat16", 256, 1024, True),  # the model's margin is too small to go by
        ("bfloat16", 4096, 256, True),
    ],
)
@pytest.mark.every_combination
def test_the_model_spares_a_trial_that_the_kernel_would_lose(trials, dtype, batch, units, is_tried):
    x, kernel = (jax.ShapeDtypeStruct(s, dtype) for s in [(batch, 128, units), (units, 4 * units)])
    explanation = jaxlstm.explain(x, jaxlstm.LSTMWeights(kernel, kernel), precision="default")
    assert trials.called == is_tried
    assert str(explanation).startswith("cuda: in a trial" if is_tried else "xla: by a model")


def test_the_kernels_race_the_lean_loop():
    function, *args = problems.make(Case("lstm", "float32", 2, 8, 8), np.random.default_rng(0))
    lowered = jax.jit(lambda *args: function("xla", *args)).lower(*args)
    assert "vmap(lean_loop)" in lowered.as_text(debug_info=True)
    assert not backends.targets(lowered.as_text())


def test_the_key_of_a_sharded_program_covers_the_verdicts(monkeypatch):
    def key():
        start_again()
        return cache_key.digest("a call")

    keys = [key()]
    for verdict in WIN, Verdict(fault="they crashed"):
        cache.write(own_setup(), CALL.name, verdict)
        keys.append(key())
    monkeypatch.setenv("JAXLSTM_TRIALS", "0")
    assert len({*keys, key()}) == 4
    monkeypatch.setattr(jax, "process_count", lambda: 2)  # whose folders may differ
    in_a_job = key()
    cache.write(own_setup(), "another case", WIN)
    assert key() == in_a_job


def test_a_trial_is_of_one_devices_rows(trials):
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    p = problem(3, 12, 4, 40, precision="highest")
    x = jax.device_put(p.x, jax.NamedSharding(mesh, jax.P("rows")))
    compiled = jax.jit(lambda x: jaxlstm.lstm(x, *p.args[1:], **p.options)).lower(x).compile()
    assert backends.targets(compiled.as_text()) == ["cuda_lstm_inference"]
    assert_close(compiled(x), p.expected()[0])
    assert tried(trials) == [calls.case_for(CALL)]


def test_check_names_the_cases_that_calls_meet(trials):
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.bfloat16)

    def both_ways(x, weights):
        def one(weights, reverse):
            return jaxlstm.gru(x, weights, seq_lengths=jnp.arange(20), reverse=reverse)

        return jax.vmap(one)(weights, jnp.array([False, True]))

    kernels(both_ways, shape(20, 99, 7), jaxlstm.GRUWeights(shape(2, 7, 900), shape(2, 300, 900)))
    kernels(lambda x: jaxlstm.log_softmax(x, where=x > 0), shape(50, 1000, 4096))
    kernels(lambda x: jaxlstm.cross_entropy(x, jnp.zeros(512, int)), shape(512, 50_257))
    assert tried(trials) == [
        calls.case_for(Case("gru", "bfloat16", 20, 300, steps=99, models=2, traits=("masked",))),
        calls.case_for(Case("log_softmax", "bfloat16", 50_000, 4096, traits=("masked",))),
        calls.case_for(Case("cross_entropy", "bfloat16", 512, 50_257)),
    ]
    assert [case.name.partition(" kernel")[0] for case in tried(trials)] == [
        "gru bfloat16 masked width<=384 unaligned rows<=32 models<=2 steps>=32",
        "log_softmax bfloat16 masked width<=4096 rows<=8192",
        "cross_entropy bfloat16 width<=65536 unaligned rows<=512",
    ]


CASES = [
    Case("gru", "bfloat16", 3, 19, 8, models=2, traits=("masked",), kernel="cluster"),
    Case("log_softmax", "float16", 3, 50, columns=2, traits=("masked", "scaled", "to=float32")),
    Case("cross_entropy", "float32", 5, 70, traits=("smoothed",)),
    Case("softmax", "bfloat16", 5, 3000),
    Case("lstm", "float32", 9, 37, 32, kernel="cooperative"),
    Case("lstm_general", "float16", 3, 19, 8, traits=("peepholes",), kernel="block"),
    Case("gru_general", "float32", 3, 19, 2, traits=("highest",), kernel="step"),
]


@pytest.mark.parametrize("case", backends.sample(CASES, *CASES[:3]), ids=lambda case: case.name)
def test_kernels_that_are_right_pass(case):
    verdict = Trial(case).judge()
    assert verdict.fault is None
    assert Verdict.from_json(verdict.to_json()) == verdict


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_one_bad_entry_of_a_gradient_is_a_fault(monkeypatch, error):
    real = jax.ffi.ffi_call

    def ffi_call(target, *types, **options):
        call = real(target, *types, **options)

        def spoilt(*args, **attributes):
            results = call(*args, **attributes)
            return jax.tree.map(lambda array: array.at[(0,) * array.ndim].add(error), results)

        return spoilt if "backward" in target else call

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    fault = Trial(Case("cross_entropy", "float32", 5, 70)).judge().fault
    assert fault.startswith("the gradient of logits was wrong in training")
