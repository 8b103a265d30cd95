"""Each message that the FAQ quotes is one that its mistake gives."""

import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxlstm

PAGE = (pathlib.Path(__file__).parents[1] / "docs/faq.md").read_text("utf-8")
QUOTED = "".join(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)).splitlines()


def unpack(result):
    _carry, _y = result


def mistakes():
    """In the order of the page."""
    x, narrow = jnp.ones((3, 10, 8)), jnp.zeros((10, 32), jnp.bfloat16)
    weights = jaxlstm.LSTMWeights(jnp.ones((8, 128)), jnp.ones((32, 128)))
    layer = jaxlstm.nnx.LSTM(8, 32, rngs=nnx.Rngs(0))
    flax_layer = nnx.RNN(nnx.SimpleCell(8, 32, rngs=nnx.Rngs(0)))
    dropping = jaxlstm.linen.LSTM(32, num_layers=2, dropout_rate=0.1)

    def step(carry, x_t):
        return jaxlstm.lstm_step(x_t.astype(jnp.bfloat16), weights, carry)

    def quantised(x):
        return jaxlstm.lstm(x, jaxlstm.quantize(weights))[1].sum()

    return [
        lambda: unpack(layer(x)),
        lambda: layer(x.astype(jnp.int32)),
        lambda: layer(x.swapaxes(1, 2)),
        lambda: layer(x, mask=jnp.ones((10, 3), bool)),
        lambda: layer.step(x[:, 0], layer.initialize_carry(3)),
        lambda: layer(x, jnp.zeros((3, 32))),
        lambda: jax.lax.scan(step, (narrow, narrow), x),
        lambda: jaxlstm.lstm(x, jax.tree.map(jnp.transpose, weights)),
        lambda: layer(x, mask=jnp.ones((3, 10))),
        lambda: dropping.apply(dropping.init(jax.random.key(0), x, deterministic=True), x),
        lambda: nnx.RNN(layer)(x),
        lambda: nnx.Bidirectional(layer, nnx.clone(layer))(x),
        jaxlstm.fuse(lambda: flax_layer(x)),
        lambda: jaxlstm.cross_entropy(x, jnp.zeros_like(x)),
        lambda: jax.grad(quantised)(x),
        lambda: jax.export.export(jax.jit(jaxlstm.softmax), platforms=["cpu"])(jnp.ones((9, 999))),
    ]


def test_the_faq_quotes_real_errors():
    for message, mistake in zip(QUOTED, mistakes(), strict=True):
        with pytest.raises(Exception, match=re.escape(message)):
            jax.eval_shape(mistake)
