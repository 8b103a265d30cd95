"""The LSTM layer for Linen."""

import dataclasses

import jax

from jaxlstm._cells.lstm import STANDARD
from jaxlstm._layers import cells
from jaxlstm._layers.initializers import Initializer, lecun_normal
from jaxlstm._layers.structure import LayerActivations
from jaxlstm.linen._recurrent import Recurrent


class LSTM(Recurrent):
    """An LSTM of one or more layers, in one direction or both.

    It has the attributes, methods and parameter tree of `jaxlstm.nnx.LSTM`, but for these:

    Attributes:
        features: H, the number of units in each direction, or a sequence with each layer's H.
        deterministic: Whether dropout is off, unless a call says otherwise. While it is on, `apply`
            needs a `dropout` key.

    Examples:
        >>> module, x = jaxlstm.linen.LSTM(8, num_layers=2), jnp.ones((2, 10, 3))
        >>> y = module.apply(module.init(jax.random.key(0), x), x)
    """

    _stack_type = cells.LSTMStack

    _: dataclasses.KW_ONLY
    use_peepholes: bool = False
    projection_features: int | None = None
    activations: LayerActivations = STANDARD
    cell_clip: float | None = None
    peephole_init: Initializer = jax.nn.initializers.zeros
    projection_init: Initializer = lecun_normal
