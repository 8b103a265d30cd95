"""Finds the carries that are only added to, as a weight's gradient is.

Such a carry is a sum over the steps, so no step need wait for it. A linear function of a sum is the
sum of that function, so the transposes, pads and scalings around each term can run just once, on
the term's total.
"""

import collections
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._loops import equations
from jaxlstm._loops.equations import Values
from jaxlstm._loops.loop import Loop
from jaxlstm._loops.types import Equation, Var
from jaxlstm._runtime.numerics import accumulator

_ADDITIONS = ("add", "add_any")
# These are linear in all their operands together.
_LINEAR = (
    *_ADDITIONS,
    *("sub", "neg", "copy", "reduce_sum", "psum_invariant", "pvary"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "reshard"),
    *("slice", "split", "unstack", "pad", "concatenate", "stack"),
)
# These are linear in the operands at some positions, so long as the others do not move.
_LINEAR_IN = {
    "mul": ([0], [1]),
    "dot_general": ([0], [1]),
    "div": ([0],),
    "select_n": ([1, 2],),
}
_RESULT_TYPES = ("new_dtype", "preferred_element_type", "out_dtype")


@dataclasses.dataclass(frozen=True)
class Sums:
    """
    Attributes:
        carries: Those of the loop that are sums.
        linear: The equations that lead from the terms to those carries, and to nothing else.
        contractions: Terms that are a `dot_general` of two moving values, or a `reduce_sum`. They
            may well sum over the rows, which then need not be independent for them.
        terms: The other terms.
    """

    carries: dict[Var, Var]
    linear: list[Equation]
    contractions: list[Equation]
    terms: list[Var]

    def finish(
        self, loop: Loop, fixed: Values, first: Values, total: Callable[[Var], jax.Array]
    ) -> Values:
        """The last carries, from the first ones and the total of each term.

        Totals may overflow 16 bits where the terms and the carries do not, so all of this is wider.
        """
        values = {variable: _widened(first[variable], variable) for variable in self.carries}

        def operand(equation: Equation, position: int) -> jax.Array:
            variable = equation.invars[position]
            if variable in loop.moving:
                return values[variable] if variable in values else total(variable)
            value = _widened(fixed[variable], variable)
            if position not in _linear_operands(equation, loop):
                return value
            return value * jnp.asarray(loop.length, value.dtype)

        for equation in self.linear:
            operands = (operand(equation, i) for i in range(len(equation.invars)))
            results = equations.apply(with_wide_result(equation), *operands)
            values.update(zip(equation.outvars, results, strict=True))
        return {old: values[new].astype(old.aval.dtype) for old, new in self.carries.items()}


def with_wide_result(equation: Equation) -> Equation:
    """Where an equation names the type of its result, that becomes the type of sums."""
    wide = accumulator(equation.outvars[0].aval.dtype)
    types = {name: wide for name in _RESULT_TYPES if name in equation.params}
    return equation.replace(params=equation.params | types)


def _widened(value: jax.Array, variable: Var) -> jax.Array:
    return jnp.asarray(value, accumulator(variable.aval.dtype)) if _is_float(variable) else value


def find(loop: Loop) -> Sums:
    readers: dict[Var, list[Equation | None]] = collections.defaultdict(list)
    for equation in loop.equations:
        for operand in equation.invars:
            readers[operand].append(equation)
    for output in (*loop.carries.values(), *loop.ys):
        readers[output].append(None)

    carries, chains = {}, set()
    for old, new in loop.carries.items():
        if chain := _chain_of_additions(old, new, readers):
            carries[old] = new
            chains.update(chain)
    if len(chains) < sum(len(_chain_of_additions(*pair, readers)) for pair in carries.items()):
        carries, chains = {}, set()  # one carry is added to another, so it is not a mere sum

    # Going up from the chains: the linear equations that nothing else reads, and the contractions.
    above, linear = [], set(chains)
    for equation in reversed(loop.equations):
        is_private = all(r in linear for result in equation.outvars for r in readers[result])
        if equation in chains or not is_private or not _is_float(*equation.outvars):
            continue
        if positions := _linear_operands(equation, loop):
            if _is_float(*(equation.invars[i] for i in positions)):
                linear.add(equation)
                above.append(equation)
        elif equation.primitive.name == "dot_general" and _is_float(*equation.invars):
            above.append(equation)

    # Going down again: what lies before the first contraction is ordinary work on rows.
    contractions, contracted = [], set[Var]()
    for equation in reversed(above):
        follows = not contracted.isdisjoint(equation.invars)
        is_contraction = equation not in linear or equation.primitive.name == "reduce_sum"
        if follows or is_contraction:
            contracted.update(equation.outvars)
        if not follows:
            linear.discard(equation)
            contractions += [equation] * is_contraction

    kept = [equation for equation in loop.equations if equation in linear]
    made = {*carries, *equations.results_of([*kept, *contractions])}
    terms = (v for v in equations.operands_of(kept) if v in loop.moving and v not in made)
    return Sums(carries, kept, contractions, list(dict.fromkeys(terms)))


def _chain_of_additions(
    old: Var, new: Var, readers: dict[Var, list[Equation | None]]
) -> list[Equation]:
    """Those that take a carry to its next value, if nothing else reads any value on the way."""
    chain, value = list[Equation](), old
    while _is_float(value) and len(readers[value]) == 1:
        (reader,) = readers[value]
        if reader is None:
            return chain if value is new else []
        if reader.primitive.name not in _ADDITIONS:
            break
        chain.append(reader)
        (value,) = reader.outvars
    return []


def _linear_operands(equation: Equation, loop: Loop) -> list[int]:
    """The positions of the operands in which an equation is linear. They include all that move."""
    everything = list(range(len(equation.invars)))
    if equation.primitive.name == "convert_element_type":
        # To ask for float64, or for 8 bits, is to ask for more than another rounding.
        sizes = {variable.aval.dtype.itemsize for variable in (*equation.invars, *equation.outvars)}
        return everything if sizes in ({2}, {4}, {8}, {2, 4}) else []
    if equation.primitive.name in _LINEAR:
        return everything
    moving = {i for i in everything if equation.invars[i] in loop.moving}
    choices = _LINEAR_IN.get(equation.primitive.name, ()) if len(everything) <= 3 else ()
    return next((positions for positions in choices if moving <= set(positions)), [])


def _is_float(*variables: Var) -> bool:
    return all(jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in variables)
