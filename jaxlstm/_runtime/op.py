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
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxlstm._runtime import axes, forward_mode
from jaxlstm._runtime.axes import Arrays, Types


@dataclasses.dataclass(frozen=True)
class Op:
    """A differentiable function of named arrays, which may have any mapped axes.

    Below, `wanted` has the type of each gradient that is asked for, under its operand's name.

    Attributes:
        name: What jaxprs call it.
        forward: From the options, the operands and `wanted`, gives the results and the residuals.
            Each result has every mapped axis. If nothing is wanted, nothing need be saved.
        backward: From the options, the residuals, the results' cotangents and `wanted`, gives
            those gradients.
    """

    name: str
    forward: Callable[[Any, Arrays, Types], tuple[Arrays, Any]]
    backward: Callable[[Any, Any, Arrays, Types], Arrays]

    def __call__(self, options: Any, operands: Arrays) -> Arrays:
        values, structure = jax.tree.flatten(operands)
        call = _Call(self, options, tuple(sorted(operands)), structure)
        # The program is a parameter so that JAX can find the `custom_partitioning` in it.
        program, results = jax.make_jaxpr(call.run, return_shape=True)(*values)
        return jax.tree.unflatten(
            jax.tree.structure(results), _op_p.bind(*values, call=call, program=program)
        )


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static about a call. The primitive takes and returns the flattened dicts."""

    op: Op
    options: Any
    names: tuple[str, ...]  # of the operands, in the order in which JAX flattens them
    operands: Any  # the tree's structure, which holds their axes

    def __repr__(self) -> str:
        return self.op.name

    def run(self, *values: jax.Array) -> Arrays:
        operands = self.operands.unflatten(values)
        types = {name: array.type for name, array in operands.items()}
        floats = {
            name: own for name, own in types.items() if jnp.issubdtype(own.dtype, jnp.floating)
        }
        return _with_gradient(self, floats, operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient(call: _Call, wanted: Types, operands: Arrays) -> Arrays:
    return call.op.forward(call.options, operands, {})[0]


def _forward(call: _Call, wanted: Types, operands: Arrays) -> tuple[Arrays, Any]:
    return call.op.forward(call.options, operands, wanted)


def _backward(call: _Call, wanted: Types, residuals: Any, cotangents: Arrays) -> Any:
    gradients = call.op.backward(call.options, residuals, cotangents, wanted)
    return ({name: gradients.get(name) for name in call.names},)


_with_gradient.defvjp(_forward, _backward)


def _differentiate(primals: Any, tangents: Any, *, call: _Call, program: Any) -> Any:
    operands = call.operands.unflatten(primals)
    moving = {
        name: tangent
        for name, tangent in zip(call.names, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    wanted = {name: operands[name].type for name in moving}

    def of_moving(*values: jax.Array) -> Sequence[jax.Array]:
        pairs = zip(wanted.items(), values, strict=True)
        given = {name: axes.NamedArray(value, own.axes) for (name, own), value in pairs}
        return jax.tree.leaves(_with_gradient(call, wanted, operands | given))

    results, pull_back = jax.vjp(of_moving, *(operands[name].value for name in moving))
    return results, forward_mode.push_forward(pull_back, list(moving.values()), results)


def _batch(_: Any, values: Any, positions: Any, *, call: _Call, program: Any) -> Any:
    if all(position is None for position in positions):  # JAX calls this rule even then
        return _op_p.bind(*values, call=call, program=program), [None] * len(program.out_avals)
    _, operands = axes.add_mapped_axis(call.operands.unflatten(values), positions)
    return jax.tree.leaves(call.op(call.options, operands)), [0] * len(program.out_avals)


def _evaluate(*values: jax.Array, call: _Call, program: Any) -> Sequence[jax.Array]:
    return jaxpr_as_fun(program)(*values)


_op_p = Primitive("jaxlstm_op")
_op_p.multiple_results = True
_op_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
_op_p.def_impl(_evaluate)
mlir.register_lowering(_op_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_op_p] = _differentiate
batching.fancy_primitive_batchers[_op_p] = _batch
