"""The activation functions that a call may name. ffi/core/cells/activations.h has the kernels'."""

import functools
import math
import numbers
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special

# A name, or a name and its parameters.
Named = str | tuple[str | float, ...]
# What a user may give for one activation.
ActivationLike = str | Sequence[str | float] | Callable[..., jax.Array]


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
_IDENTITY = "affine", 1.0, 0.0

# The functions that may stand for a name. Flax's, such as `nnx.relu`, are the same objects.
_JAX_FUNCTIONS: list[tuple[Callable[..., jax.Array], Named]] = [
    (jax.nn.sigmoid, "sigmoid"),
    (jax.lax.logistic, "sigmoid"),
    (jax.scipy.special.expit, "sigmoid"),
    (jnp.tanh, "tanh"),
    (jax.lax.tanh, "tanh"),
    (jax.nn.relu, "relu"),
    (jax.nn.leaky_relu, "leaky_relu"),
    (jax.nn.elu, "elu"),
    (jax.nn.hard_sigmoid, ("hard_sigmoid", 1 / 6, 0.5)),  # the bare name has ONNX's slope
    (jax.nn.soft_sign, "softsign"),
    (jax.nn.softplus, "softplus"),
    (jax.nn.identity, _IDENTITY),
]
JAX_NAMES = ", ".join(dict.fromkeys(function.__name__ for function, _ in _JAX_FUNCTIONS))
# The keyword that a `functools.partial` may set.
_ALPHAS: dict[Named, str] = {"leaky_relu": "negative_slope", "elu": "alpha"}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name][0](x, *self.parameters)


def check(activations: object, roles: Sequence[str]) -> tuple[Activation, ...]:
    """From a user's `activations`, which must have an entry for each role."""
    if not isinstance(activations, tuple | list) or len(activations) != len(roles):
        count, listed = {2: "two", 3: "three"}[len(roles)], ", ".join(roles[:-1])
        raise ValueError(
            f"`activations` must have {count} entries, for {listed} and {roles[-1]}, but is "
            f"{activations!r}."
        )
    return tuple(_check_activation(index, value) for index, value in enumerate(activations))


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def name_of(function: Callable[..., jax.Array]) -> Named | None:
    """What one of JAX's functions is called here, or None if it is not among ours."""
    keywords: dict[str, float] = {}
    if isinstance(function, functools.partial) and not function.args:
        keywords = function.keywords
        function = function.func
    same = (name for known, name in _JAX_FUNCTIONS if function is known)
    copied = (name for known, name in _JAX_FUNCTIONS if _is_copy(function, known))
    name = next(same, None) or next(copied, None)
    if not keywords:
        return name
    if isinstance(name, str) and list(keywords) == [_ALPHAS.get(name)]:
        return name, *keywords.values()
    return None


def with_names(activations: object) -> Any:
    """Nested activations, with names for JAX's functions, which `pickle` cannot store."""
    if isinstance(activations, tuple | list):
        return tuple(map(with_names, activations))
    name = name_of(activations) if callable(activations) else None
    return name or activations


def _is_copy(function: Callable[..., jax.Array], known: Callable[..., jax.Array]) -> bool:
    """`cloudpickle` and `deepcopy` copy a function that `jit` or `custom_jvp` has wrapped.

    A user's function may have the same name, so this compares programs, derivatives included.
    """
    if type(function) is not type(known) or isinstance(function, types.FunctionType):
        return False

    def program(function: Callable[..., jax.Array]) -> str:
        x = jax.ShapeDtypeStruct((2, 4), jnp.float32)
        jaxpr = jax.make_jaxpr(lambda x, dx: jax.jvp(function, [x], [dx]))(x, x)
        return re.sub(r"name=\S+|\s", "", str(jaxpr))  # a copy may have lost its name

    try:
        return program(function) == program(known)
    except (TypeError, ValueError):  # it is no function of one such array
        return False


def _check_activation(index: int, value: object) -> Activation:
    where = f"`activations[{index}]`"
    named = name_of(value) if callable(value) and not isinstance(value, tuple) else value
    if isinstance(named, str) and named == "identity":
        named = _IDENTITY
    name, *given = named if isinstance(named, tuple | list) and named else [named]
    if not isinstance(name, str) or name not in _FUNCTIONS:
        raise ValueError(
            f"{where} must be a name or (name, alpha[, beta]), with a name in "
            f"{(*_FUNCTIONS, 'identity')}, or one of JAX's {JAX_NAMES}, but is {value!r}."
        )
    defaults = _FUNCTIONS[name][1]
    parameters: list[Any] = [*given, *defaults[len(given) :]]
    if len(given) > len(defaults) or not all(is_number(p) and math.isfinite(p) for p in parameters):
        takes = ["no parameter", "a finite alpha", "a finite alpha and beta"][len(defaults)]
        required = ", which have no defaults" * (None in defaults)
        raise ValueError(f"{where} is {value!r}, but {name!r} takes {takes}{required}.")
    return Activation(name, tuple(map(float, parameters)))
