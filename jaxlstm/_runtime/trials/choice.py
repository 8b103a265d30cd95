"""Chooses between `cuda` and `xla` for a case, from a kept verdict, a new trial or the table."""

import logging
import os
import threading
import warnings
from typing import NamedTuple

import jax

from jaxlstm._runtime import extension
from jaxlstm._runtime.trials import cache, machine, process, table
from jaxlstm._runtime.trials.types import MODES, Case, Lowering, NoVerdict, Setup, Verdict

# What a program is taken to be for when there is no card, as in `cards.planning_device`.
_ASSUMED_CARD = "NVIDIA H100 80GB HBM3"

# After this many trials without a verdict, a process stops waiting for more of them.
_MOST_FAILURES = 3

_log = logging.getLogger("jaxlstm")


class Finding(NamedTuple):
    """What is known about a case.

    Attributes:
        verdict: None if nothing is.
        reason: The verdict and its source in words, or why there is none.
        trouble: What the user should be warned of.
    """

    verdict: Verdict | None
    reason: str
    trouble: str | None = None

    def implementation(self, mode: str) -> str:
        return "xla" if self.verdict is None else self.verdict.implementation(mode)


def find(case: Case, lowering: Lowering | None = None) -> Finding:
    """Makes a trial if need be. Without `lowering`, the call is to run in this process."""
    devices = machine.devices()
    card = devices[0].device_kind if devices else _ASSUMED_CARD
    if lowering and lowering.for_export:
        return _from_table(case, card, "the program is being exported")
    if lowering and (absent := machine.absent_card(lowering.backend)):
        return _from_table(case, absent, "the program is for another machine")
    if not devices:
        return _from_table(case, card, "there is no GPU here")
    if jax.process_count() > 1:  # their caches and their timings could differ
        kinds = sorted({device.device_kind for device in devices[0].client.devices()})
        why = "every process of a job must compile the same program"
        return _from_table(case, " and ".join(kinds), why)
    if len({device.device_kind for device in devices}) > 1:
        return Finding(None, "the GPUs here are of several kinds, and a trial speaks for one")
    if _trials_are_on():
        return _TRIALS.find(case, devices[0])
    return kept(case, devices[0]) or _from_table(case, card, "JAXLSTM_TRIALS is 0")


def grounds() -> object:
    """All that `find` goes by besides the case and the code, for the key of a compiled program.

    Its `repr` is the same in every process of a job.
    """
    devices = machine.devices()
    if not devices or extension.load("cuda").module is None or jax.process_count() > 1:
        return table.contents()
    return table.contents(), _trials_are_on(), _TRIALS.earlier_choices(devices[0])


def kept(case: Case, device: jax.Device) -> Finding | None:
    """The verdict of an earlier trial, if there is one on disk."""
    setup = machine.setup(device)
    verdict = cache.read(setup, case.name)
    return None if verdict is None else _from_trial(case, setup, verdict)


def make_trial(case: Case, device: jax.Device, overrule: bool = False) -> Finding:
    """Makes a trial, and keeps its verdict on disk.

    If another process has finished the same trial meanwhile, both go by that one's verdict, unless
    this one found a fault or is to `overrule` it.
    """
    setup = machine.setup(device)
    _log.info("Trying the CUDA kernels on [%s].", case.name)
    try:
        verdict = process.run(case, setup, device.local_hardware_id)
    except NoVerdict as error:
        reason = f"a trial of [{case.name}] gave no verdict, as {error}"
        advice = "Set JAXLSTM_TRIALS=0 to make no trials."
        return Finding(None, reason, f"jaxlstm is using plain JAX: {reason}. {advice}")
    if verdict.fault is None and not overrule and (earlier := kept(case, device)):
        return earlier
    trouble = None
    try:
        cache.write(setup, case.name, verdict)
    except OSError as error:
        trouble = (
            f"jaxlstm cannot keep the verdicts on its CUDA kernels, so every run will repeat the "
            f"trials ({error}). Set XDG_CACHE_HOME to a folder that it may write to."
        )
    finding = _from_trial(case, setup, verdict)
    if verdict.fault is not None:
        advice = "Please send us the output of `python -m jaxlstm check`."
        trouble = f"jaxlstm is using plain JAX: {finding.reason}. {advice}"
    return finding._replace(trouble=trouble)


class _Trials:
    """One process's trials. It makes one at a time and none twice, and warns at most once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._findings: dict[str, Finding] = {}
        self._has_warned = False
        self._earlier_choices: list[tuple[str, ...]] | None = None

    def earlier_choices(self, device: jax.Device) -> list[tuple[str, ...]]:
        """What the verdicts on disk say. They are read once, so that a process keeps one key."""
        if self._earlier_choices is None:
            verdicts = sorted(cache.read_all(machine.setup(device)).items())
            self._earlier_choices = [(name, *map(v.implementation, MODES)) for name, v in verdicts]
        return self._earlier_choices

    def find(self, case: Case, device: jax.Device) -> Finding:
        with self._lock:
            if case.name not in self._findings:
                finding = kept(case, device) or self._try(case, device)
                self._findings[case.name] = finding
                _log.info("For `auto`: %s.", finding.reason)
                if finding.trouble and not self._has_warned:
                    self._has_warned = True
                    warnings.warn(finding.trouble, RuntimeWarning, stacklevel=2)
            return self._findings[case.name]

    def _try(self, case: Case, device: jax.Device) -> Finding:
        if sum(finding.verdict is None for finding in self._findings.values()) >= _MOST_FAILURES:
            return Finding(None, f"no trial is made, since {_MOST_FAILURES} have given no verdict")
        return make_trial(case, device)


_TRIALS = _Trials()


def _from_trial(case: Case, setup: Setup, verdict: Verdict) -> Finding:
    return Finding(verdict, f"in a trial of [{case.name}] on {setup.card}, {verdict}")


def _from_table(case: Case, card: str, why: str) -> Finding:
    verdict = table.read(card, case.name)
    known = f"[{case.name}] on {card}"
    outcome = f"says of {known} that {verdict}" if verdict else f"lacks {known}"
    reason = f"no trial is made, since {why}, and the table of measured results {outcome}"
    _log.info("For `auto`: %s.", reason)
    return Finding(verdict, reason)


def _trials_are_on() -> bool:
    value = os.environ.get("JAXLSTM_TRIALS") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"JAXLSTM_TRIALS must be 0 or 1, but is {value!r}.")
    return value == "1"
