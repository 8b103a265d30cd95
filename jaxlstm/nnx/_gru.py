"""The GRU layer for NNX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxlstm._cells.gru import STANDARD
from jaxlstm._layers import cells
from jaxlstm._layers.initializers import Initializer, lecun_normal, orthogonal
from jaxlstm._layers.structure import LayerActivations, Merge, Structure
from jaxlstm._runtime.arguments import Implementation
from jaxlstm.nnx._recurrent import Recurrent


class GRU(Recurrent):
    """A GRU of one or more layers, in one direction or both.

    It has the methods of `jaxlstm.nnx.LSTM`, and those of its arguments that apply. The parameters
    of each layer and direction are fields of `jaxlstm.GRUWeights`, and its carry is one array.

    Args:
        use_bias: Whether there are `bias` and `recurrent_bias`.
        reset_after: As in `jaxlstm.gru`. If it is False, there is no `recurrent_bias`.
        activations: As in `jaxlstm.gru`.
        learn_initial_state: Whether a call without a carry starts from the parameter `initial_h`.
        bias_init: The initialiser of both [3H] biases.
        forget_bias: What is added to the bias of z, the gate that keeps the old h.

    Examples:
        >>> layer = jaxlstm.nnx.GRU(3, 8, num_layers=2, rngs=nnx.Rngs(0))
        >>> y = layer(jnp.ones((2, 10, 3)))
    """

    _stack_type = cells.GRUStack

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        *,
        # The stack
        num_layers: int = 1,
        bidirectional: bool | Sequence[bool] = False,
        merge: Merge = "concat",
        reverse: bool | Sequence[bool] = False,
        # The cell
        use_bias: bool = True,
        reset_after: bool = True,
        activations: LayerActivations = STANDARD,
        learn_initial_state: bool = False,
        # Dropout
        dropout_rate: float = 0.0,
        locked_dropout: bool = False,
        weight_dropout_rate: float = 0.0,
        # What a call takes
        time_major: bool = False,
        requires: tuple[str, ...] = (),
        # Types and rounding
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        # Initial values
        kernel_init: Initializer = lecun_normal,
        recurrent_kernel_init: Initializer = orthogonal,
        bias_init: Initializer = jax.nn.initializers.zeros,
        per_gate_init: bool = False,
        forget_bias: float = 0.0,
        # How it runs
        checkpoint_every: int | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
        _structure: Structure | None = None,  # see `_layers/structure.py`
    ) -> None:
        self._build(locals())
