"""Joins an op's forward and backward passes into one function that takes every JAX transform.

The gradient is a `jax.custom_vjp`. Alone, that would refuse forward mode, and under `grad(vmap(f))`
it would form the weights' gradients once for each example. So a primitive, `_op_p`, stands for the
whole op, and sees those transforms first:

- `vmap` only names a new axis on the operands that it maps. The gradient of a shared weight lacks
  that axis as the weight does, and so the backward pass sums over it.
- A derivative takes `jax.vjp` in just the operands that have tangents, and `forward_mode.py` makes
  the result run in either direction.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxlstm._runtime import axes, forward_mode
from jaxlstm._runtime.axes import Arrays, Types
from jaxlstm._runtime.forward_mode import Leaves, Positions, Tangents

Options = TypeVar("Options")
Saved = TypeVar("Saved")  # the residuals


@dataclasses.dataclass(frozen=True)
class Op(Generic[Options, Saved]):
    """A differentiable function of named arrays, which may have any mapped axes.

    Below, `wanted` has the type of each gradient that is asked for, under its operand's name.

    Attributes:
        name: What jaxprs call it.
        forward: From the options, the operands and `wanted`, gives the results and the residuals.
            Each result has every mapped axis. If nothing is wanted, nothing need be saved.
        backward: From the options, the residuals, the results' cotangents and `wanted`, gives
            those gradients.
        tangents: From the options, the residuals and the tangents of the wanted operands, gives
            those of the results. Without it, or if it gives None, they come from transposing
            `backward`, which is as fast unless that has matrix products or expands its cotangents.
    """

    name: str
    forward: Callable[[Options, Arrays, Types], tuple[Arrays, Saved]]
    backward: Callable[[Options, Saved, Arrays, Types], Arrays]
    tangents: Callable[[Options, Saved, Arrays], Arrays | None] | None = None

    def __call__(self, options: Options, operands: Arrays) -> Arrays:
        values, structure = jax.tree.flatten(operands)
        call = _Call(self, options, tuple(sorted(operands)), structure)
        # The program is a parameter so that JAX can find the `custom_partitioning` in it.
        program, results = jax.make_jaxpr(call.run, return_shape=True)(*values)
        return jax.tree.unflatten(
            jax.tree.structure(results), _op_p.bind(*values, call=call, program=program)
        )


@dataclasses.dataclass(frozen=True)
class _Call(Generic[Options, Saved]):
    """All that is static about a call. The primitive takes and returns the flattened dicts."""

    op: Op[Options, Saved]
    options: Options
    names: tuple[str, ...]  # of the operands, in the order in which JAX flattens them
    operands: PyTreeDef  # the tree's structure, which holds their axes

    def __repr__(self) -> str:
        return self.op.name

    def run(self, *values: jax.Array) -> Arrays:
        return self.op.forward(self.options, self.operands.unflatten(values), {})[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient(
    call: _Call[Options, Saved], wanted: Types, operands: Arrays
) -> tuple[Arrays, Saved]:
    """The results, and the residuals, which only forward mode reads from here."""
    return call.op.forward(call.options, operands, wanted)


def _forward(
    call: _Call[Options, Saved], wanted: Types, operands: Arrays
) -> tuple[tuple[Arrays, Saved], Saved]:
    results, residuals = call.op.forward(call.options, operands, wanted)
    return (results, residuals), residuals


def _backward(
    call: _Call[Options, Saved], wanted: Types, residuals: Saved, cotangents: tuple[Arrays, Saved]
) -> tuple[dict[str, axes.NamedArray | None]]:
    of_results, _ = cotangents
    gradients = call.op.backward(call.options, residuals, of_results, wanted)
    return ({name: gradients.get(name) for name in call.names},)


_with_gradient.defvjp(_forward, _backward)


def _differentiate(
    primals: Leaves, tangents: Tangents, *, call: _Call, program: ClosedJaxpr
) -> tuple[Leaves, Leaves]:
    operands = call.operands.unflatten(primals)
    moving = {
        name: tangent
        for name, tangent in zip(call.names, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    wanted = {name: operands[name].type for name in moving}

    def named(values: Sequence[jax.Array]) -> Arrays:
        pairs = zip(wanted.items(), values, strict=True)
        return {name: axes.NamedArray(value, operand.axes) for (name, operand), value in pairs}

    def of_moving(*values: jax.Array) -> tuple[Leaves, object]:
        results, residuals = _with_gradient(call, wanted, operands | named(values))
        return jax.tree.leaves(results), residuals

    primals = [operands[name].value for name in moving]
    results, pull_back, residuals = jax.vjp(of_moving, *primals, has_aux=True)
    push = None
    if push_tangents := call.op.tangents:
        push = jax.tree_util.Partial(
            lambda saved, values: jax.tree.leaves(
                push_tangents(call.options, saved, named(values))
            ),
            residuals,
        )
    return results, forward_mode.push_forward(pull_back, push, list(moving.values()), results)


def _batch(
    _: object, values: Leaves, positions: Positions, *, call: _Call, program: ClosedJaxpr
) -> tuple[Leaves, Positions]:
    if all(position is None for position in positions):  # JAX calls this rule even then
        return _op_p.bind(*values, call=call, program=program), [None] * len(program.out_avals)
    _, operands = axes.add_mapped_axis(call.operands.unflatten(values), positions)
    return jax.tree.leaves(call.op(call.options, operands)), [0] * len(program.out_avals)


def _evaluate(*values: jax.Array, call: _Call, program: ClosedJaxpr) -> Sequence[jax.Array]:
    return jaxpr_as_fun(program)(*values)


_op_p = Primitive("jaxlstm_op")
_op_p.multiple_results = True
_op_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
_op_p.def_impl(_evaluate)
mlir.register_lowering(_op_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_op_p] = _differentiate
batching.fancy_primitive_batchers[_op_p] = _batch
