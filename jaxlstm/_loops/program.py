"""Decides which part of a loop runs natively, and makes that part's program."""

import dataclasses
import functools

from jaxlstm._loops import (
    definitions,
    equations,
    independent,
    keys,
    schedule,
    source,
    sums,
    translate,
)
from jaxlstm._loops.independent import Independent
from jaxlstm._loops.loop import Loop, Params, Refusal, innermost_steps
from jaxlstm._loops.parts import Flow, Parts
from jaxlstm._loops.types import Equation


@dataclasses.dataclass(frozen=True)
class Program:
    """Its loop takes and returns the data of any random keys."""

    parts: Parts
    translation: translate.Translation
    schedule: schedule.Schedule


def read(params: Params) -> Loop:
    """A scan's loop, with its operations rewritten to suit the instructions."""
    # Loops within loops multiply, so a whole training run is refused before any is unrolled.
    for equation in equations.flatten(params["jaxpr"], equations.body_of_any_call).equations:
        if innermost_steps(equation) > (most := definitions.MOST_UNROLLED_STEPS):
            line = source.line_of(equation)
            raise Refusal(f"it holds the loop at {line}, which has more than {most} steps in all")
    return Loop.read(
        {**params, "jaxpr": keys.without_keys(params["jaxpr"])}, definitions.definition
    )


def make(params: Params) -> Program:
    """From the parameters of a scan that has no effects. Raises a `Refusal` if it has to."""
    loop = read(params)
    flow = Flow.of(loop, sums.find(loop))
    foreign = []
    for equation in (*flow.equations, *flow.sums.contractions):
        if why := translate.lack(equation):
            if flow.is_stuck(equation):
                raise Refusal.of(equation, why)
            foreign.append(equation)

    # To keep an axis independent, a mean over it may leave the core, but a product had better not.
    parts, axes = _divide(flow, foreign, may_evict=True)
    if _products_outside(parts):
        strict = _divide(flow, foreign, may_evict=False)
        parts, axes = min(strict, (parts, axes), key=lambda pair: _products_outside(pair[0]))
    core = parts.core
    if not (core.carries or core.equations or core.contractions):
        if foreign:
            raise Refusal.of(foreign[0], str(translate.lack(foreign[0])))
        raise Refusal("it has no arithmetic on floats")
    translation = translate.Translation(loop, core, axes, flow.sums.linear)
    return Program(parts, translation, schedule.make(translation, has_chunks=True))


def _divide(flow: Flow, foreign: list[Equation], may_evict: bool) -> tuple[Parts, Independent]:
    leaving = set(foreign)
    while True:
        core = flow.divide(leaving, core_takes=lambda e: e not in leaving).core
        axes = independent.find(flow.loop, core, lambda e: may_evict and not flow.is_stuck(e))
        if not axes.touching:
            break
        leaving.update(axes.touching)
    takes = functools.partial(translate.sums_every_row, axes)
    return flow.divide(leaving, lambda e: e not in leaving and takes(e)), axes


def _products_outside(parts: Parts) -> int:
    outside = *parts.before.equations, *parts.after.equations
    return sum(equation.primitive.name == "dot_general" for equation in outside)
