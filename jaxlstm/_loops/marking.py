"""Marks the loops of a program, by putting each inside one primitive.

transforms.py takes that primitive through JAX's transforms, and lowering.py replaces it last.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.extend.core.primitives import scan_p

from jaxlstm._loops import equations, source
from jaxlstm._loops.loop import Params

Result = TypeVar("Result")
AnyJaxpr = TypeVar("AnyJaxpr", Jaxpr, ClosedJaxpr)

# The loops inside these can be marked where they are.
CONTAINERS = ("jit", "closed_call", "eval_jaxpr", "remat2", "cond", "while", "scan", "shard_map")
# The derivatives of these run Python, whose loops do not exist yet. So the whole call is marked.
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_lin")


@dataclasses.dataclass(frozen=True)
class Held:
    """What a marked equation was: a scan, or a `jit` of a call that has custom derivatives."""

    primitive: Primitive
    items: tuple[tuple[str, object], ...]
    implementation: str

    def __repr__(self) -> str:
        return f"{self.primitive.name}[{self.params['jaxpr']}]"

    @property
    def params(self) -> Params:
        return dict(self.items)

    @property
    def is_scan(self) -> bool:
        return self.primitive is scan_p

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.primitive.bind(*operands, **self.params)

    def params_for_jax(self, is_final: bool = True) -> Params:
        """Those with which plain JAX runs it, while the loops inside it are still replaced."""
        inner = "auto" if self.is_scan else self.implementation
        return _mark_inside(self.params, inner, is_final)


class _LoopPrimitive(Primitive):
    def bind(self, *operands: object, **params: Any) -> Sequence[jax.Array]:
        """`checkify` takes no rules from outside JAX. But it adds its checks to any `call_jaxpr`,
        and passes the result as `subfuns`. That then runs in place of the marked loop."""
        if "subfuns" in params:
            (checked,) = params["subfuns"]
            return checked.call_wrapped(*operands)
        return super().bind(*operands, **params)


loop_p = _LoopPrimitive("jaxlstm_loop")
loop_p.multiple_results = True
loop_p.def_effectful_abstract_eval(
    lambda *avals, held, **_: held.primitive.abstract_eval(*avals, **held.params)
)


@loop_p.def_impl
def _run(*operands: jax.Array, held: Held, **_: object) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(held, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(held: Held, *operands: jax.Array) -> Sequence[jax.Array]:
    return loop_p.bind(*operands, held=held, needs_devices=_needs_devices())


@functools.cache
def _needs_devices() -> ClosedJaxpr:
    """JAX tells a lowering its devices only if it finds a `custom_partitioning` beforehand."""
    marker = custom_partitioning(lambda x: x)
    marker.def_partition(partition=None, sharding_rule="i -> i")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(marker)(jax.ShapeDtypeStruct((1,), "float32"))


def trace(function: Callable[[], Result]) -> tuple[ClosedJaxpr, Callable[..., Result]]:
    """A function's jaxpr, and how to make its result from the jaxpr's. Only arrays are traced."""
    results = []

    def arrays() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function())
        # None is no leaf, so it can stand for the tracers, which must not outlive their trace.
        results.append(([None if isinstance(a, jax.Array) else a for a in leaves], structure))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def rebuild(*values: jax.Array) -> Result:
        (leaves, structure), rest = results[0], iter(values)
        return jax.tree.unflatten(structure, [next(rest) if a is None else a for a in leaves])

    return jax.make_jaxpr(arrays)(), rebuild


# So that a program which is marked twice is the same program, and is not compiled again.
_MARKED: weakref.WeakKeyDictionary[object, dict] = weakref.WeakKeyDictionary()


def mark(jaxpr: AnyJaxpr, implementation: str, is_final: bool = False) -> AnyJaxpr:
    """A jaxpr with its outermost loops marked. If it `is_final`, no derivative will be taken."""
    known, key = _MARKED.setdefault(jaxpr, {}), (implementation, is_final)
    if key not in known:
        marked = [mark_equation(equation, *key) for equation in jaxpr.eqns]
        is_same = all(new is old for new, old in zip(marked, jaxpr.eqns, strict=True))
        known[key] = None if is_same else with_equations(jaxpr, marked)
    return known[key] or jaxpr


def with_equations(jaxpr: AnyJaxpr, marked: list[JaxprEqn]) -> AnyJaxpr:
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=marked)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=marked))


def mark_equation(equation: JaxprEqn, implementation: str, is_final: bool = False) -> JaxprEqn:
    name = equation.primitive.name
    if name == "scan" and not has_effects(equation):
        return hold(equation, implementation)
    if name in CONTAINERS or (name in CUSTOM_DERIVATIVES and is_final):
        mark_inside = functools.partial(_mark_inside, equation.params, implementation, is_final)
        params = equations.inside(equation, mark_inside)
        return equation if params is equation.params else equation.replace(params=params)
    may_loop = name == "custom_lin" or (name in CUSTOM_DERIVATIVES and equations.loops(equation))
    if may_loop and not has_effects(equation):
        as_call = jax.jit(functools.partial(equations.apply, equation))
        (call,) = equations.trace(as_call, equation).eqns
        if (len(call.invars), len(call.outvars)) == (len(equation.invars), len(equation.outvars)):
            jitted = equation.replace(primitive=call.primitive, params=call.params)
            return hold(jitted, implementation)
    return equation


def _mark_inside(params: Params, implementation: str, is_final: bool) -> Params:
    def marked(value: object) -> object:
        if type(value) is tuple and value and isinstance(value[0], ClosedJaxpr):  # of a `cond`
            branches = tuple(map(marked, value))
            return value if branches == value else branches
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return mark(value, implementation, is_final)  # type: ignore[type-var]
        return value

    new = {name: marked(value) for name, value in params.items()}
    return params if all(new[name] is params[name] for name in params) else new


def hold(equation: JaxprEqn, implementation: str) -> JaxprEqn:
    held = Held(equation.primitive, tuple(sorted(equation.params.items())), implementation)
    params = {"held": held, "needs_devices": _needs_devices(), "call_jaxpr": _as_jaxpr(equation)}
    return equation.replace(primitive=loop_p, params=params)


def _as_jaxpr(equation: JaxprEqn) -> ClosedJaxpr:
    return equations.trace(functools.partial(equations.apply, equation), equation)


def has_effects(equation: JaxprEqn) -> bool:
    """JAX counts it as an effect to name an axis of `vmap`, but that repeats harmlessly."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def cause_of_effects(equation: JaxprEqn) -> str:
    """Names the innermost operation that has one."""
    inner = (e for jaxpr in jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    if cause := next(filter(has_effects, inner), None):
        return cause_of_effects(cause)
    return f"`{equation.primitive.name}` at {source.line_of(equation)} has an effect"
