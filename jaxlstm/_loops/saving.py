"""Chooses what a loop's derivative saves from each step.

JAX would save every factor that the backward pass multiplies by. Natively, forming those again
costs less than their trip through memory. So a step saves only its carries and what is dear.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Primitive

from jaxlstm._loops import equations, translate
from jaxlstm._loops.elementwise import KINDS
from jaxlstm._loops.loop import Loop, Params
from jaxlstm._loops.types import Equation, Var

_SAVED = "jaxlstm_saved"
# The derivatives of these do not read their operands.
_PASSING_ON = ("add", "add_any", "sub", "reshape", "transpose", "convert_element_type")
_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")
_CUSTOM_GRADIENTS = ("custom_vjp_call", "custom_lin", "call_hi_primitive")


def scan(params: Params, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The same scan, with a step that forms again what it does not save."""
    loop = Loop.read(params, equations.body_of_call)
    fixed, first, xs = loop.start(operands)
    saved, repeated = _saved(loop), _repeated(loop)

    @functools.partial(jax.checkpoint, policy=_policy, prevent_cse=False)
    def step(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        values = equations.evaluate(repeated, fixed)
        values |= {alias: values[original] for alias, original in loop.aliases.items()}
        values |= zip([*loop.carries, *loop.xs], [*carry, *x], strict=True)
        for equation in loop.equations:
            results = equations.apply(equation, *(values[v] for v in equation.invars))
            for variable, value in zip(equation.outvars, results, strict=True):
                values[variable] = checkpoint_name(value, _SAVED) if variable in saved else value
        return [values[new] for new in loop.carries.values()], [values[y] for y in loop.ys]

    unrolled = functools.partial(jax.lax.scan, unroll=params["unroll"])
    last, ys = loop.scan(unrolled, step, [*first.values()], [*xs.values()])
    return [*last, *ys]


def _repeated(loop: Loop) -> list[Equation]:
    """The equations whose results do not move, but whose gradients have to be those of each step.

    A custom gradient need not be linear: clipping each step's is not clipping their sum. And the
    gradient of a weight that the step rounds to 16 bits is summed in the weight's own type.
    """

    def matters(equation: JaxprEqn) -> bool:
        if equation.primitive.name != "convert_element_type":
            return equation.primitive.name in _CUSTOM_GRADIENTS
        return equation.params["new_dtype"].itemsize < 4

    sources = equations.results_of(e for e in loop.fixed_equations if equations.holds(e, matters))
    reached = equations.depending_on(loop.fixed_equations, sources)
    return [equation for equation in loop.fixed_equations if equation.outvars[0] in reached]


def _policy(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """Of all that this allows, JAX saves only what the backward pass turns out to read."""
    return primitive.name == "dot_general" or (
        primitive.name == "name" and params["name"] == _SAVED
    )


def _saved(loop: Loop) -> set[Var]:
    """The values to save in place of products, and of whatever has no native instructions.

    Each is followed as far as it goes alone. So one sum of the gates stands for the products of x
    and of h, and a mask of booleans for the random bits that it was made from.
    """
    readers: dict[Var, list[Equation]] = collections.defaultdict(list)
    for equation in loop.equations:
        for operand in equation.invars:
            readers[operand].append(equation)

    def passes_on(reader: Equation, variable: Var, is_product: bool) -> bool:
        if len(reader.outvars) > 1 or equations.size_of(reader.outvars[0]) > equations.size_of(
            variable
        ):
            return False
        if is_product:
            return reader.primitive.name in _PASSING_ON
        return all(
            v is variable or loop.aliases.get(v) not in (*loop.consts, None) for v in reader.invars
        )

    saved = set()
    for equation in loop.equations:
        is_product = equation.primitive.name == "dot_general"
        if not is_product and (equation.primitive.name in _CALLS or not translate.lack(equation)):
            continue
        for variable in equation.outvars:
            while len(readers[variable]) == 1 and passes_on(
                readers[variable][0], variable, is_product
            ):
                (variable,) = readers[variable][0].outvars
            if variable.aval.dtype.name in KINDS:
                saved.add(variable)
    return saved
