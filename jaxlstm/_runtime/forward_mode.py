"""Forward-mode derivatives for a function whose gradient is a `jax.custom_vjp`.

A backward pass is a linear map from cotangents of the results to those of the operands, and its
transpose takes tangents the other way. `_tangents_p` stands for that transpose:

- Under `grad`, JAX transposes it back, and the native backward pass runs.
- Under `jvp`, it is evaluated in plain JAX, from the residuals of the native forward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir

Item = TypeVar("Item")
Result = TypeVar("Result")
Leaves = Sequence[jax.Array]
Tangents = Sequence[jax.Array | ad.Zero]
Positions = Sequence[int | None]  # of the mapped axis in each array
Linear = Callable[[Leaves, Leaves], Leaves]  # from residuals, and the arrays in which it is linear


def jvp(
    function: Callable[..., Result], primals: Leaves, tangents: Tangents
) -> tuple[Result, Result]:
    """`jax.jvp` for a primitive's rule, where a tangent may be a symbolic zero."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: jax.Array) -> Result:
        given = dict(zip(moving, values, strict=True))
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def push_forward(
    pull_back: Callable[[Leaves], Leaves],
    push: Callable[[Leaves], Leaves] | None,
    tangents: Leaves,
    results: Leaves,
) -> Leaves:
    """The tangents of `results`, from those of the operands.

    Args:
        pull_back: What `jax.vjp` returned for a function that takes the operands one by one, and
            returns a list.
        push: Its transpose, from one list to another, as a pytree of residuals. If it is None, or
            gives an empty list, JAX works that out.
        tangents: One for each operand.
        results: The function's.
    """
    residuals, structure = jax.tree.flatten((pull_back, push))
    types = tuple(jax.typeof(result).to_tangent_aval() for result in results)

    def pulled(residuals: Leaves, cotangents: Leaves) -> Leaves:
        pull_back, _ = jax.tree.unflatten(structure, residuals)
        return list(pull_back(list(cotangents)))

    def pushed(residuals: Leaves, tangents: Leaves) -> Leaves:
        _, push = jax.tree.unflatten(structure, residuals)
        if push is not None and (found := push(tangents)):
            return found
        zeros = [ad.zeros_like_aval(aval) for aval in types]
        return jax.vjp(functools.partial(pulled, residuals), zeros)[1](list(tangents))[0]

    return _Derivative(pushed, pulled, len(residuals), types).bind([*residuals, *tangents])


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A linear map in both directions.

    Attributes:
        push: From the operands' tangents to the results'.
        pull: From the results' cotangents to the operands'.
        residual_count: How many of the primitive's arguments are residuals. Tangents follow.
        types: The abstract values of the results' tangents.
    """

    push: Linear
    pull: Linear
    residual_count: int
    types: tuple[Any, ...]

    def __repr__(self) -> str:
        return "derivative"

    def split(self, args: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        return list(args[: self.residual_count]), list(args[self.residual_count :])

    def definition(self, *args: jax.Array) -> Leaves:
        return self.push(*self.split(args))

    def bind(self, args: Leaves) -> Leaves:
        # `push` may make native calls. JAX must find their `custom_partitioning` before it lowers
        # anything, and it does in this jaxpr, which is much quicker to trace than that of `push`.
        transposed = jax.make_jaxpr(self.pull)(self.split(args)[0], list(self.types))
        return _tangents_p.bind(*args, derivative=self, transposed=transposed)


def _evaluate(*args: jax.Array, derivative: _Derivative, transposed: ClosedJaxpr) -> Leaves:
    return derivative.definition(*args)


def _differentiate(primals: Leaves, tangents: Tangents, **params: Any) -> tuple[Leaves, Leaves]:
    return jvp(lambda *args: _evaluate(*args, **params), primals, tangents)


def _transpose(
    cotangents: Tangents, *args: jax.Array, derivative: _Derivative, transposed: ClosedJaxpr
) -> Sequence[jax.Array | None]:
    residuals, tangents = derivative.split(args)
    gradients = jaxpr_as_fun(transposed)(*residuals, *map(ad.instantiate_zeros, cotangents))
    pairs = zip(tangents, gradients, strict=True)
    return [None] * len(residuals) + [g if ad.is_undefined_primal(t) else None for t, g in pairs]


def _batch(
    axis: Any, args: Leaves, positions: Positions, *, derivative: _Derivative, **params: object
) -> tuple[Leaves, Positions]:
    if all(position is None for position in positions):  # JAX calls this rule even then
        results = _tangents_p.bind(*args, derivative=derivative, **params)
        return results, [None] * len(results)
    args = [a if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(args, positions, strict=True)]
    of_residuals, of_tangents = derivative.split([None if i is None else 0 for i in positions])

    def pull(residuals: Leaves, cotangents: Leaves) -> Leaves:
        gradients = jax.vmap(derivative.pull, (of_residuals, 0))(residuals, cotangents)
        return [g.sum(0) if i is None else g for g, i in zip(gradients, of_tangents, strict=True)]

    mapped = _Derivative(
        jax.vmap(derivative.push, (of_residuals, of_tangents)),
        pull,
        derivative.residual_count,
        tuple(unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in derivative.types),
    )
    return mapped.bind(args), [0] * len(mapped.types)


_tangents_p = Primitive("jaxlstm_tangents")
_tangents_p.multiple_results = True
_tangents_p.def_abstract_eval(lambda *_, derivative, transposed: derivative.types)
_tangents_p.def_impl(_evaluate)
mlir.register_lowering(_tangents_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_tangents_p] = _differentiate
ad.primitive_transposes[_tangents_p] = _transpose
batching.fancy_primitive_batchers[_tangents_p] = _batch
