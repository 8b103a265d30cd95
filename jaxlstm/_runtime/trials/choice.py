"""Chooses between `cuda` and `xla` for a case, from a kept verdict, a new trial or the table."""

import logging
import os
import threading
import warnings
from typing import Any, NamedTuple

import jax

from jaxlstm._runtime.trials import cache, machine, process, table
from jaxlstm._runtime.trials.types import Case, Lowering, NoVerdict, Setup, Verdict

# What a program is taken to be for when there is no card, as in `cards.planning_device`.
_ASSUMED_CARD = "NVIDIA H100 80GB HBM3"

_log = logging.getLogger("jaxlstm")


class Finding(NamedTuple):
    """What is known about a case: a verdict if there is one, and the same in words."""

    verdict: Verdict | None
    reason: str

    def implementation(self, mode: str) -> str:
        return "xla" if self.verdict is None else self.verdict.implementation(mode)


def find(case: Case, lowering: Lowering | None = None) -> Finding:
    """Makes a trial if need be. Without `lowering`, the call is to run in this process."""
    devices = machine.devices()
    card = devices[0].device_kind if devices else _ASSUMED_CARD
    if not devices:
        return _from_table(case, card, "there is no GPU here")
    if lowering and lowering.for_export:
        return _from_table(case, card, "the program is being exported")
    if lowering and lowering.backend is not devices[0].client:
        target = lowering.backend.devices()[0].device_kind if lowering.backend else card
        return _from_table(case, target, "the program is for another machine")
    if len({device.device_kind for device in devices}) > 1:
        return Finding(None, "the GPUs here are of several kinds, and a trial speaks for one")
    if jax.process_count() > 1:  # their caches and their timings could differ
        return _from_table(case, card, "every process of a job must compile the same program")
    if _trials_are_on():
        return _TRIALS.find(case, devices[0])
    if verdict := cache.read(machine.setup(devices[0]), case.name):
        return _from_trial(case, card, verdict)
    return _from_table(case, card, "JAXLSTM_TRIALS is 0")


class _Trials:
    """One process's trials. It makes one at a time and none twice, and warns at most once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._findings: dict[str, Finding] = {}
        self._has_warned = False

    def find(self, case: Case, device: Any) -> Finding:
        with self._lock:
            if case.name not in self._findings:
                self._findings[case.name], trouble = _read_or_try(case, device)
                if trouble and not self._has_warned:
                    self._has_warned = True
                    warnings.warn(trouble, RuntimeWarning, stacklevel=2)
            return self._findings[case.name]


_TRIALS = _Trials()


def _read_or_try(case: Case, device: Any) -> tuple[Finding, str | None]:
    """Returns the finding, and what the user should be warned of."""
    setup = machine.setup(device)
    if verdict := cache.read(setup, case.name):
        return _from_trial(case, setup.card, verdict), None
    _log.info("Trying the CUDA kernels on %s", case.name)
    try:
        verdict = process.run(case, setup, device.local_hardware_id)
    except NoVerdict as error:
        reason = f"a trial of [{case.name}] gave no verdict, as {error}"
        advice = "Set JAXLSTM_TRIALS=0 to make no trials."
        return Finding(None, reason), f"jaxlstm is using plain JAX: {reason}. {advice}"
    # If another process has finished the same trial meanwhile, both go by its verdict.
    verdict = cache.read(setup, case.name) or verdict
    finding, trouble = _from_trial(case, setup.card, verdict), _keep(setup, case, verdict)
    if verdict.fault:
        advice = "Please send us the output of `python -m jaxlstm check`."
        trouble = f"jaxlstm is using plain JAX: {finding.reason}. {advice}"
    return finding, trouble


def _keep(setup: Setup, case: Case, verdict: Verdict) -> str | None:
    """Returns what the user should be warned of."""
    try:
        cache.write(setup, case.name, verdict)
    except OSError as error:
        return (
            f"jaxlstm cannot keep the verdicts on its CUDA kernels, so every run will repeat the "
            f"trials ({error}). Set XDG_CACHE_HOME to a folder that it may write to."
        )
    return None


def _from_trial(case: Case, card: str, verdict: Verdict) -> Finding:
    return Finding(verdict, f"in a trial of [{case.name}] on {card}, {verdict}")


def _from_table(case: Case, card: str, why: str) -> Finding:
    start = f"no trial is made, since {why}, and the table of measured results"
    if verdict := table.read(card, case.name):
        return Finding(verdict, f"{start} says of [{case.name}] on {card} that {verdict}")
    return Finding(None, f"{start} lacks [{case.name}] on {card}")


def _trials_are_on() -> bool:
    value = os.environ.get("JAXLSTM_TRIALS") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"JAXLSTM_TRIALS must be 0 or 1, but is {value!r}.")
    return value == "1"
