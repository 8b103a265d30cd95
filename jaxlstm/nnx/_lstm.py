"""The LSTM layer for NNX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxlstm._cells.lstm import STANDARD
from jaxlstm._layers import cells
from jaxlstm._layers.initializers import Initializer, lecun_normal, orthogonal
from jaxlstm._layers.structure import LayerActivations, Merge, Structure
from jaxlstm._runtime.arguments import Implementation
from jaxlstm.nnx._recurrent import Recurrent


class LSTM(Recurrent):
    """An LSTM of one or more layers, in one direction or both.

    The parameters of layer k are `layer_{k}` and, if bidirectional, `layer_{k}_reverse`. Each holds
    those fields of `jaxlstm.LSTMWeights` that the layer uses.

    `hidden_features`, `bidirectional`, `reverse` and `activations` each take one value for all the
    layers, or a sequence with a value for each.

    Args:
        in_features: D, the size of the input's last axis.
        hidden_features: H, the number of units in each direction of a layer.
        num_layers: How many layers are stacked. It can be left out if an argument has a value for
            each layer.
        bidirectional: Whether each layer also reads backward.
        merge: How a bidirectional layer joins its directions. "concat" lays them side by side,
            forward first, and "sum" adds them. "separate" is "concat" between layers, but makes y
            a (forward, backward) pair.
        reverse: Whether a layer of one direction reads backward. y stays in input order.
        use_bias: Whether the gates have a bias.
        use_peepholes: Whether the gates also read c.
        projection_features: P, the size to which h is projected, or None.
        activations: As in `jaxlstm.lstm`.
        cell_clip: As in `jaxlstm.lstm`.
        learn_initial_state: Whether a call without a carry starts from the parameters `initial_c`
            and `initial_h` of each direction. They are initialised to zero.
        dropout_rate: Dropout between layers, in [0, 1). `eval()` turns it off.
        locked_dropout: Whether dropout between layers uses one mask for all the steps of a row,
            which is also known as variational dropout.
        weight_dropout_rate: Dropout on the entries of each recurrent kernel, in [0, 1), with one
            mask for a whole call. This is also known as weight drop or DropConnect.
        time_major: Whether sequences are `[T, *batch, ...]` and not `[*batch, T, ...]`.
        requires: The arguments that a call may not leave out, among "initial_carry", "seq_lengths"
            and "mask". Either of the last two meets a demand for the other. The readers in
            `jaxlstm.convert` set this to what the source model always supplied.
        dtype: The type to compute in. The default promotes the input's with `param_dtype`.
        param_dtype: The parameters' type.
        precision: As in `jaxlstm.lstm`.
        kernel_init: The initialiser of each [D, 4H] kernel.
        recurrent_kernel_init: That of each [H, 4H] recurrent kernel.
        bias_init: That of each [4H] bias.
        peephole_init: That of each [3, H] array of peepholes.
        projection_init: That of each [H, P] projection.
        per_gate_init: Whether `kernel_init` and `recurrent_kernel_init` are called once for each
            gate, as in Flax's cells. By default each gate's recurrent matrix is then orthogonal.
        forget_bias: What is added to the forget gate's bias when it is initialised. 1 is usual.
        checkpoint_every: As in `jaxlstm.lstm`.
        implementation: As in `jaxlstm.lstm`.
        rngs: The source of `params` keys, and of `dropout` keys if there is dropout.

    Examples:
        >>> layer = jaxlstm.nnx.LSTM(3, [16, 8], bidirectional=[True, False], rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 10, 3)), seq_lengths=jnp.array([10, 4])).shape
        (2, 10, 8)
    """

    _stack_type = cells.LSTMStack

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
        use_peepholes: bool = False,
        projection_features: int | None = None,
        activations: LayerActivations = STANDARD,
        cell_clip: float | None = None,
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
        peephole_init: Initializer = jax.nn.initializers.zeros,
        projection_init: Initializer = lecun_normal,
        per_gate_init: bool = False,
        forget_bias: float = 0.0,
        # How it runs
        checkpoint_every: int | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
        _structure: Structure | None = None,  # see `_layers/structure.py`
    ) -> None:
        self._build(locals())
