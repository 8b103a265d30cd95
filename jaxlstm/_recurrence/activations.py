"""The activation functions that a call may name. ffi/core/cells/activations.h has the kernels'."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


def _hard_sigmoid(x: jax.Array, a: float, b: float) -> jax.Array:
    y = a * x + b
    return jnp.where(y <= 0, 0, jnp.where(y >= 1, 1, y))


# Each function, and ONNX's defaults for its parameters.
_FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], tuple[float | None, ...]]] = {
    "sigmoid": (jax.nn.sigmoid, ()),
    "tanh": (jnp.tanh, ()),
    "relu": (jax.nn.relu, ()),
    "affine": (lambda x, a, b: a * x + b, (None, None)),
    "leaky_relu": (jax.nn.leaky_relu, (0.01,)),
    "thresholded_relu": (lambda x, a: jnp.where(x <= a, 0, x), (1.0,)),
    "scaled_tanh": (lambda x, a, b: a * jnp.tanh(b * x), (None, None)),
    "hard_sigmoid": (_hard_sigmoid, (0.2, 0.5)),
    "elu": (jax.nn.elu, (1.0,)),
    "softsign": (jax.nn.soft_sign, ()),
    "softplus": (jax.nn.softplus, ()),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name][0](x, *self.parameters)


def check(activations: Any, roles: Sequence[str]) -> tuple[Activation, ...]:
    """From a user's `activations`, which must have an entry for each role."""
    if not isinstance(activations, tuple | list) or len(activations) != len(roles):
        count = ["one entry", "two entries", "three entries"][len(roles) - 1]
        listed = " and ".join(filter(None, [", ".join(roles[:-1]), roles[-1]]))
        raise ValueError(f"`activations` must have {count}, for {listed}, but is {activations!r}.")
    return tuple(_check_activation(index, value) for index, value in enumerate(activations))


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _check_activation(index: int, value: Any) -> Activation:
    where = f"`activations[{index}]`"
    name, *given = value if isinstance(value, tuple | list) and value else [value]
    if not isinstance(name, str) or name not in _FUNCTIONS:
        raise ValueError(
            f"{where} must be a name or (name, alpha[, beta]), with a name in "
            f"{tuple(_FUNCTIONS)}, but is {value!r}."
        )
    defaults = _FUNCTIONS[name][1]
    parameters: list[Any] = [*given, *defaults[len(given) :]]
    if len(given) > len(defaults) or not all(is_number(p) and math.isfinite(p) for p in parameters):
        takes = ["no parameter", "a finite alpha", "a finite alpha and beta"][len(defaults)]
        required = ", which have no defaults" * (None in defaults)
        raise ValueError(f"{where} is {value!r}, but {name!r} takes {takes}{required}.")
    return Activation(name, tuple(map(float, parameters)))
