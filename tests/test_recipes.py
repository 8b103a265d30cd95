"""The recipes of docs/other-libraries.md, each against its library's own layer."""

import pathlib
import re
import types

import backends
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close

PAGE = pathlib.Path(__file__).parents[1] / "docs/other-libraries.md"
X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)
KEY = jax.random.key(0)

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.fixture(scope="module")
def recipes():
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    return types.SimpleNamespace(**names)


def assert_alike(ours, theirs, params):
    """In their results and gradients. Ours must also run a kernel."""

    def lower(function):
        def loss(params):
            results = function(params)
            return sum(jnp.sin(array).sum() for array in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(loss, has_aux=True)).lower(params)

    fused = lower(ours)
    assert backends.ON_GPU or backends.targets(fused.as_text())
    assert_close(fused.compile()(params), lower(theirs).compile()(params))


@pytest.mark.parametrize("name", backends.sample(["LSTMCell", "GRUCell"], "GRUCell"))
def test_equinox(recipes, name):
    kind = getattr(eqx.nn, name)

    def scan(cell, xs):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        zero = jnp.zeros(5)
        return jax.lax.scan(step, (zero, zero) if kind is eqx.nn.LSTMCell else zero, xs)

    def batched(unroll):
        return lambda cell: jax.vmap(unroll, (None, 0))(cell, X)

    assert_alike(batched(recipes.unroll), batched(scan), kind(3, 5, key=KEY))


@backends.stress_only
def test_haiku(recipes):
    hk = recipes.hk
    state = hk.LSTMState(*np.random.default_rng(1).normal(size=(2, 6, 5)).astype(np.float32))
    ours = hk.transform(lambda: recipes.HaikuLSTM(5)(X, state))
    theirs = hk.transform(lambda: hk.dynamic_unroll(hk.LSTM(5), X, state))
    params, expected = jax.jit(lambda: (ours.init(KEY), theirs.init(KEY)))()
    assert jax.tree.structure(params) == jax.tree.structure(expected)
    assert_close(params, expected)
    params["lstm/linear"]["b"] = np.linspace(-1, 1, 20, dtype=np.float32)
    assert_alike(lambda p: ours.apply(p, None), lambda p: theirs.apply(p, None), params)


@pytest.mark.filterwarnings("ignore:.*destroy the mask information")
@pytest.mark.parametrize("is_bidirectional", backends.sample([False, True], True))
def test_keras(recipes, is_bidirectional, tmp_path):
    keras, rng = recipes.keras, np.random.default_rng(2)
    mask = rng.random((4, 6)) < 0.6

    def model(kind):
        inits = dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "zeros")
        layer = kind(5, return_sequences=True, return_state=True, **inits)
        layer = keras.layers.Bidirectional(layer) if is_bidirectional else layer
        inputs = keras.Input((6, 3)), keras.Input((6,), dtype="bool")
        return keras.Model(inputs, layer(inputs[0], mask=inputs[1]))

    model(recipes.KerasLSTM).save(tmp_path / "model.keras")
    ours, theirs = keras.models.load_model(tmp_path / "model.keras"), model(keras.layers.LSTM)
    params = [rng.normal(0, 0.5, weight.shape).astype(np.float32) for weight in ours.weights]

    def call(model):
        others = [variable.value for variable in model.non_trainable_variables]
        return lambda params: model.stateless_call(params, others, (X, mask))[0]

    assert_alike(call(ours), call(theirs), params)
