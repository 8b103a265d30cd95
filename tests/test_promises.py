"""The public signatures, and the checkpoints that every later release must open.

pinned/api.txt is a snapshot, so that no signature changes by accident. A deliberate change edits
it. The checkpoints beside it are never rewritten.
"""

import inspect
import pathlib
import pickle

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization
from oracle import assert_close

import jaxlstm

PINNED = pathlib.Path(__file__).with_name("pinned")
MODULES = [
    jaxlstm,
    jaxlstm.convert,
    jaxlstm.linen,
    jaxlstm.nnx,
    jaxlstm.tensorboard,
    jaxlstm.vecmath,
]
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3)
WHOLE = {"num_layers": 2, "bidirectional": True, "use_peepholes": True, "projection_features": 3}
RECIPE = {"bidirectional": (True, False), "learn_initial_state": True}

NNX = {
    "lstm": lambda rngs: jaxlstm.nnx.LSTM(3, 2, rngs=rngs),
    "whole_lstm": lambda rngs: jaxlstm.nnx.LSTM(3, 2, **WHOLE, rngs=rngs),
    "gru": lambda rngs: jaxlstm.nnx.GRU(3, 2, num_layers=2, bidirectional=True, rngs=rngs),
    "learned_state": lambda rngs: jaxlstm.nnx.LSTM(3, (4, 2), **RECIPE, rngs=rngs),
    "output": lambda rngs: jaxlstm.nnx.SoftmaxOutput(3, 5, rngs=rngs),
    "nnx_rnn": lambda rngs: jaxlstm.nnx.RNN(nnx.OptimizedLSTMCell(3, 2, rngs=rngs)),
}
LINEN = {
    "lstm": jaxlstm.linen.LSTM(2),
    "whole_lstm": jaxlstm.linen.LSTM(2, **WHOLE),
    "gru": jaxlstm.linen.GRU(2, num_layers=2, bidirectional=True),
    "learned_state": jaxlstm.linen.LSTM((4, 2), **RECIPE),
    "output": jaxlstm.linen.SoftmaxOutput(5),
    "linen_rnn": jaxlstm.linen.RNN(nn.OptimizedLSTMCell(2)),
}


def signature(function):
    """Without annotations, private arguments, or defaults that print an address."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(
            default, int | float | str | tuple | None
        ):
            default = getattr(default, "__name__", None) if isinstance(default, type) else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    if isinstance(function, type) and issubclass(function, nnx.Module):
        function = function.__init__  # its metaclass hides the signature
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [plain(p) for p in parameters if p.name not in ("parent", "_structure")]
    )


def surface():
    for module in MODULES:
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"{module.__name__}.{name}{signature(value)}"
            bases = getattr(value, "__mro__", ())
            own = {n for base in bases if base.__module__.startswith("jaxlstm") for n in vars(base)}
            for member in sorted(n for n in own if n == "__call__" or not n.startswith("_")):
                attribute = inspect.getattr_static(value, member)
                if member in inspect.signature(value).parameters or member == "scope":
                    continue
                if isinstance(attribute, property):
                    yield f"{module.__name__}.{name}.{member}"
                elif callable(method := getattr(value, member)):
                    yield f"{module.__name__}.{name}.{member}{signature(method)}"


def test_public_names_and_signatures():
    assert list(surface()) == (PINNED / "api.txt").read_text("utf-8").splitlines()


def restore(name, fresh):
    """The stored parameters, which must have the tree of `fresh`, and their output on X."""
    stored = serialization.msgpack_restore((PINNED / f"{name}.msgpack").read_bytes())
    assert jax.tree.map(np.shape, stored["params"]) == jax.tree.map(np.shape, fresh)
    return stored["params"], stored["y"]


@pytest.mark.parametrize("name", NNX)
def test_nnx_checkpoint(name):
    layer = NNX[name](nnx.Rngs(0))
    params, y = restore(name, nnx.to_pure_dict(nnx.state(layer, nnx.Param)))
    nnx.update(layer, jax.device_put(params))
    assert_close(layer(X), y)


@pytest.mark.parametrize("name", LINEN)
def test_linen_checkpoint(name):
    params, y = restore(name, LINEN[name].init(jax.random.key(0), X)["params"])
    assert_close(LINEN[name].apply({"params": params}, X), y)


@pytest.mark.parametrize(("name", "int8_input"), [("int8", True), ("int8_float_input", False)])
def test_quantised_stack_checkpoint(name, int8_input):
    """These are the checkpoint "gru", quantised. test_int8.py restores single layers."""
    floats = serialization.msgpack_restore((PINNED / "gru.msgpack").read_bytes())
    module, variables = LINEN["gru"], {"params": floats["params"]}
    target = jax.eval_shape(
        lambda: jaxlstm.linen.quantize(module, variables, X, int8_input=int8_input)
    )
    restored = serialization.from_bytes(target, (PINNED / f"{name}_gru.msgpack").read_bytes())
    np.testing.assert_allclose(module.apply(restored, X), floats["y"], atol=0.02)


def test_a_pickle_of_an_irregular_model_from_0_2_loads():
    converted, y = pickle.loads((PINNED / "irregular_converted.pickle").read_bytes())
    assert_close(jaxlstm.nnx.LSTM.from_converted(converted)(X), np.float32(y))


def test_two_loads_of_a_layer_from_before_a_setting_are_one_kind_of_tree():
    ones = jax.nn.initializers.ones
    layer = jaxlstm.nnx.GRU(3, 4, kernel_init=ones, recurrent_kernel_init=ones, rngs=nnx.Rngs(0))
    del vars(layer._settings)["peephole_init"]  # which the GRU of 0.2.0 lacked
    first, second = (pickle.loads(pickle.dumps(layer)) for _ in range(2))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    assert_close(mean(X), layer(X))


def test_pickles_from_0_1_load():
    carry, weights = pickle.loads((PINNED / "containers.pickle").read_bytes())
    assert (type(carry), type(weights)) == (jaxlstm.Carry, jaxlstm.LSTMWeights)
    assert (carry, weights) == ((1, 2), (3, 4, 5, None, None))
