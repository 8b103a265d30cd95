"""Compares `cuda` with `xla` on one case, in this process: first the numbers, then the times."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._check import problems
from jaxlstm._check.problems import Arrays
from jaxlstm._runtime.trials.types import MODES, Case, NoVerdict, Times, Verdict

_ROUNDS = 5
_BURST_SECONDS = 0.01
_LONGEST_BURST = 50  # calls


class Trial:
    """Making one compiles its programs and runs those of `xla`. Only `judge` runs the kernels."""

    def __init__(self, case: Case) -> None:
        rng = np.random.default_rng(0)
        function, inputs, constants = problems.make(case, rng)

        def inference(name: str, inputs: Arrays, constants: Arrays, cotangents: Arrays) -> Arrays:
            return function(name, inputs, constants)

        def training(name: str, inputs: Arrays, constants: Arrays, cotangents: Arrays) -> Arrays:
            results, pull_back = jax.vjp(lambda given: function(name, given, constants), inputs)
            (gradients,) = pull_back(cotangents)
            return results | {f"the gradient of {key}": array for key, array in gradients.items()}

        types = jax.eval_shape(functools.partial(function, "xla"), inputs, constants)
        cotangents = {key: problems.normal(rng, a.shape, a.dtype) for key, a in types.items()}
        self._args = jax.device_put((inputs, constants, cotangents))
        self._programs = {
            (name, mode): jax.jit(functools.partial(run, name)).lower(*self._args).compile()
            for name in ("xla", "cuda")
            for mode, run in {"inference": inference, "training": training}.items()
        }
        self._tolerance = _tolerance(case, types)
        self._expected = self._results("xla", "training")
        if any(np.isnan(array).any() for array in self._expected.values()):
            raise NoVerdict("xla gave NaN")

    def judge(self) -> Verdict:
        if fault := self._fault():
            return Verdict(fault=fault)
        times = {mode: self._times(mode) for mode in MODES}
        # Again, since a race, or state that a call leaves behind, need not show the first time.
        fault = self._fault()
        return Verdict(fault=fault) if fault else Verdict(times=times)

    def _results(self, name: str, mode: str) -> dict[str, np.ndarray]:
        results = self._programs[name, mode](*self._args)
        return {key: np.asarray(array).astype(np.float32) for key, array in results.items()}

    def _fault(self) -> str | None:
        for mode in MODES:
            for key, actual in self._results("cuda", mode).items():
                if not (error := _error(actual, self._expected[key])) <= self._tolerance:
                    return (
                        f"{key} was wrong in {mode}, by {error:.2g} of its size where "
                        f"{self._tolerance:.2g} is allowed"
                    )
        return None

    def _times(self, mode: str) -> Times:
        """The best of several turns each, since other work on the card can only slow a turn."""
        turns: dict[str, list[float]] = {"cuda": [], "xla": []}
        for _ in range(_ROUNDS):
            for name, times in turns.items():
                times.append(milliseconds(self._programs[name, mode], self._args))
        return Times(cuda=min(turns["cuda"]), xla=min(turns["xla"]))


def milliseconds(program: Callable[..., object], args: Sequence[object]) -> float:
    """The time of one call of a compiled program."""

    def run(calls: int) -> None:
        for _ in range(calls):
            results = program(*args)
        jax.block_until_ready(results)

    return milliseconds_in_a_burst(run)


def milliseconds_in_a_burst(run: Callable[[int], object]) -> float:
    """The time of one call, in a burst that keeps the card's queue full.

    `run` queues so many calls, and then waits for the last.
    """

    def burst(calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    return 1e3 * burst(min(math.ceil(_BURST_SECONDS / burst(1)), _LONGEST_BURST))


def _tolerance(case: Case, results: Arrays) -> float:
    """Twice what the tests allow each implementation against float64, and more for long sums."""
    dtypes = [case.dtype, *(result.dtype for result in results.values())]
    if case.kernel and "highest" not in case.traits:
        dtypes.append(jnp.float16)  # which has as many digits as TF32
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    return max(8 * epsilon, 256 * float(jnp.finfo(jnp.float32).eps))


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """A share of the array's size, by its largest entry or by its norm, whichever is the worse.

    The first sees one bad entry among millions, and the second sees that many small ones are bad.
    """
    is_finite = np.isfinite(expected)  # a masked log-probability is not
    if not np.array_equal(actual[~is_finite], expected[~is_finite]):
        return math.inf
    expected = expected[is_finite]
    difference = actual[is_finite] - expected
    with np.errstate(over="ignore"):
        shares = [
            np.linalg.norm(difference, order) / (np.linalg.norm(expected, order) or 1)
            for order in (np.inf, 2)
        ]
    return float(np.max(shares))
