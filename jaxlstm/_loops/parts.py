"""Divides a loop into three that run in turn, and joins their results.

The *core* has the carries that the steps wait for. Work that does not wait for them can go to a
loop *before* it, as drawing noise from keys does. Work that they do not need can go to one *after*.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp

from jaxlstm._loops import equations
from jaxlstm._loops.equations import Values, operands_of, results_of
from jaxlstm._loops.loop import Loop
from jaxlstm._loops.sums import Sums, with_wide_result
from jaxlstm._loops.types import Equation, Var
from jaxlstm._runtime.numerics import accumulator


@dataclasses.dataclass(frozen=True)
class Part:
    """A loop of some of the equations.

    Attributes:
        outputs: The values that it stacks, for the caller or for a later part.
        totals: The values that it sums over the steps.
        contractions: Equations of `Sums` that it both evaluates and sums.
    """

    equations: list[Equation]
    carries: dict[Var, Var]
    outputs: list[Var]
    totals: list[Var]
    contractions: list[Equation] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def inputs(self) -> list[Var]:
        """What it reads and does not make, besides its carries."""
        made = {*self.carries, *results_of(self.equations)}
        read = (
            *operands_of([*self.equations, *self.contractions]),
            *self.carries.values(),
            *self.outputs,
        )
        return [variable for variable in dict.fromkeys(read) if variable not in made]


@dataclasses.dataclass(frozen=True)
class State:
    """The values that the parts pass on. A part updates the carries that are its own.

    The totals have at least 32 bits, whatever their variables have.
    """

    fixed: Values
    carries: Values
    stacked: Values
    totals: Values


RunPart = Callable[[Loop, Part, State], None]


@dataclasses.dataclass(frozen=True)
class Flow:
    """How the equations that are not the sums' relate to the core's carries.

    Attributes:
        carries: The core's.
        side_carries: Those that hold no floats and depend on none, such as keys and counters.
        waiting: The equations that depend on the core's carries.
        feeding: The equations that those depend on.
    """

    loop: Loop
    sums: Sums
    equations: list[Equation]
    carries: dict[Var, Var]
    side_carries: dict[Var, Var]
    waiting: set[Equation]
    feeding: set[Equation]

    @classmethod
    def of(cls, loop: Loop, sums: Sums) -> "Flow":
        of_sums = {*sums.linear, *sums.contractions}
        rest = [equation for equation in loop.equations if equation not in of_sums]
        carries = {old: new for old, new in loop.carries.items() if old not in sums.carries}
        core = {old for old in carries if jnp.issubdtype(old.aval.dtype, jnp.inexact)}
        while True:
            reached = equations.depending_on(rest, core)
            joining = {old for old, new in carries.items() if new in reached} - core
            if not joining:
                break
            core |= joining
        return cls(
            loop,
            sums,
            rest,
            {old: new for old, new in carries.items() if old in core},
            {old: new for old, new in carries.items() if old not in core},
            {equation for equation in rest if equation.outvars[0] in reached},
            set(equations.needed_for(rest, (carries[old] for old in core))),
        )

    def is_stuck(self, equation: Equation) -> bool:
        """Whether an equation lies on the way from one carry to the next."""
        return equation in self.waiting and equation in self.feeding

    def divide(
        self, leaving: Collection[Equation], core_takes: Callable[[Equation], bool]
    ) -> "Parts":
        """`leaving` must go before or after the core. `core_takes` is asked of the contractions."""
        early = results_of(e for e in leaving if e not in self.waiting)
        before = equations.needed_for(self.equations, [*early, *self.side_carries.values()])
        late = results_of(e for e in leaving if e in self.waiting)
        is_late = equations.depending_on([*self.equations, *self.sums.contractions], late)
        after = [e for e in (*self.equations, *self.sums.contractions) if e.outvars[0] in is_late]
        gone = {*before, *after}
        core = [equation for equation in self.equations if equation not in gone]

        remaining = [equation for equation in self.sums.contractions if equation not in gone]
        taken = list(filter(core_takes, remaining))
        left = [equation for equation in remaining if equation not in taken]
        products = [equation for equation in left if equation.primitive.name == "dot_general"]
        reductions = [equation for equation in left if equation not in products]

        terms = [*self.sums.terms, *operands_of(reductions), *results_of(self.sums.contractions)]
        wanted = [*self.loop.ys, *operands_of([*products, *after])]

        def part(
            its: list[Equation], carries: dict[Var, Var], contractions: Sequence[Equation] = ()
        ) -> Part:
            made = {*carries, *results_of(its)}
            outputs = [variable for variable in dict.fromkeys(wanted) if variable in made]
            totals = [v for v in dict.fromkeys(terms) if v in made and v not in outputs]
            return Part(its, carries, outputs, totals, list(contractions))

        core_part = part(core, self.carries, taken)
        wanted += core_part.inputs
        before_part = part(before, self.side_carries)
        wanted = list(self.loop.ys)
        return Parts(self, before_part, core_part, part(after, {}), left)


@dataclasses.dataclass(frozen=True)
class Parts:
    """`contractions` are those of the sums that no part takes. They run on all steps at once."""

    flow: Flow
    before: Part
    core: Part
    after: Part
    contractions: list[Equation]

    def run(
        self, operands: Sequence[jax.Array], run_core: RunPart, run_others: RunPart
    ) -> list[jax.Array]:
        """Takes the scan's operands, and returns its results."""
        loop = self.flow.loop
        state = State(*loop.start(operands), totals={})
        for part, run in (self.before, run_others), (self.core, run_core), (self.after, run_others):
            if part.carries or part.outputs or part.totals or part.contractions:
                run(loop, part, state)

        def total(variable: Var) -> jax.Array:
            if variable in state.totals:
                return state.totals[variable]
            return state.stacked[variable].sum(0, accumulator(variable.aval.dtype))

        for equation in self.contractions:
            if equation.primitive.name == "dot_general":
                result = _product_over_steps(equation, *(state.stacked[v] for v in equation.invars))
            else:
                (result,) = equations.apply(equation, total(equation.invars[0]))
            state.totals[equation.outvars[0]] = result
        last = state.carries | self.flow.sums.finish(loop, state.fixed, state.carries, total)
        ys = (
            state.stacked[y]
            if y in loop.moving
            else jax.lax.broadcast(state.fixed[y], [loop.length])
            for y in loop.ys
        )
        return [*(last[old] for old in loop.carries), *ys]


def _product_over_steps(product: Equation, left: jax.Array, right: jax.Array) -> jax.Array:
    """One product that also sums over the leading axis of both operands."""
    contracted, batch = (
        tuple(tuple(axis + 1 for axis in side) for side in pair)
        for pair in product.params["dimension_numbers"]
    )
    numbers = tuple((0, *side) for side in contracted), batch
    wider = product.replace(params=product.params | {"dimension_numbers": numbers})
    return equations.apply(with_wide_result(wider), left, right)[0]
