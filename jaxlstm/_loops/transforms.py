"""Takes a marked loop through derivatives, `vmap` and the removal of unused results.

JAX already turns the derivative of a scan, or its `vmap`, into more scans. So a marked loop leaves
each transform to JAX's own rule, and marks the loops that come out. That is why no cell needs a
backward pass written for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxlstm._loops import choice, equations, loop, marking, saving
from jaxlstm._loops.marking import Held, hold, loop_p

Result = TypeVar("Result")


def _call_marked(held: Held, function: Callable[[], Result]) -> Result:
    jaxpr, rebuild = marking.trace(function)
    return rebuild(*_run_marked(held, jaxpr))


def _run_marked(held: Held, jaxpr: ClosedJaxpr, *operands: jax.Array) -> list[jax.Array]:
    """The loops that come out of a transform get the source line of the loop that went in."""
    line = source_info_util.current().traceback
    moved = [e.replace(source_info=e.source_info.replace(traceback=line)) for e in jaxpr.eqns]
    marked = marking.mark(marking.with_equations(jaxpr, moved), held.implementation)
    return jaxpr_as_fun(marked)(*operands)


# An inlined `jit` remembers its trace, so a call outside any `jit` meets the same loops each time.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _linearize(held: Held, moving: tuple[int, ...], operands: Sequence[jax.Array]) -> Any:
    def of_moving(*values: jax.Array) -> Sequence[jax.Array]:
        every = _replaced(operands, moving, values)
        return saving.scan(held.params, every) if choice.saves_less(held) else held(*every)

    return jax.linearize(of_moving, *(operands[i] for i in moving))


@functools.partial(jax.jit, inline=True)
def _push_forward(linear: Callable[..., Sequence[jax.Array]], tangents: Sequence[jax.Array]) -> Any:
    return linear(*tangents)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _pull_back(
    held: Held, types: tuple[Any, ...], known: Sequence[Any], cotangents: dict[int, jax.Array]
) -> Any:
    """`known` has None for each operand in which the loop is linear, and `types` has theirs."""
    linear = [i for i, operand in enumerate(known) if operand is None]

    def of_linear(*values: jax.Array) -> dict[int, jax.Array]:
        results = held(*_replaced(known, linear, values))
        return {index: results[index] for index in cotangents}

    return jax.linear_transpose(of_linear, *map(ad.zeros_like_aval, types))(cotangents)


def _replaced(
    operands: Sequence[Any], positions: Sequence[int], values: Sequence[Any]
) -> list[Any]:
    given = dict(zip(positions, values, strict=True))
    return [given.get(i, operand) for i, operand in enumerate(operands)]


def _call_linear(
    function: Callable[[Any], Sequence[jax.Array]], inputs: Any, held: Held
) -> list[Any]:
    """Its results, with None for those that are always 0. As arrays, they could turn into NaN."""
    jaxpr = jax.make_jaxpr(function)(inputs)
    reached = equations.depending_on(equations.of(jaxpr), jaxpr.invars)
    results = _run_marked(held, jaxpr, *jax.tree.leaves(inputs))
    return [
        result if not hasattr(variable, "val") and variable in reached else None
        for variable, result in zip(jaxpr.outvars, results, strict=True)
    ]


def _differentiate(primals: Any, tangents: Any, *, held: Held, **_: Any) -> Any:
    # In reverse mode the tangents are unknown as yet, and JAX too saves every carry.
    is_forward = not any(isinstance(tangent, pe.JaxprTracer) for tangent in tangents)
    if is_forward and choice.has_plain_tangents(held):
        rule = ad.primitive_jvps[held.primitive]
        return rule(primals, tangents, **held.params_for_jax(is_final=False))
    moving = tuple(
        i
        for i, t in enumerate(tangents)
        if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0
    )
    results, linear = _call_marked(held, lambda: _linearize(held, moving, primals))
    found = _call_linear(
        functools.partial(_push_forward, linear), [tangents[i] for i in moving], held
    )
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, found, strict=True)
    ]


def _evaluate_partly(trace: Any, *tracers: pe.JaxprTracer, **params: Any) -> list[Any]:
    """A loop may form values beside their tangents, as one in a `custom_jvp`'s rule does.

    Reverse mode needs those values at once. They come from a second call, of which `jit` drops the
    rest.
    """
    results = trace.default_process_primitive(loop_p, tracers, params)
    held, is_unknown = params["held"], [not tracer.is_known() for tracer in tracers]
    if not (held.is_scan and any(is_unknown)):
        return results
    waits = loop.results_depending_on(held.params, is_unknown)
    if all(waits):
        return results
    operands = (t.pval.get_known() if t.is_known() else ad.zeros_like_aval(t.aval) for t in tracers)
    known = loop_p.bind(*operands, **params)
    return [
        late if wait else early for wait, late, early in zip(waits, results, known, strict=True)
    ]


def _split_for_checkpoint(policy: Any, is_unknown: Any, is_instantiated: Any, equation: Any) -> Any:
    """As `_evaluate_partly`, inside `jax.checkpoint`, whose policy so sees into the step."""
    held = equation.params["held"]
    original = equation.replace(primitive=held.primitive, params=held.params)
    rule = pe.partial_eval_jaxpr_custom_rules[held.primitive]
    known, staged, *others = rule(policy, is_unknown, is_instantiated, original)
    marked = (part and marking.mark_equation(part, held.implementation) for part in (known, staged))
    return *marked, *others


def _transpose(cotangents: Any, *operands: Any, held: Held, **_: Any) -> list[Any]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = _replaced(operands, linear, [None] * len(linear))
    given = {i: c for i, c in enumerate(cotangents) if not isinstance(c, ad.Zero)}
    if not given:
        return [None] * len(operands)
    pull_back = functools.partial(_pull_back, held, tuple(operands[i].aval for i in linear), known)
    return _replaced([None] * len(operands), linear, _call_linear(pull_back, given, held))


def _batch(axis: Any, operands: Any, positions: Any, *, held: Held, **_: Any) -> Any:
    rule = batching.fancy_primitive_batchers[held.primitive]
    return _call_marked(held, lambda: rule(axis, operands, positions, **held.params))


def _drop_unused_results(is_used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    *liveness, equation = others  # newer versions of JAX pass the inputs' liveness first
    held = equation.params["held"]
    original = equation.replace(primitive=held.primitive, params=held.params)
    rule: Callable[..., tuple[list[bool], Any]] = pe.dce_rules[held.primitive]
    is_needed, pruned = rule(is_used, *liveness, original)
    return is_needed, pruned and hold(pruned, held.implementation)


ad.primitive_jvps[loop_p] = _differentiate
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch
pe.custom_partial_eval_rules[loop_p] = _evaluate_partly
pe.partial_eval_jaxpr_custom_rules[loop_p] = _split_for_checkpoint
pe.dce_rules[loop_p] = _drop_unused_results
