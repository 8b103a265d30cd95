"""For each case, a call of the public function and random arguments for it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._cells import gru, lstm
from jaxlstm._cross_entropy.api import cross_entropy
from jaxlstm._recurrence import cuda
from jaxlstm._runtime.trials.types import Case
from jaxlstm._softmax.api import log_softmax, softmax

Arrays = dict[str, Any]


class Problem(NamedTuple):
    """A call to compare the implementations on.

    Attributes:
        function: From an implementation's name, `inputs` and `constants`, gives named results.
        inputs: The arrays to differentiate in.
        constants: The masks, labels and the like.
    """

    function: Callable[[str, Arrays, Arrays], Arrays]
    inputs: Arrays
    constants: Arrays


def make(case: Case, rng: np.random.Generator) -> Problem:
    return _MAKERS[case.function](case, rng)


def normal(
    rng: np.random.Generator, shape: Sequence[int], dtype: DTypeLike, scale: float = 1
) -> np.ndarray:
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def _recurrence(
    layer: Callable[..., Arrays], gates: int, case: Case, rng: np.random.Generator
) -> Problem:
    """x is as wide as h, and every second model runs in reverse."""
    units, sequences = case.width, (case.models, case.rows, case.steps)

    def draw(*shape: int, scale: float = 1) -> np.ndarray:
        return normal(rng, (case.models, *shape), case.dtype, scale)

    inputs = {
        "x": draw(case.rows, case.steps, units),
        "kernel": draw(units, gates * units, scale=units**-0.5),
        "recurrent_kernel": draw(units, gates * units, scale=units**-0.5),
        "bias": draw(gates * units, scale=0.5),
        "state": draw(case.rows, units, scale=0.5),
    }
    if "peepholes" in case.traits:
        inputs["peephole"] = draw(3, units, scale=0.5)
    constants: Arrays = {}
    if "masked" in case.traits:
        constants |= {"mask": rng.random(sequences) < 0.9, "reset": rng.random(sequences) < 0.05}
    if case.models > 1:
        constants["reverse"] = np.arange(case.models) % 2 == 1
    precision = "highest" if "highest" in case.traits else "default"

    def function(implementation: str, inputs: Arrays, constants: Arrays) -> Arrays:
        kernel = case.kernel
        if implementation == "xla":  # the kernels have to beat what `auto` would run in their place
            implementation, kernel = "auto", cuda.LEAN_LOOP

        def one_model(inputs: Arrays, constants: Arrays) -> Arrays:
            return layer(**inputs, **constants, precision=precision, implementation=implementation)

        with cuda.force(kernel) if kernel else contextlib.nullcontext():
            return jax.vmap(one_model)(inputs, constants)

    return Problem(function, inputs, constants)


def _lstm(
    x: jax.Array,
    kernel: jax.Array,
    recurrent_kernel: jax.Array,
    bias: jax.Array,
    state: jax.Array,
    **rest: Any,
) -> Arrays:
    weights = lstm.LSTMWeights(kernel, recurrent_kernel, bias, rest.pop("peephole", None))
    (c, h), y = lstm.lstm(x, weights, (state, state), **rest)
    return {"y": y, "c": c, "h": h}


def _gru(
    x: jax.Array,
    kernel: jax.Array,
    recurrent_kernel: jax.Array,
    bias: jax.Array,
    state: jax.Array,
    **rest: Any,
) -> Arrays:
    h, y = gru.gru(x, gru.GRUWeights(kernel, recurrent_kernel, bias, bias), state, **rest)
    return {"y": y, "h": h}


def _softmax(normalise: Callable[..., jax.Array], case: Case, rng: np.random.Generator) -> Problem:
    shape = (case.rows, case.width, case.columns)[: 3 if case.columns > 1 else 2]
    constants = {"where": rng.random(shape) < 0.9} if "masked" in case.traits else {}
    types = (trait.removeprefix("to=") for trait in case.traits if trait.startswith("to="))
    options = {"temperature": 0.7 if "scaled" in case.traits else 1, "dtype": next(types, None)}

    def function(implementation: str, inputs: Arrays, constants: Arrays) -> Arrays:
        y = normalise(inputs["x"], 1, **constants, **options, implementation=implementation)
        return {"y": y}

    # With this spread a wide row has probabilities that float16 can hold.
    return Problem(function, {"x": normal(rng, shape, case.dtype, scale=3)}, constants)


def _cross_entropy(case: Case, rng: np.random.Generator) -> Problem:
    logits = normal(rng, (case.rows, case.width), case.dtype, scale=3)
    labels = rng.integers(0, case.width, case.rows, np.int32)
    smoothing = 0.1 if "smoothed" in case.traits else 0.0

    def function(implementation: str, inputs: Arrays, constants: Arrays) -> Arrays:
        options: dict[str, Any] = {"label_smoothing": smoothing, "implementation": implementation}
        return {"loss": cross_entropy(**inputs, **constants, **options)}

    return Problem(function, {"logits": logits}, {"labels": labels})


def _with_softsign(layer: Callable[..., Arrays], activations: int) -> Callable[..., Arrays]:
    """A general cell. Its activations are smooth, so rounding cannot flip a gradient."""
    return functools.partial(layer, activations=("sigmoid", "softsign", "tanh")[:activations])


_MAKERS: dict[str, Callable[[Case, np.random.Generator], Problem]] = {
    "lstm": functools.partial(_recurrence, _lstm, 4),
    "lstm_general": functools.partial(_recurrence, _with_softsign(_lstm, 3), 4),
    "gru": functools.partial(_recurrence, _gru, 3),
    "gru_general": functools.partial(_recurrence, _with_softsign(_gru, 2), 3),
    "softmax": functools.partial(_softmax, softmax),
    "log_softmax": functools.partial(_softmax, log_softmax),
    "cross_entropy": _cross_entropy,
}
