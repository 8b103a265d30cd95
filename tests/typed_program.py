"""A user's program, which test_types.py gives to mypy. It is never run.

Each mistake is marked with the error that it must cause, and no other line may cause one.
"""

from typing import Any, assert_type

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxlstm

Array = jax.Array
StackCarry = tuple[Any, ...]


def functions(x: Array, matrix: Array, implementation: jaxlstm.Implementation) -> None:
    weights, of_gru = jaxlstm.LSTMWeights(matrix, matrix), jaxlstm.GRUWeights(matrix, matrix)
    assert_type(weights.kernel, Array)
    assert_type(jaxlstm.quantize(weights).kernel, jaxlstm.QuantizedMatrix)
    assert_type(jaxlstm.zero_carry(weights), jaxlstm.Carry)
    assert_type(jaxlstm.zero_carry(of_gru), Array)
    assert_type(jaxlstm.lstm(x, jaxlstm.quantize(weights)), tuple[jaxlstm.Carry, Array])
    assert_type(jaxlstm.gru(x, of_gru, implementation=implementation), tuple[Array, Array])
    mixed = jaxlstm.LSTMWeights(np.ones((3, 4)), matrix, bias=np.ones(4))
    jaxlstm.lstm(x, mixed, activations=("sigmoid", jnp.tanh, ("elu", 0.5)))

    jaxlstm.lstm(x, weights, implementation="cudnn")  # error: arg-type
    jaxlstm.gru(x, of_gru, implementation="cudnn")  # error: arg-type
    jaxlstm.vecmath.exp(x, implementation="cudnn")  # error: arg-type
    jaxlstm.softmax(x, implementation="cudnn")  # error: arg-type
    jaxlstm.cross_entropy(x, x, implementation="cudnn")  # error: arg-type
    jaxlstm.lstm(x, of_gru)  # error: arg-type
    jaxlstm.LSTMWeights(matrix, matrix, bias="zeros")  # error: arg-type
    jaxlstm.lsmt(x, weights)  # error: attr-defined


def nnx_layers(x: Array, carry: jaxlstm.Carry, rngs: nnx.Rngs) -> None:
    layer = jaxlstm.nnx.LSTM(3, [8, 4], bidirectional=True, merge="sum", rngs=rngs)
    assert_type(layer(x, deterministic=True, rngs=rngs), Array)
    assert_type(layer(x, layer.initialize_carry(2), return_carry=False), Array)
    assert_type(layer(x, return_carry=True), tuple[StackCarry, Array])
    assert_type(layer(x, carry, return_carry=True), tuple[jaxlstm.Carry, Array])
    assert_type(layer(x, return_layers=True), tuple[Array, ...])
    assert_type(layer.step(carry, x), tuple[jaxlstm.Carry, Array])
    assert_type(jaxlstm.nnx.quantize(layer), jaxlstm.nnx.LSTM)
    layer.layer_0.kernel[...] = x
    assert_type(jaxlstm.nnx.GRU(3, 8, rngs=rngs)(x, x, return_carry=True), tuple[Array, Array])

    jaxlstm.nnx.LSTM(3, 8, dropout=0.1, rngs=rngs)  # error: call-arg
    jaxlstm.nnx.GRU(3, 8, use_peepholes=True, rngs=rngs)  # error: call-arg
    jaxlstm.nnx.LSTM(3, 8, implementation="cudnn", rngs=rngs)  # error: arg-type
    jaxlstm.nnx.SoftmaxOutput(3, 8, implementation="cudnn", rngs=rngs)  # error: arg-type
    jaxlstm.nnx.GRU(3, 8, merge="add", rngs=rngs)  # error: arg-type
    layer(x, lengths=x)  # error: call-overload


def linen_layers(x: Array, carry: jaxlstm.Carry, variables: dict[str, Any]) -> None:
    layer = jaxlstm.linen.LSTM(8, 2, dropout_rate=0.1, name="encoder").bind(variables)
    assert_type(layer(x, deterministic=True), Array)
    assert_type(layer(x, return_carry=True), tuple[StackCarry, Array])
    assert_type(layer(x, carry, return_carry=True), tuple[jaxlstm.Carry, Array])
    assert_type(jaxlstm.linen.GRU(8)(x, return_layers=True), tuple[Array, ...])

    jaxlstm.linen.LSTM(8, dropout=0.1)  # error: call-arg
    jaxlstm.linen.GRU(8, use_peepholes=True)  # error: call-arg
    jaxlstm.linen.SoftmaxOutput(8, implementation="cudnn")  # error: arg-type
    jaxlstm.linen.LSTM(8, implementation="cudnn")  # error: arg-type
    layer(x, lengths=x)  # error: call-overload
