"""Lists of a jaxpr's equations: making one flat, following its dependencies, and running it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import batching
from jax.typing import ArrayLike

from jaxlstm._loops import source
from jaxlstm._loops.types import Equation, Var
from jaxlstm._runtime.dispatch import typical_size

Result = TypeVar("Result")
Values = dict[Var, jax.Array]
Definition = Callable[[Equation], Jaxpr | ClosedJaxpr | None]
"""The jaxpr to put in an equation's place, or None to keep the equation."""

_NOT_FOR_VMAP = ("rng_bit_generator", "rng_uniform", "cond", "pure_callback", "ffi_call")


@dataclasses.dataclass
class Flat:
    """A jaxpr without calls or literals, so that every operand is a variable.

    Attributes:
        known: The values of the variables that stand for literals and constants.
    """

    inputs: list[Var]
    equations: list[Equation]
    outputs: list[Var]
    known: dict[Var, ArrayLike]


def of(jaxpr: Jaxpr | ClosedJaxpr) -> list[Equation]:
    """A jaxpr's equations, for a caller that allows for their literals."""
    return cast(list[Equation], jaxpr.eqns)


def flatten(jaxpr: Jaxpr | ClosedJaxpr, definition: Definition) -> Flat:
    flat = Flat([Var(variable.aval) for variable in jaxpr.invars], [], [], {})

    key_data: dict[Var, Var] = {}  # for each key that was wrapped here

    def constant(aval: jax.core.AbstractValue, value: ArrayLike) -> Var:
        flat.known[variable := Var(aval)] = value
        return variable

    def inline(jaxpr: Jaxpr | ClosedJaxpr, inputs: list[Var], caller: Equation | None) -> list[Var]:
        renamed: dict[object, Var] = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            renamed[variable] = constant(variable.aval, value)

        def rename(atoms: Sequence[object]) -> list[Var]:
            return [
                constant(a.aval, a.val) if isinstance(a, Literal) else renamed[a] for a in atoms
            ]

        for equation in of(jaxpr):
            origin = (caller or equation).source_info
            operands, inner = rename(equation.invars), definition(equation)
            if equation.primitive.name == "random_unwrap" and operands[0] in key_data:
                results = [key_data[operands[0]]]
            elif inner is None:
                results = [Var(variable.aval) for variable in equation.outvars]
                flat.equations.append(
                    equation.replace(invars=operands, outvars=results, source_info=origin)
                )
                if equation.primitive.name == "random_wrap":
                    key_data[results[0]] = operands[0]
            else:
                results = inline(inner, operands, caller or _if_library_call(equation, inner))
            renamed.update(zip(equation.outvars, results, strict=True))
        return rename(jaxpr.outvars)

    flat.outputs = inline(jaxpr, flat.inputs, None)
    flat.equations = needed_for(flat.equations, flat.outputs)
    return flat


def _if_library_call(call: Equation, inner: Jaxpr | ClosedJaxpr) -> Equation | None:
    """JAX traces a function such as `jnp.sort` once, so its lines are those of its first caller."""
    file = (inner.debug_info.func_src_info or "").partition(" at ")[2]
    return call if call.primitive.name == "jit" and source.is_library(file) else None


def body_of_call(equation: Equation) -> Jaxpr | ClosedJaxpr | None:
    """The `Definition` that opens plain calls, and so changes no derivative."""
    if equation.primitive.name in ("jit", "closed_call", "eval_jaxpr"):
        return equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return None


def body_of_any_call(equation: Equation) -> Jaxpr | ClosedJaxpr | None:
    """The `Definition` for a program that will not be differentiated again."""
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return equation.params["call_jaxpr"]
    if equation.primitive.name == "remat2":
        return equation.params["jaxpr"]
    return body_of_call(equation)


def trace(function: Callable[..., object], equation: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr of a function of an equation's operands."""
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        return jax.make_jaxpr(function)(*(operand.aval for operand in equation.invars))


def inside(equation: JaxprEqn, function: Callable[[], Result]) -> Result:
    """Calls a function that may trace an equation's body, which may name a `shard_map`'s axes."""
    if equation.primitive.name != "shard_map" or not loops(equation):
        return function()
    params, results = equation.params, []
    with equation.ctx.manager:
        mapped = jax.shard_map(
            lambda: results.append(function()),
            mesh=params["mesh"],
            in_specs=(),
            out_specs=None,
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        jax.make_jaxpr(mapped)()
    return results[0]


def needed_for(equations: Sequence[Equation], wanted: Iterable[Var]) -> list[Equation]:
    """The equations that the wanted variables depend on, in their order."""
    needed, kept = set(wanted), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            needed.update(equation.invars)
            kept.append(equation)
    return kept[::-1]


def depending_on(equations: Sequence[Equation], sources: Iterable[Var]) -> set[Var]:
    """The sources, and every variable that depends on one."""
    reached = set(sources)
    for equation in equations:
        if any(isinstance(operand, Var) and operand in reached for operand in equation.invars):
            reached.update(equation.outvars)
    return reached


def operands_of(equations: Iterable[Equation]) -> list[Var]:
    return [operand for equation in equations for operand in equation.invars]


def results_of(equations: Iterable[Equation]) -> list[Var]:
    return [result for equation in equations for result in equation.outvars]


def size_of(variable: Var) -> int:
    """Its number of elements, for judging speed."""
    return math.prod(map(typical_size, getattr(variable.aval, "shape", ())))


def bytes_of(variables: Iterable[Var]) -> int:
    arrays = (v for v in variables if isinstance(v.aval, jax.core.ShapedArray))
    return sum(size_of(variable) * variable.aval.dtype.itemsize for variable in arrays)


def apply(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    """Binds an equation's primitive, under the settings and the source line that it had."""
    primitive, origin = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + origin.name_stack
    with source_info_util.user_context(origin.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(equations: Iterable[Equation], values: Values) -> Values:
    """The given values, and those of the equations' results."""
    values = dict(values)
    for equation in equations:
        results = apply(equation, *(values[operand] for operand in equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return values


def loops(equation: JaxprEqn) -> bool:
    """Whether an equation is a scan, or calls one."""
    return holds(equation, lambda inner: inner.primitive.name in ("scan", "jaxlstm_loop"))


def differs_under_vmap(equation: Equation) -> bool:
    """Whether `vmap` may give other values than a loop, as with keys other than Threefry's.

    Other primitives may have no rule for `vmap`, or one that runs every branch.
    """

    def differs(inner: JaxprEqn) -> bool:
        name, types = (
            inner.primitive.name,
            (str(getattr(v.aval, "dtype", "")) for v in inner.invars),
        )
        has_other_keys = any(dtype.startswith("key<") and dtype != "key<fry>" for dtype in types)
        has_rule = inner.primitive in batching.fancy_primitive_batchers
        return has_other_keys or name in _NOT_FOR_VMAP or not has_rule

    return holds(equation, differs)


def holds(equation: JaxprEqn, is_wanted: Callable[[JaxprEqn], bool]) -> bool:
    """Whether an equation is wanted, or calls one that is."""
    inner = (e for jaxpr in jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return is_wanted(equation) or any(holds(e, is_wanted) for e in inner)
