"""What runs a marked loop: native code, a split loop of plain JAX, or the scan as it was."""

import functools
from typing import NamedTuple

from jaxlstm._loops import costs, equations, lean, program
from jaxlstm._loops.loop import Refusal, bytes_of_a_step, is_a_loop
from jaxlstm._loops.marking import Held
from jaxlstm._loops.parts import Parts
from jaxlstm._loops.program import Program
from jaxlstm._runtime import extension


class Choice(NamedTuple):
    """With neither a `program` nor a `split`, the loop stays as it was."""

    reason: str
    program: Program | None = None
    split: Parts | None = None


def choose(held: Held, platform: str, is_sharded_export: bool = False) -> Choice:
    """Raises ValueError if "simd" was asked for and cannot run the loop."""
    if not held.is_scan or held.params["length"] == 0:
        return Choice("it has no steps")
    if platform == "cpu" and is_sharded_export:
        chosen = Choice("JAX cannot export a native call that is split among devices")
    elif platform == "cpu":
        chosen = _for_cpu(held)
    elif held.implementation == "simd":
        chosen = Choice(f"it is for a CPU, and not for {platform}")
    else:
        chosen = _for_accelerator(held)
    if held.implementation == "simd" and not chosen.program:
        raise refusal(chosen.reason)
    return chosen


def refusal(reason: str) -> ValueError:
    return ValueError(f"`implementation='simd'` cannot run this loop: {reason}.")


def saves_less(held: Held) -> bool:
    """Whether a loop's derivative should save only what saving.py chooses.

    A step that has a `jax.checkpoint` has had that decided by its author, and an inner loop decides
    for itself.
    """
    if not held.is_scan or held.params["length"] == 0:
        return False
    body = equations.flatten(held.params["jaxpr"], equations.body_of_call)
    is_decided = any(e.primitive.name == "remat2" or is_a_loop(e) for e in body.equations)
    return not is_decided and _for_cpu(held).program is not None


def has_plain_tangents(held: Held) -> bool:
    """Our tangents read each step's saved carry, where those of `lax.scan` save nothing. That
    repays only a loop that runs natively, and whose carries are not too many."""
    if not held.is_scan or held.implementation == "simd" or held.params["length"] == 0:
        return False
    is_too_much = costs.is_too_much(*bytes_of_a_step(held.params), held.params["length"])
    return is_too_much or _for_cpu(held).program is None


@functools.lru_cache(maxsize=64)
def _for_cpu(held: Held) -> Choice:
    if error := extension.load("simd").error:
        return Choice(f"simd cannot run: {error}")
    try:
        found = program.make(held.params)
    except Refusal as refused:
        return Choice(str(refused))
    if held.implementation == "auto" and (loss := costs.why_native_loses(found)):
        return Choice(loss)
    return Choice("all its steps are one native call", program=found)


def _for_accelerator(held: Held) -> Choice:
    try:
        parts = lean.split(held.params)
    except Refusal as refused:
        return Choice(str(refused))
    if loss := costs.why_too_large(parts, is_all_at_once=True):
        return Choice(loss)
    return Choice("it is split, so that a step has only the work that must wait", split=parts)
