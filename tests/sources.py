"""What the tests of the readers share, to make a source and to run it."""

import jax
import numpy as np
import torch

import jaxlstm

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)


def layer_of(converted, **settings):
    return getattr(jaxlstm.nnx, converted.cell.upper()).from_converted(converted, **settings)


def run(converted, x=X, **options):
    layer = layer_of(converted)
    return jax.jit(lambda x: layer(x, **options))(x)


def run_torch(module):
    return module(torch.from_numpy(X))[0].detach().numpy()


def random_like(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(np.float32), tree)


class QuickLayers:
    """Keras's layers. The recurrent ones return sequences, and have no initialiser to compile."""

    def __init__(self, keras):
        self._layers = keras.layers

    def __getattr__(self, name):
        kind, settings = getattr(self._layers, name), {}
        if name.startswith(("LSTM", "GRU")):
            settings = dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "zeros")
        if name in ("LSTM", "GRU", "RNN"):
            settings["return_sequences"] = True
        return lambda *args, **given: kind(*args, **settings | given)


def sequential(keras, stack, steps=None):
    model = keras.Sequential([keras.Input((steps, 3)), *stack])
    model.set_weights(random_like(model.get_weights()))
    return model
