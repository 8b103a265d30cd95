"""A `lax.scan` in the form that the rest of this folder reads."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.typing import ArrayLike

from jaxlstm._loops import equations, source
from jaxlstm._loops.equations import Definition, Values
from jaxlstm._loops.types import Equation, Var
from jaxlstm._runtime.dispatch import is_symbolic, typical_size

Params = dict[str, Any]  # those of a primitive
Arrays = list[jax.Array]
Carry = TypeVar("Carry")
Scan = Callable[..., Any]  # a function with the meaning of `lax.scan`


class Refusal(Exception):
    """A loop has to stay as it is. The message says why."""

    @classmethod
    def of(cls, equation: Equation, why: str) -> "Refusal":
        return cls(f"`{equation.primitive.name}` at {source.line_of(equation)} {why}")


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan with a flat body. A value *moves* if it may differ from step to step.

    Attributes:
        carries: For each carry's variable, that of its value in the next step.
        fixed_equations: Those whose results do not move, and which therefore run once.
        equations: All the others.
        moving: The variables that move.
        aliases: In `equations` and `carries`, each use of a value that does not move has a variable
            of its own, since two uses may read its axes differently. This gives the original.
    """

    length: int
    reverse: bool
    consts: list[Var]
    carries: dict[Var, Var]
    xs: list[Var]
    ys: list[Var]
    known: dict[Var, ArrayLike]
    fixed_equations: list[Equation]
    equations: list[Equation]
    moving: set[Var]
    aliases: dict[Var, Var]

    @classmethod
    def read(cls, params: Params, definition: Definition) -> "Loop":
        const_count, carry_count = _counts(params)
        body = equations.flatten(params["jaxpr"], definition)
        if inner := next(filter(is_a_loop, body.equations), None):
            raise Refusal(f"it holds the loop at {source.line_of(inner)}, which is judged alone")
        consts, moving_inputs = body.inputs[:const_count], body.inputs[const_count:]
        moving = equations.depending_on(body.equations, moving_inputs)
        aliases: dict[Var, Var] = {}

        def use(variable: Var) -> Var:
            if variable in moving:
                return variable
            aliases[alias := Var(variable.aval)] = variable
            return alias

        return cls(
            params["length"],
            params["reverse"],
            consts,
            dict(zip(moving_inputs[:carry_count], map(use, body.outputs), strict=False)),
            moving_inputs[carry_count:],
            body.outputs[carry_count:],
            body.known,
            [e for e in body.equations if moving.isdisjoint(e.invars)],
            [
                e.replace(invars=list(map(use, e.invars)))
                for e in body.equations
                if not moving.isdisjoint(e.invars)
            ],
            moving,
            aliases,
        )

    def scan(
        self, scan: Scan, step: Callable[..., tuple[Carry, Arrays]], init: Carry, xs: Arrays
    ) -> tuple[Carry, Arrays]:
        """Runs another step as often as this loop's, in the same direction."""
        if not is_symbolic(self.length):
            return scan(step, init, xs, self.length, self.reverse)
        counted = xs, jnp.arange(self.length)  # `lax.scan` takes a symbolic length only from its xs
        return scan(lambda carry, x: step(carry, x[0]), init, counted, None, self.reverse)

    def start(self, operands: Sequence[jax.Array]) -> tuple[Values, Values, Values]:
        """From the scan's operands: all that does not move, the first carries, and the xs."""
        given = dict(zip([*self.consts, *self.carries, *self.xs], operands, strict=True))
        constants: Any = self.known | {variable: given[variable] for variable in self.consts}
        fixed = equations.evaluate(self.fixed_equations, constants)
        fixed |= {alias: fixed[original] for alias, original in self.aliases.items()}
        return fixed, {v: given[v] for v in self.carries}, {v: given[v] for v in self.xs}


def is_a_loop(equation: Equation) -> bool:
    """Our own ops hold their definitions, whose loops are none of the user's."""
    name = equation.primitive.name
    return equations.loops(equation) and (name == "jaxlstm_loop" or not name.startswith("jaxlstm_"))


def innermost_steps(equation: JaxprEqn) -> int:
    """The most times that anything within an equation runs. As above, our own ops count as 1."""
    name, params = equation.primitive.name, equation.params
    if name == "jaxlstm_loop":
        name, params = params["held"].primitive.name, params["held"].params
    if name.startswith("jaxlstm_"):
        return 1
    inner = (e for jaxpr in jaxprs_in_params(params) for e in jaxpr.eqns)
    steps = typical_size(params["length"]) if name == "scan" else 1
    return steps * max(map(innermost_steps, inner), default=1)


def unrolled(scan: Equation, params: Params) -> ClosedJaxpr:
    """The steps of a scan, one after another."""
    const_count, carry_count = _counts(params)
    body, steps = jaxpr_as_fun(params["jaxpr"]), range(params["length"])

    def run(*operands: jax.Array) -> list[jax.Array]:
        consts, xs = operands[:const_count], operands[const_count + carry_count :]
        carries, ys = operands[const_count : const_count + carry_count], {}
        for step in reversed(steps) if params["reverse"] else steps:
            results = body(
                *consts, *carries, *(jax.lax.index_in_dim(x, step, 0, False) for x in xs)
            )
            carries, ys[step] = results[:carry_count], results[carry_count:]
        return [*carries, *map(jnp.stack, zip(*(ys[step] for step in steps), strict=True))]

    return equations.trace(run, scan)


def results_depending_on(params: Params, is_source: Sequence[bool]) -> list[bool]:
    """For each result of a scan, whether it may depend on the given operands."""
    const_count, carry_count = _counts(params)
    body = equations.flatten(params["jaxpr"], equations.body_of_any_call)
    olds = body.inputs[const_count : const_count + carry_count]
    sources = set(itertools.compress(body.inputs, is_source))
    while True:
        reached = equations.depending_on(body.equations, sources)
        joining = {old for old, new in zip(olds, body.outputs, strict=False) if new in reached}
        if joining <= sources:
            return [variable in reached for variable in (*olds, *body.outputs[carry_count:])]
        sources |= joining


def bytes_of_a_step(params: Params) -> tuple[int, int]:
    """Those of a scan's carries, and of one step of its sequences."""
    (const_count, carry_count), body = _counts(params), params["jaxpr"]
    carries = body.outvars[:carry_count]
    sequences = *body.invars[const_count + carry_count :], *body.outvars[carry_count:]
    return equations.bytes_of(carries), equations.bytes_of(sequences)


def _counts(params: Params) -> tuple[int, int]:
    """The numbers of a scan's constants and of its carries, which JAX 0.12 records as trees."""
    if "ft_in" in params:
        consts, carries, _ = params["ft_in"].unpack()
        return len(consts), len(carries)
    return params["num_consts"], params["num_carry"]
