"""Takes one pass of an op through vmap, higher derivatives, sharding and the choice of platform.

From the outside in, a call is:

1. `_call_p`, which has the rules for `vmap`, for derivatives and for results that nobody reads.
2. `partitioning.partitioned`, which splits the work between devices.
3. `_device_p`, which picks native code or plain JAX when the program is lowered. Only then are the
   platform, the mapped axes and one device's sizes all known.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jax.tree_util import PyTreeDef

from jaxlstm._runtime import axes, cache_key, forward_mode, partitioning, sharding
from jaxlstm._runtime.axes import Arrays, ArrayType, Types
from jaxlstm._runtime.dispatch import Request
from jaxlstm._runtime.forward_mode import Leaves, Positions, Tangents
from jaxlstm._runtime.trials.types import Lowering

Options = TypeVar("Options")


@dataclasses.dataclass(frozen=True)
class NativeFunction(Generic[Options]):
    """A function of named arrays that has native code on some platforms.

    Both versions take an op's options, its operands with any mapped axes, and the types of the
    results that are wanted. They may return further results, further axes to be summed over, and
    wider types.

    Attributes:
        name: What jaxprs call it.
        request: From the options, which implementation is asked for and what each lacks.
        plain: The function in plain JAX. It runs where native code is missing or slower, and it
            gives the derivatives.
        native: The function for one device's arrays. Its first argument names the implementation.
        plain_off_cpu: Takes the place of `plain` on a GPU or a TPU, except in derivatives.
        fused: From the options and a call of `plain`, makes that call for a derivative.
    """

    name: str
    request: Callable[[Options], Request]
    plain: Callable[[Options, Arrays, Types], Arrays]
    native: Callable[[str, Options, Arrays, Types], Arrays]
    plain_off_cpu: Callable[[Options, Arrays, Types], Arrays] | None = None
    fused: Callable[[Options, Callable[[], Leaves]], Leaves] = lambda _, function: function()

    def __call__(self, options: Options, operands: Arrays, results: Types) -> Arrays:
        values, structure = jax.tree.flatten(operands)
        call = _Call(self, options, structure, tuple(sorted(results.items())))
        return call.named(_call_p.bind(*values, call=call, program=call.trace(values)))


@dataclasses.dataclass(frozen=True)
class _Call(Generic[Options]):
    """All that is static about a call. The primitives take and return the flattened dicts."""

    function: NativeFunction[Options]
    options: Options
    operands: PyTreeDef  # the tree's structure, which holds the names and the axes
    results: tuple[tuple[str, ArrayType], ...]  # in the order of their names

    def __repr__(self) -> str:
        return f"{self.function.name}({', '.join(dict(self.results))})"

    def named(self, values: Sequence[jax.Array]) -> Arrays:
        pairs = zip(self.results, values, strict=True)
        return {name: axes.NamedArray(value, result.axes) for (name, result), value in pairs}

    def run(self, implementation: str, operands: Arrays, is_off_cpu: bool = False) -> Arrays:
        results = dict(self.results)
        if implementation == "xla":
            plain = (is_off_cpu and self.function.plain_off_cpu) or self.function.plain
            found = plain(self.options, operands, results)
        else:
            found = self.function.native(implementation, self.options, operands, results)
        if not is_off_cpu:
            found = {name: axes.sum_examples_on_cpu(found[name], results[name]) for name in results}
        return {name: axes.to_type(found[name], result) for name, result in results.items()}

    def definition(self, *values: jax.Array) -> list[jax.Array]:
        """The call in plain JAX."""
        run, operands = functools.partial(self.run, "xla"), self.operands.unflatten(values)
        return jax.tree.leaves(sharding.run_automatic(run, operands, dict(self.results)))

    def trace(self, values: Sequence[jax.Array | jax.core.ShapedArray]) -> ClosedJaxpr:
        """The jaxpr that `_call_p` lowers to.

        It has to be a parameter of the primitive, because JAX looks through a program for any
        `custom_partitioning` before it lowers anything.
        """

        def on_device(operands: Arrays) -> Arrays:
            return self.named(_device_p.bind(*jax.tree.leaves(operands), call=self))

        def program(*values: jax.Array) -> Arrays:
            operands = self.operands.unflatten(values)
            return partitioning.partitioned(on_device, operands, dict(self.results))

        return jax.make_jaxpr(program)(*values)


def _abstract_results(
    *avals: jax.core.ShapedArray, call: _Call, **_: object
) -> list[jax.core.ShapedArray]:
    operands = call.operands.unflatten(avals)
    return list(sharding.abstract_results(operands, dict(call.results)).values())


def _lower_device(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, call: _Call, platform: str = ""
) -> Sequence[mlir.ir.Value]:
    module = ctx.module_context
    lowering = Lowering(module.backend, module.lowering_parameters.for_export)

    def run(*values: jax.Array) -> list[jax.Array]:
        operands, implementation = call.operands.unflatten(values), "xla"
        if platform and 0 not in axes.sizes(operands).values():
            request = call.function.request(call.options)
            choice = request.choose(platform, operands, dict(call.results), lowering)
            implementation = choice.implementation
        return jax.tree.leaves(call.run(implementation, operands, platform != "cpu"))

    return lower_without_mesh(run, ctx, *args)


def lower_without_mesh(
    function: Callable[..., Sequence[jax.Array]],
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
) -> Sequence[mlir.ir.Value]:
    """Lowers a function that takes and returns plain arrays, whatever mesh their types record."""

    def local(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    with jax.sharding.use_abstract_mesh(sharding.NO_MESH):
        ctx = ctx.replace(avals_in=local(ctx.avals_in), avals_out=local(ctx.avals_out))
        return mlir.lower_fun(function)(ctx, *args)


_device_p = Primitive("jaxlstm_device")
_device_p.multiple_results = True
_device_p.def_abstract_eval(_abstract_results)
mlir.register_lowering(_device_p, _lower_device)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(
        _device_p, functools.partial(_lower_device, platform=_platform), _platform
    )


def _lower_call(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, call: _Call, program: ClosedJaxpr
) -> Sequence[mlir.ir.Value]:
    # This raises if a named implementation is for another platform. Later, inside XLA's
    # partitioner, the error would lose its type.
    for platform in ctx.platforms or ctx.module_context.platforms:
        call.function.request(call.options).choose(platform)

    def run(*values: jax.Array) -> Sequence[jax.Array]:
        results = jaxpr_as_fun(program)(*values)
        if getattr(ctx.module_context.axis_context, "num_devices", None) == 1:
            return results  # nothing is left to partition, so the program's text says everything
        return cache_key.label(results, (repr(call), call.options, call.operands, call.results))

    return mlir.lower_fun(run)(ctx, *args)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: _Call, *values: jax.Array) -> Sequence[jax.Array]:
    return _call_p.bind(*values, call=call, program=call.trace(values))


def _run_call(*values: jax.Array, call: _Call, program: ClosedJaxpr) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(call, *values)


def _differentiate_call(
    primals: Leaves, tangents: Tangents, *, call: _Call, program: ClosedJaxpr
) -> tuple[Leaves, Leaves]:
    def definition(*values: jax.Array) -> Leaves:
        return call.function.fused(call.options, functools.partial(call.definition, *values))

    return forward_mode.jvp(definition, primals, tangents)


def _batch_call(
    _: object, values: Leaves, positions: Positions, *, call: _Call, program: ClosedJaxpr
) -> tuple[Leaves, Positions]:
    if all(position is None for position in positions):  # JAX calls this rule even then
        return _call_p.bind(*values, call=call, program=program), [None] * len(call.results)
    axis, operands = axes.add_mapped_axis(call.operands.unflatten(values), positions)
    types = {name: ArrayType((axis, *result.axes), result.dtype) for name, result in call.results}
    return jax.tree.leaves(call.function(call.options, operands, types)), [0] * len(types)


def _drop_unused_results(
    is_used: Sequence[bool], *others: Any
) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot see into a custom call, so it could not leave out what nobody reads."""
    equation = others[-1]  # newer versions of JAX pass the inputs' liveness before it
    if not any(is_used):
        return [False] * len(equation.invars), None
    if not all(is_used):
        call = equation.params["call"]
        call = dataclasses.replace(call, results=tuple(itertools.compress(call.results, is_used)))
        with equation.ctx.manager:
            program = call.trace([variable.aval for variable in equation.invars])
        equation = equation.replace(
            outvars=list(itertools.compress(equation.outvars, is_used)),
            params={"call": call, "program": program},
        )
    return [True] * len(equation.invars), equation


_call_p = Primitive("jaxlstm_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_abstract_results)
_call_p.def_impl(_run_call)
mlir.register_lowering(_call_p, _lower_call)
ad.primitive_jvps[_call_p] = _differentiate_call
batching.fancy_primitive_batchers[_call_p] = _batch_call
pe.dce_rules[_call_p] = _drop_unused_results
