"""However a source is altered, its reader gives a layer that matches it, or refuses it.

Each alteration is a function of a sequence, put at a drawn place by a drawn means. Some change
nothing, some only large values, and some only act in training. The results are compared on input
that the readers have not seen, large values included, and in both modes.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sources import QuickLayers, X, layer_of, random_like, sequential
from torch.nn.utils import parametrize, prune

from jaxlstm import convert

EXAMPLES = int(os.environ.get("JAXLSTM_EXAMPLES", 2))
INPUT = X * np.float32([1, 1, 10, 100])[:, None, None]

# They take the arrays of every framework.
CHANGES = {
    "nothing": lambda a, training: a,
    "a copy": lambda a, training: a + 0,
    "a scale": lambda a, training: a * 1.01,
    "a shift": lambda a, training: a + 0.01,
    "a clamp": lambda a, training: a.clip(-20, 20),
    "a tight clamp": lambda a, training: a.clip(-0.6, 0.6),
    "the order of time": lambda a, training: a[:, np.roll(np.arange(a.shape[1]), 1)],
    "only in training": lambda a, training: a * 0.5 if training else a,
}
CHANGE = st.sampled_from(list(CHANGES))
KIND = st.sampled_from(["LSTM", "GRU"])


def drawn(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def alterations(means):
    return st.lists(st.tuples(st.sampled_from(list(means)), CHANGE), min_size=1, max_size=2)


def check(read, outputs, must_load):
    """`outputs` gives the source's y on `INPUT`, for each mode that it has."""
    try:
        converted = read()
    except (TypeError, ValueError):
        assert not must_load
        return
    layer = layer_of(converted)
    if "requires" in converted.settings:
        with pytest.raises(ValueError, match="always supplied"):
            layer(INPUT)
        return
    for expected in outputs():
        np.testing.assert_allclose(layer(INPUT), expected, atol=1e-4, equal_nan=False)


def torch_subclass(rnn, **methods):
    rnn.__class__ = type("Altered", (type(rnn),), methods)


def torch_override(name):
    def alter(rnn, change):
        inherited = getattr(type(rnn), name)
        torch_subclass(rnn, **{name: lambda m, x, *h: inherited(m, change(x, m.training), *h)})

    return alter


def torch_patch(rnn, change):
    forward = rnn.forward
    rnn.forward = lambda x, *state: forward(change(x, rnn.training), *state)


def torch_in_place(rnn, change):
    def hook(module, inputs, outputs):
        outputs[0].data.copy_(change(outputs[0], module.training))

    rnn.register_forward_hook(hook)


def torch_parametrize(rnn, change):
    class Changed(torch.nn.Module):
        def forward(self, weight):
            return change(weight, False)

    parametrize.register_parametrization(rnn, "weight_ih_l0", Changed())


TORCH_HOOKS = {
    "a hook before": lambda rnn, change: rnn.register_forward_pre_hook(
        lambda m, args: (change(args[0], m.training), *args[1:])
    ),
    "a hook after": lambda rnn, change: rnn.register_forward_hook(
        lambda m, _, outputs: (change(outputs[0], m.training), outputs[1])
    ),
    "a hook in place": torch_in_place,
}
TORCH_WEIGHTS = {
    "a parametrisation": torch_parametrize,
    "pruning": lambda rnn, _: prune.l1_unstructured(rnn, "weight_hh_l0", 0.3),
}
TORCH = {
    **TORCH_HOOKS,
    **TORCH_WEIGHTS,
    **{name: torch_override(name) for name in ("forward", "__call__", "_call_impl")},
    "a patch": torch_patch,
}


@drawn(30 * EXAMPLES)
@given(kind=KIND, changes=alterations(TORCH), training=st.booleans(), is_held=st.booleans())
def test_torch(kind, changes, training, is_held):
    torch.manual_seed(0)
    rnn = getattr(torch.nn, kind)(3, 5, batch_first=True)
    for means, change in sorted(changes, key=lambda pair: pair[0] not in TORCH_WEIGHTS):
        TORCH[means](rnn, CHANGES[change])
    source = (torch.nn.ModuleDict({"rnn": rnn}) if is_held else rnn).train(training)
    check(
        lambda: convert.from_torch(source),
        lambda: [rnn.train(mode)(torch.tensor(INPUT))[0].detach() for mode in (False, True)],
        must_load=all(
            means in TORCH_WEIGHTS or (means in TORCH_HOOKS and change in ("nothing", "a copy"))
            for means, change in changes
        ),
    )


def keras_override(keras, stack, change):
    class Altered(type(stack[0])):
        def call(self, sequences, initial_state=None, mask=None, training=False):
            return super().call(change(sequences, training), initial_state, mask, training)

    stack[0].__class__ = Altered


def keras_cell(keras, stack, change):
    class Altered(type(stack[0].cell)):
        def call(self, inputs, states, training=False):
            return super().call(change(inputs, training), states, training)

    stack[0].cell.__class__ = Altered


def keras_activation(keras, stack, change):
    def tanh(x):
        return change(jnp.tanh(x), False)

    stack[0].cell.activation = tanh


def keras_wrapper(keras, change, inner=None):
    class Wrapper(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def build(self, shape):
            if inner is not None:
                inner.build(shape)

        def call(self, x, training=False):
            return change(x if inner is None else self.inner(x), training)

    return Wrapper()


KERAS = {
    "call": keras_override,
    "the cell's call": keras_cell,
    "an activation": keras_activation,
    "a layer between": lambda keras, stack, change: stack.insert(1, keras_wrapper(keras, change)),
    "a wrapper": lambda keras, stack, change: stack.append(
        keras_wrapper(keras, change, stack.pop())
    ),
    "a nested model": lambda keras, stack, change: stack.append(
        keras.Sequential([keras_wrapper(keras, change), stack.pop()])
    ),
    "an identity": lambda keras, stack, _: stack.insert(1, keras.layers.Identity()),
}


@drawn(6 * EXAMPLES)
@given(kind=KIND, changes=alterations(KERAS))
@example(kind="GRU", changes=[("an activation", "a copy"), ("an identity", "nothing")])
def test_keras(keras, lenient, kind, changes):
    stack = [getattr(QuickLayers(keras), kind)(units) for units in (4, 2)]
    for means, change in changes:
        KERAS[means](keras, stack, CHANGES[change])
    model = sequential(keras, stack, steps=INPUT.shape[1])
    harmless = {("an activation", change) for change in ("nothing", "a copy", "a clamp")}
    check(
        lambda: convert.from_keras(model),
        lambda: [model(INPUT, training=mode) for mode in (False, True)],
        must_load=all(pair in harmless or pair[0] == "an identity" for pair in changes),
    )


def nnx_override(part):
    def alter(rnn, change):
        module = part(rnn)

        class Altered(type(module)):
            def __call__(self, *args, **options):
                return super().__call__(*args[:-1], change(args[-1], False), **options)

        object.__setattr__(module, "__class__", Altered)

    return alter


def nnx_frozen(rnn, change):
    linear = rnn.cell.dense_h
    linear.kernel = nnx.Variable(change(linear.kernel[...], False))


def nnx_computed(rnn, change):
    class Changed(nnx.Param):
        def get_value(self, **options):
            return change(super().get_value(**options), False)

    rnn.cell.dense_i.kernel = Changed(rnn.cell.dense_i.kernel[...])


def nnx_activation(rnn, change):
    rnn.cell.activation_fn = lambda a: change(jnp.tanh(a), False)


def nnx_promotion(rnn, change):
    rnn.cell.dense_i.promote_dtype = lambda arrays, dtype: (change(arrays[0], False), *arrays[1:])


NNX_WEIGHTS = {"a frozen weight": nnx_frozen, "a computed weight": nnx_computed}
NNX = {
    **NNX_WEIGHTS,
    "the RNN's call": nnx_override(lambda rnn: rnn),
    "the cell's call": nnx_override(lambda rnn: rnn.cell),
    "a linear layer's call": nnx_override(lambda rnn: rnn.cell.dense_i),
    "an activation": nnx_activation,
    "promotion": nnx_promotion,
}


@drawn(6 * EXAMPLES)
@given(kind=st.sampled_from([nnx.OptimizedLSTMCell, nnx.GRUCell]), changes=alterations(NNX))
@example(kind=nnx.GRUCell, changes=[(means, "a tight clamp") for means in NNX_WEIGHTS])
def test_nnx(kind, changes):
    zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], jax.nn.initializers.zeros)
    rnn = nnx.RNN(kind(3, 5, **zeros, rngs=nnx.Rngs(0)))
    nnx.update(rnn, random_like(nnx.state(rnn, nnx.Param)))
    for means, change in changes:
        NNX[means](rnn, CHANGES[change])
    check(
        lambda: convert.from_flax(rnn),
        lambda: [rnn(jnp.asarray(INPUT))],
        must_load=all(means in NNX_WEIGHTS for means, _ in changes),
    )
