"""The layers' default initialisers, and what a layer does to the result of any initialiser.

The defaults are functions of this module, because `pickle` cannot store the closures that
`jax.nn.initializers` makes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlstm._runtime import sharding

Initializer = Callable[..., jax.Array]
Shape = tuple[int, ...]


def lecun_normal(key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


def orthogonal(key: jax.Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """JAX's, except that `vmap` draws one matrix after another.

    On a CPU, a batched QR decomposition waits for threads of the pool that it runs in. Several of
    them at once can take all the threads, and then wait forever.
    """

    @jax.custom_batching.custom_vmap
    def draw(key: jax.Array) -> jax.Array:
        return jax.nn.initializers.orthogonal()(key, shape, dtype)

    @draw.def_vmap
    def draw_each(count: int, is_mapped: list[bool], keys: jax.Array) -> tuple[jax.Array, bool]:
        matrices = jax.lax.map(draw, sharding.replicated(keys, keys.ndim))
        placement = jax.typeof(keys).sharding
        return jax.sharding.reshard(matrices, placement) if any(placement.spec) else matrices, True

    return draw(key)


def inside_boxes(function: Callable[..., jax.Array], *values: Any) -> Any:
    """Applies the function to some initialisers' arrays. The result has the first one's box.

    Flax's `with_partitioning` puts an array in a box, of which NNX and Linen each have their kind.
    """
    first = values[0]
    if hasattr(first, "unbox"):  # Linen's box, told apart without importing Flax
        return jax.tree.map(function, *values)
    if hasattr(first, "raw_value"):  # NNX's box is no pytree
        return dataclasses.replace(first, raw_value=function(*(box.raw_value for box in values)))
    return function(*values)


def for_each_gate(init: Initializer, gates: int) -> Initializer:
    """Draws each gate's block of columns by itself."""

    def draw(key: jax.Array, shape: Shape, dtype: DTypeLike) -> jax.Array:
        block = shape[0], shape[1] // gates
        blocks = [init(key, block, dtype) for key in jax.random.split(key, gates)]
        return inside_boxes(lambda *arrays: jnp.concatenate(arrays, axis=1), *blocks)

    return draw


def with_forget_bias(init: Initializer, gates: int, amount: float) -> Initializer:
    """Adds to the second gate, which keeps the memory: it is the LSTM's f and the GRU's z."""

    def draw(key: jax.Array, shape: Shape, dtype: DTypeLike) -> jax.Array:
        is_second = jnp.arange(shape[0]) // (shape[0] // gates) == 1
        bias = init(key, shape, dtype)
        return inside_boxes(lambda array: jnp.where(is_second, array + amount, array), bias)

    return draw


def of_key(init: Initializer, shape: Shape, dtype: DTypeLike) -> Initializer:
    """A function of the random key alone."""
    # The orthogonal initialiser needs a QR decomposition, which 16-bit types lack.
    wide = jnp.float32 if jnp.dtype(dtype).itemsize == 2 else dtype
    return lambda key: inside_boxes(lambda array: jnp.asarray(array, dtype), init(key, shape, wide))
