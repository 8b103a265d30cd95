"""The LSTM layer for NNX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxlstm._cells.lstm import STANDARD
from jaxlstm._layers import cells, stack
from jaxlstm.nnx._recurrent import Recurrent


class LSTM(Recurrent):
    """An LSTM of one or more layers, in one direction or both.

    The parameters of layer k are `layer_{k}` and, if bidirectional, `layer_{k}_reverse`. Each holds
    those fields of `jaxlstm.LSTMWeights` that the layer uses.

    Args:
        in_features: D, the size of the input's last axis.
        hidden_features: H, the number of units in each layer and direction.
        num_layers: How many layers are stacked.
        bidirectional: Whether each layer also reads backward.
        merge: How a bidirectional layer joins its directions. "concat" lays them side by side,
            forward first, and "sum" adds them. "separate" is "concat" between layers, but makes y
            a (forward, backward) pair.
        reverse: Whether a layer of one direction reads backward. y stays in input order.
        dropout_rate: Dropout between layers, in [0, 1). `eval()` turns it off.
        use_bias: Whether the gates have a bias.
        use_peepholes: Whether the gates also read c.
        projection_features: P, the size to which h is projected, or None.
        activations: As in `jaxlstm.lstm`.
        cell_clip: As in `jaxlstm.lstm`.
        time_major: Whether sequences are [T, *batch, ...] and not [*batch, T, ...].
        dtype: The type to compute in. The default promotes the input's with `param_dtype`.
        param_dtype: The parameters' type.
        kernel_init: The initialiser of each [D, 4H] kernel.
        recurrent_kernel_init: That of each [H, 4H] recurrent kernel.
        bias_init: That of each [4H] bias.
        peephole_init: That of each [3, H] array of peepholes.
        projection_init: That of each [H, P] projection.
        precision: As in `jaxlstm.lstm`.
        checkpoint_every: As in `jaxlstm.lstm`.
        implementation: As in `jaxlstm.lstm`.
        rngs: The source of `params` keys, and of `dropout` keys if there is dropout.
    """

    _stack_type = cells.LSTMStack

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        merge: str = "concat",
        reverse: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        use_peepholes: bool = False,
        projection_features: int | None = None,
        activations: Sequence[Any] = STANDARD,
        cell_clip: float | None = None,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: stack.Initializer = stack.KERNEL_INIT,
        recurrent_kernel_init: stack.Initializer = stack.RECURRENT_KERNEL_INIT,
        bias_init: stack.Initializer = stack.BIAS_INIT,
        peephole_init: stack.Initializer = stack.PEEPHOLE_INIT,
        projection_init: stack.Initializer = stack.PROJECTION_INIT,
        precision: jax.lax.PrecisionLike = None,
        checkpoint_every: int | None = None,
        implementation: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self._build(locals())
