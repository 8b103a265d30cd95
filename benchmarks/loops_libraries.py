"""A training step in each of five libraries, around the library's own recurrent layer."""

import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

Shape = tuple[int, int, int]
Step = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and its arguments


def sequences(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def training(apply: Callable[[Any, jax.Array], jax.Array], params: Any, x: np.ndarray) -> Step:
    optimizer = optax.sgd(0.1, momentum=0.9)

    def train_step(params: Any, state: Any, x: jax.Array) -> Any:
        gradients = jax.grad(lambda params: ((apply(params, x) - x) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    return train_step, (params, optimizer.init(params), x)


def linen(shape: Shape) -> Step:
    steps, rows, units = shape
    model, x = nn.RNN(nn.GRUCell(units)), sequences(rows, steps, units)
    return training(model.apply, jax.jit(model.init)(jax.random.key(0), x), x)


def flax_nnx(shape: Shape) -> Step:
    steps, rows, units = shape
    model = nnx.RNN(nnx.OptimizedLSTMCell(units, units, rngs=nnx.Rngs(0)))
    definition, params, rest = nnx.split(model, nnx.Param, ...)

    def apply(params: nnx.State, x: jax.Array) -> jax.Array:
        return nnx.merge(definition, params, rest, copy=True)(x)

    return training(apply, params, sequences(rows, steps, units))


def haiku(shape: Shape) -> Step:
    @hk.without_apply_rng
    @hk.transform
    def model(x: jax.Array) -> jax.Array:
        core = hk.LSTM(x.shape[-1])
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    x = sequences(*shape)
    return training(model.apply, jax.jit(model.init)(jax.random.key(0), x), x)


def equinox(shape: Shape) -> Step:
    steps, rows, units = shape

    def one_sequence(cell: eqx.nn.GRUCell, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, x: (cell(x, h),) * 2, jax.numpy.zeros(units), x)[1]

    cell = eqx.nn.GRUCell(units, units, key=jax.random.key(0))
    return training(jax.vmap(one_sequence, (None, 0)), cell, sequences(rows, steps, units))


def keras(shape: Shape) -> Step:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    steps, rows, units = shape
    layer, x = keras.layers.LSTM(units, return_sequences=True), sequences(rows, steps, units)
    layer.build(x.shape)
    others = [variable.value for variable in layer.non_trainable_variables]
    params = [variable.value for variable in layer.trainable_variables]
    return training(lambda params, x: layer.stateless_call(params, others, x)[0], params, x)


STEPS = {
    "Linen GRU": linen,
    "NNX LSTM": flax_nnx,
    "Haiku LSTM": haiku,
    "Equinox GRU": equinox,
    "Keras LSTM": keras,
}
