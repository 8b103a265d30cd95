"""Runs a source and the layer that was made of it on the same input, and compares the results.

This only adds refusals. No input shows all that a user's code may do, so each reader also refuses
the overrides that it can see.
"""

import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlstm._layers import cells, running, structure
from jaxlstm._layers.stack import Params, Stack
from jaxlstm.convert import _converted
from jaxlstm.convert._converted import Converted

# A trained model may be chaotic, so that rounding errors grow with each step. A few steps are
# enough to use every weight and to show the order of time.
_STEPS = 4
# Long float32 sums and each library's own tanh err by more than one rounding does.
_LEAST_ROUNDING = 2.0**-18
# How many times further from our results the source's may be than rounding moved ours.
_MARGIN = 8


class Inputs(NamedTuple):
    """What the source is run on. Its float32 values are exact in the 16-bit types too."""

    x: np.ndarray  # in the source's layout
    h: list[np.ndarray]  # [B, H], for each layer and direction
    c: list[np.ndarray]  # likewise, or none for a GRU
    mask: np.ndarray | None  # [B, T], if the converted layer requires one


class Results(NamedTuple):
    """What the source gave. Directions that it keeps apart lie side by side in y."""

    y: np.ndarray
    h: Sequence[np.ndarray] = ()  # the final state, if the source returns it
    c: Sequence[np.ndarray] = ()


def check(
    converted: Converted,
    run: Callable[[Inputs], Results],
    *,
    name: str,
    remedy: str,
    dtypes: Sequence[DTypeLike],
    rows: int = 3,
    return_sequences: bool = True,
) -> None:
    """Raises unless `run` gives what the converted layer does, up to rounding.

    Args:
        converted: What the reader made of the source.
        run: Calls the source.
        name: What errors call the source.
        remedy: A sentence for errors, which says how to read the weights without this check.
        dtypes: The types that the source rounds to.
        rows: The batch size, which some sources fix.
        return_sequences: Whether the source's y has every step, or only the last.
    """
    rng, stack = np.random.default_rng(0), _stack(converted)
    params = jax.tree.map(lambda array: np.asarray(array, np.float32), converted.params)
    x, carry, mask = _draw(rng, stack, params, rows, converted.settings.get("requires", ()))

    def ours(*arrays: object) -> list[np.ndarray]:
        final, y = _apply(stack, return_sequences, *arrays, mask)
        y = np.concatenate(jax.tree.leaves(y), axis=-1)
        return [y, *(np.asarray(array) for state in _h_and_c(stack, final) for array in state)]

    with running_source(name, remedy):
        theirs = run(Inputs(x, *_h_and_c(stack, carry), mask))
    rounding = max(_LEAST_ROUNDING, *(float(jnp.finfo(dtype).eps) for dtype in dtypes))
    with _plain_jax():
        expected, shaken = ours(params, x, carry), []
        # Each draw goes both ways, since a saturated gate responds to only one of them.
        for seed, size in itertools.product(range(3), (rounding, -rounding)):
            shake = functools.partial(_shake, np.random.default_rng(seed), size)
            shaken.append(ours(*jax.tree.map(shake, (params, x, carry))))

    y = theirs.y
    if mask is not None and return_sequences and y.shape == expected[0].shape:
        # At a masked step our y is 0, whatever the source fills it with.
        y = np.where((mask[:, ::-1] if stack.structure.flip_output else mask)[..., None], y, 0)
    for index, actual in enumerate([y, *theirs.h, *theirs.c]):
        if fault := _difference(actual, expected[index], [s[index] for s in shaken], rounding):
            raise ValueError(
                f"{name} does not compute what a layer with its weights does. On random input, its "
                f"{'final state' if index else 'output'} {fault}. {remedy}"
            )


@contextlib.contextmanager
def running_source(name: str, remedy: str) -> Iterator[None]:
    """Surrounds a call of a user's code, which may warn, draw random numbers or fail."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with _plain_jax(), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise ValueError(
            f"{name} is run to check its conversion, and that raised {type(error).__name__}: "
            f"{error}\n{remedy}"
        ) from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def restoring_attributes(*objects: object) -> Iterator[None]:
    """Undoes every assignment to an attribute of these objects."""
    saved = [(vars(value), vars(value).copy()) for value in objects]
    try:
        yield
    finally:
        for attributes, before in saved:
            for added in attributes.keys() - before.keys():
                del attributes[added]
            attributes.update(before)


@contextlib.contextmanager
def _plain_jax() -> Iterator[None]:
    """Computes values, and by the same rules, whatever the reader's caller traces or has set."""
    with (
        jax.core.eval_context(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
        jax.set_mesh(None),
    ):
        yield


def _stack(converted: Converted) -> Stack:
    """The converted layer for inference, in plain JAX and at float32's whole precision."""
    kind = cells.LSTMStack if converted.cell == "lstm" else cells.GRUStack
    names = "use_bias", "time_major", *kind.model_settings
    settings = {name: value for name, value in converted.settings.items() if name in names}
    model = _converted.structure_of(converted)
    return kind(structure=model, precision="highest", implementation="xla", **settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(
    stack: Stack,
    return_sequences: bool,
    params: Params,
    x: jax.Array,
    carry: object,
    mask: jax.Array | None,
) -> tuple[object, object]:
    run = running.Runner(stack, params)
    results = run(x, carry, mask=mask, return_carry=True, return_sequences=return_sequences)
    return cast(tuple[object, object], results)


def _draw(
    rng: np.random.Generator, stack: Stack, params: Params, rows: int, requires: Sequence[str]
) -> tuple[np.ndarray, object, np.ndarray | None]:
    """An input, a carry that is not zero, and any mask."""

    def exact(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float16).astype(jnp.bfloat16).astype(np.float32)

    # A model's features may be of any size, and its kernel shows which. Input that is too large
    # would saturate the gates, and input that is too small would leave no trace.
    kernel, steps = params[structure.names(0)[0]]["kernel"], _STEPS + (rows == _STEPS)
    gains = np.nan_to_num(np.abs(kernel).mean(axis=1, dtype=np.float64)) * len(kernel) ** 0.5
    outer = (steps, rows) if stack.time_major else (rows, steps)
    x = exact(rng.normal(size=(*outer, len(kernel))) / np.clip(gains, 1e-3, 1e3))
    shapes = jax.eval_shape(lambda: stack.initialize_carry(rows, None))
    carry = jax.tree.map(lambda state: exact(rng.uniform(-0.8, 0.8, state.shape)), shapes)
    mask = np.arange(steps) != np.arange(rows)[:, None] % steps  # each row skips another step
    return x, carry, mask if "mask" in requires else None


def _h_and_c(stack: Stack, carry: object) -> tuple[list[np.ndarray], list[np.ndarray]]:
    leaves = jax.tree.leaves(carry)
    return (leaves[1::2], leaves[::2]) if stack.cell == "lstm" else (leaves, [])


def _shake(rng: np.random.Generator, size: float, array: np.ndarray) -> np.ndarray:
    """Scales each row and column, as if a product's operand and its result had been rounded."""
    rows = rng.standard_normal((*array.shape[:-1], 1), np.float32)
    columns = rng.standard_normal(array.shape[-1], np.float32)
    return array * ((1 + size * rows) + size * columns)


def _difference(
    actual: np.ndarray, expected: np.ndarray, shaken: Sequence[np.ndarray], rounding: float
) -> str | None:
    """How the source's result differs from ours, if rounding cannot explain it."""
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, and ours {expected.shape}"
    # Weights that are not finite give no number to compare. A NaN of the source's alone differs.
    is_number = np.isfinite([expected, *shaken]).all(axis=0)
    if not is_number.any():
        return None if not np.isfinite(actual).all() else "is finite, and ours is not"
    actual, expected = actual[is_number], expected[is_number]
    moved = max(np.abs(other[is_number] - expected).max() for other in shaken)
    bound = _MARGIN * (moved + rounding * max(np.abs(expected).max(), 1))
    error = np.abs(actual - expected).max()
    return None if error <= bound else f"is off by {error:.2g}, and rounding explains {bound:.2g}"
