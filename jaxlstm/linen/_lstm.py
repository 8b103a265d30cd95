"""The LSTM layer for Linen."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlstm._cells.lstm import STANDARD
from jaxlstm._layers import cells
from jaxlstm._layers.initializers import Initializer, lecun_normal, orthogonal
from jaxlstm._layers.structure import LayerActivations, Merge, Structure
from jaxlstm._runtime.arguments import Implementation
from jaxlstm.linen._recurrent import Recurrent


class LSTM(Recurrent):
    """An LSTM of one or more layers, in one direction or both.

    It has the attributes, methods and parameter tree of `jaxlstm.nnx.LSTM`, but for these:

    Attributes:
        features: H, the number of units in each direction, or a sequence with each layer's H.
        deterministic: Whether dropout is off, unless a call says otherwise. While it is on, `apply`
            needs a `dropout` key.

    Example:
        >>> module, x = jaxlstm.linen.LSTM(8, num_layers=2), jnp.ones((2, 10, 3))
        >>> y = module.apply(module.init(jax.random.key(0), x), x)
    """

    _stack_type = cells.LSTMStack

    features: int | Sequence[int]
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool | Sequence[bool] = False
    merge: Merge = "concat"
    reverse: bool | Sequence[bool] = False
    # The cell
    use_bias: bool = True
    use_peepholes: bool = False
    projection_features: int | None = None
    activations: LayerActivations = STANDARD
    cell_clip: float | None = None
    learn_initial_state: bool = False
    # Dropout
    dropout_rate: float = 0.0
    locked_dropout: bool = False
    weight_dropout_rate: float = 0.0
    deterministic: bool = False
    # What a call takes
    time_major: bool = False
    requires: tuple[str, ...] = ()
    # Types and rounding
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    # Initial values
    kernel_init: Initializer = lecun_normal
    recurrent_kernel_init: Initializer = orthogonal
    bias_init: Initializer = jax.nn.initializers.zeros
    peephole_init: Initializer = jax.nn.initializers.zeros
    projection_init: Initializer = lecun_normal
    per_gate_init: bool = False
    forget_bias: float = 0.0
    # How it runs
    checkpoint_every: int | None = None
    implementation: Implementation = "auto"
    _structure: Structure | None = None  # only for the converters
