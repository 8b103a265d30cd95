"""The cell's elementwise arithmetic in plain JAX. ffi/core/cell.h is the kernels' version."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def _clip(x: jax.Array, bound: float) -> jax.Array:
    """Unlike `jnp.clip`, it passes the whole gradient at the bound, where a carried c often is."""
    return jnp.where(x > bound, bound, jnp.where(x < -bound, -bound, x))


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

STANDARD = ("sigmoid", "tanh", "tanh")


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name][0](x, *self.parameters)


@dataclasses.dataclass(frozen=True)
class Cell:
    """Which kind of cell a call has."""

    activations: tuple[Activation, ...]  # of the gates, the candidate and the output
    clip: float | None
    peepholes: bool

    @classmethod
    def check(cls, activations: Any, cell_clip: Any, peepholes: bool) -> "Cell":
        """From users' arguments."""
        if not isinstance(activations, tuple | list) or len(activations) != 3:
            raise ValueError(
                "`activations` must have three entries, for the gates, the candidate and the "
                f"output, but is {activations!r}."
            )
        if cell_clip is not None and not (_is_number(cell_clip) and cell_clip > 0):
            raise ValueError(
                f"`cell_clip` must be a positive Python number or None, but is {cell_clip!r}."
            )
        clip = None if cell_clip in (None, math.inf) else float(cell_clip)
        return cls(tuple(map(_check_activation, range(3), activations)), clip, peepholes)

    @property
    def extras(self) -> list[str]:
        """The arguments that make it other than the standard cell."""
        given = {
            "weights.peephole": self.peepholes,
            "cell_clip": self.clip is not None,
            "activations": self.activations != tuple(map(Activation, STANDARD)),
        }
        return [name for name, is_given in given.items() if is_given]

    def attributes(self) -> dict[str, Any]:
        """The attributes of an FFI call, as ffi/xla/lstm_cell.h reads them."""
        names, parameters = {}, {"clip": self.clip or math.inf}
        for role, activation in zip(("gate", "candidate", "output"), self.activations, strict=True):
            names[f"{role}_activation"] = activation.name
            alpha, beta, *_ = *activation.parameters, 0, 0
            parameters |= {f"{role}_alpha": alpha, f"{role}_beta": beta}
        with np.errstate(over="ignore"):
            floats = {name: np.float32(number) for name, number in parameters.items()}
        return {"general": bool(self.extras), "peepholes": self.peepholes, **names, **floats}

    def split_peepholes(self, vectors: jax.Array, c: jax.Array) -> list[jax.Array]:
        """The peepholes of the i, f and o gates, ready to multiply `c`, or none."""
        rows = vectors.reshape(-1, c.shape[-1])[4:].astype(c.dtype)
        return [jnp.expand_dims(row, range(c.ndim - 1)) for row in rows]

    def advance(
        self, z: jax.Array, old_c: jax.Array, peepholes: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new c and h, and what the backward pass keeps of the step besides the old c.

        That is the activated gates of the standard cell, from which its slopes follow, and
        otherwise z.
        """
        gate, candidate, output = self.activations
        i, f, g, o = jnp.split(z, 4, axis=-1)
        if self.peepholes:
            i, f = i + peepholes[0] * old_c, f + peepholes[1] * old_c
        i, f, g = gate(i), gate(f), candidate(g)
        c = f * old_c + i * g
        if self.clip is not None:
            c = _clip(c, self.clip)
        o = gate(o + peepholes[2] * c if self.peepholes else o)
        return c, o * output(c), z if self.extras else jnp.concatenate([i, f, g, o], axis=-1)

    def pull_back(
        self,
        kept: jax.Array,
        old_c: jax.Array,
        peepholes: Sequence[jax.Array],
        dc: jax.Array,
        dh: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """The cotangents of z and the old c, from those of the new c and h."""
        if self.extras:
            return jax.vjp(lambda z, c: self.advance(z, c, peepholes)[:2], kept, old_c)[1]((dc, dh))
        i, f, g, o = jnp.split(kept, 4, axis=-1)
        squashed = jnp.tanh(f * old_c + i * g)
        dc = dc + dh * o * (1 - squashed * squashed)
        parts = g * i * (1 - i), old_c * f * (1 - f), i * (1 - g * g)
        dz = jnp.concatenate([*(dc * p for p in parts), dh * squashed * o * (1 - o)], axis=-1)
        return dz, dc * f

    def push_forward(
        self,
        kept: jax.Array,
        old_c: jax.Array,
        peepholes: Sequence[jax.Array],
        dz: jax.Array,
        old_dc: jax.Array,
        dpeepholes: Sequence[jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        """The tangents of the new c and h, from those of z, the old c and the peepholes."""
        if self.extras:
            return jax.jvp(self.advance, (kept, old_c, peepholes), (dz, old_dc, dpeepholes))[1][:2]
        i, f, g, o = jnp.split(kept, 4, axis=-1)
        di, df, dg, do = jnp.split(dz, 4, axis=-1)
        squashed = jnp.tanh(f * old_c + i * g)
        dc = f * (old_dc + old_c * (1 - f) * df) + i * (g * (1 - i) * di + (1 - g * g) * dg)
        return dc, o * (squashed * (1 - o) * do + (1 - squashed * squashed) * dc)


def _is_number(value: Any) -> bool:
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
    if len(given) > len(defaults) or not all(
        _is_number(p) and math.isfinite(p) for p in parameters
    ):
        takes = ["no parameter", "a finite alpha", "a finite alpha and beta"][len(defaults)]
        required = ", which have no defaults" * (None in defaults)
        raise ValueError(f"{where} is {value!r}, but {name!r} takes {takes}{required}.")
    return Activation(name, tuple(map(float, parameters)))
