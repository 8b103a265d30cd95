"""JAX's default random keys as the pairs of integers that they are, so that noise is native too."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.random import threefry_prng_impl as threefry

from jaxlstm._loops import equations
from jaxlstm._loops.types import Equation

Value = TypeVar("Value")
Rewrite = Callable[..., jax.Array | Sequence[jax.Array]]  # from an equation and its operands

_KEY = "key<fry>"
_ARRANGING = (
    *("slice", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "copy"),
    *("split", "stack", "unstack", "concatenate", "random_clone"),
)


def is_key(value: object) -> bool:
    return str(getattr(value, "dtype", "")) == _KEY


def unwrapped(value: Value) -> Value | jax.Array:
    return jax.random.key_data(value) if isinstance(value, jax.Array) and is_key(value) else value


def wrapped(value: jax.Array, like: jax.core.AbstractValue) -> jax.Array:
    return _wrap(value) if is_key(like) else value


def without_keys(body: ClosedJaxpr) -> ClosedJaxpr:
    """The same step, taking and returning each key's data."""
    if not any(map(is_key, (*body.in_avals, *body.out_avals))):
        return body

    def run(*operands: jax.Array) -> list[jax.Array]:
        return list(map(unwrapped, jaxpr_as_fun(body)(*map(wrapped, operands, body.in_avals))))

    types = jax.make_jaxpr(lambda *operands: list(map(unwrapped, operands)))(*body.in_avals)
    return jax.make_jaxpr(run)(*types.out_avals)


def rewrite_for(equation: Equation) -> Rewrite | None:
    """Each unwraps its operands and wraps its results, and `equations.flatten` cancels those."""
    name = equation.primitive.name
    if name == "random_seed" and is_key(equation.outvars[0].aval):
        return _seed
    if not (equation.invars and is_key(equation.invars[0].aval)):
        return None
    return _arrange if name in _ARRANGING else _DRAWING.get(name)


def _wrap(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _for_each(function: Callable[..., jax.Array], rank: int) -> Callable[..., jax.Array]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


def _arrange(equation: Equation, *keys: jax.Array) -> list[jax.Array]:
    if equation.primitive.name == "random_clone":
        return list(keys)
    each_word = jax.vmap(functools.partial(equations.apply, equation), -1, -1)
    return list(map(_wrap, each_word(*map(unwrapped, keys))))


def _seed(_: Equation, seeds: jax.Array) -> jax.Array:
    return _wrap(_for_each(threefry.seed, seeds.ndim)(seeds))


def _split(equation: Equation, keys: jax.Array) -> jax.Array:
    split = _for_each(lambda key: threefry.split(key, equation.params["shape"]), keys.ndim)
    return _wrap(split(unwrapped(keys)))


def _fold_in(equation: Equation, keys: jax.Array, numbers: jax.Array) -> jax.Array:
    shape = equation.outvars[0].aval.shape
    pairs = jnp.broadcast_to(unwrapped(keys), (*shape, 2)), jnp.broadcast_to(numbers, shape)
    return _wrap(_for_each(threefry.fold_in, len(shape))(*pairs))


def _bits(equation: Equation, keys: jax.Array) -> jax.Array:
    width, shape = equation.params["bit_width"], equation.params["shape"]
    return _for_each(lambda key: threefry.random_bits(key, width, shape), keys.ndim)(
        unwrapped(keys)
    )


_DRAWING: dict[str, Rewrite] = {
    "random_split": _split,
    "random_fold_in": _fold_in,
    "random_bits": _bits,
}
