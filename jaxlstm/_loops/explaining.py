"""Lists the loops of a marked program, and what will run each."""

import dataclasses
import functools
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from jaxlstm._loops import choice, equations, marking, source
from jaxlstm._loops.choice import Choice


@dataclasses.dataclass(frozen=True)
class LoopExplanation:
    """One loop, in the result of `explain_loops`.

    Attributes:
        source: The file, the line and the function that ran the loop, outside any neural-network
            library. A backward pass has those of its forward pass, and says what it is.
        implementation: What runs it: "simd" or "xla".
        reason: Why that one.
    """

    source: str
    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}\n    {self.implementation}: {self.reason}"


class LoopExplanations(tuple[LoopExplanation, ...]):
    """A tuple that prints as a report."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "The function runs no loop."


def explain(
    jaxpr: Jaxpr | ClosedJaxpr, platform: str, caller: str | None = None
) -> Iterator[LoopExplanation]:
    for equation in jaxpr.eqns:
        name, params, chosen = equation.primitive.name, equation.params, None
        if equation.primitive is marking.loop_p:
            held = params["held"]
            params = held.params_for_jax()
            chosen = choice.choose(held, platform) if held.is_scan else None
        elif name == "scan":
            chosen = Choice(marking.cause_of_effects(equation))
        elif name == "while":
            chosen = Choice("it is a `while_loop`, and only scans are fused")
        elif name not in (*marking.CONTAINERS, *marking.CUSTOM_DERIVATIVES):
            continue
        if chosen:
            is_backward = "transpose(" in str(equation.source_info.name_stack)
            where = source.line_of(equation, caller) + ", backward pass" * is_backward
            yield LoopExplanation(where, "simd" if chosen.program else "xla", chosen.reason)
        if not (chosen and (chosen.program or chosen.split)):
            for inner in jaxprs_in_params(params):
                found = explain(inner, platform, source.users_line(equation) or caller)
                yield from equations.inside(equation, functools.partial(list, found))
