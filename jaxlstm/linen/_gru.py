"""The GRU layer for Linen."""

import dataclasses

from jaxlstm._cells.gru import STANDARD
from jaxlstm._layers import cells
from jaxlstm._layers.structure import LayerActivations
from jaxlstm.linen._recurrent import Recurrent


class GRU(Recurrent):
    """A GRU of one or more layers, in one direction or both.

    It has the attributes, methods and parameter tree of `jaxlstm.nnx.GRU`, but for these:

    Attributes:
        features: H, the number of units in each direction, or a sequence with each layer's H.
        deterministic: Whether dropout is off, unless a call says otherwise. While it is on, `apply`
            needs a `dropout` key.

    Examples:
        >>> module, x = jaxlstm.linen.GRU(8, num_layers=2), jnp.ones((2, 10, 3))
        >>> y = module.apply(module.init(jax.random.key(0), x), x)
    """

    _stack_type = cells.GRUStack

    _: dataclasses.KW_ONLY
    reset_after: bool = True
    activations: LayerActivations = STANDARD
