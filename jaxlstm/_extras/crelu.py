"""The concatenated ReLU."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._runtime import arguments


def crelu(x: ArrayLike) -> jax.Array:
    """relu(x) and relu(-x) side by side: from floats [..., D] to [..., 2D].

    The gradient at 0 is 0, as for `jax.nn.relu`.

    Examples:
        >>> print(jaxlstm.crelu(jnp.array([1.0, -2.0])))
        [1. 0. 0. 2.]
    """
    x = arguments.floats("x", x)
    if x.ndim == 0:
        raise ValueError("`x` must have shape [..., D], but is a scalar.")
    return jnp.concatenate([jax.nn.relu(x), jax.nn.relu(-x)], axis=-1)
