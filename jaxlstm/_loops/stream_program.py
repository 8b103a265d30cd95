"""Makes the native half of a `Stream` from a step: a loop of length 1, in which all is native."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxlstm._loops import (
    definitions,
    equations,
    independent,
    marking,
    program,
    schedule,
    translate,
)
from jaxlstm._loops.buffers import Buffer
from jaxlstm._loops.loop import Loop, Refusal
from jaxlstm._loops.parts import Part
from jaxlstm._loops.types import Structure, structure_of
from jaxlstm._runtime import axes, extension


class NativeStream(Protocol):
    def __init__(self, other: "NativeStream") -> None: ...

    def run(self) -> None: ...

    def run_on(self, frame: np.ndarray) -> bool: ...

    def bytes_of(self, buffer: int) -> np.ndarray: ...


class Slot(NamedTuple):
    """Where a variable lies in a native stream. `sizes` are those of its buffer's leading axes."""

    number: int
    buffer: Buffer
    sizes: dict[str, int]

    def view(self, native: NativeStream) -> np.ndarray:
        """In the variable's shape, after any axes along which it is repeated."""
        rows = native.bytes_of(self.number).view(self.buffer.dtype)
        return self.buffer.from_rows(rows.reshape(*self.sizes.values(), -1), tuple(self.sizes))

    def first_view(self, native: NativeStream) -> np.ndarray:
        view = self.view(native)
        return view[(0,) * (view.ndim - len(self.buffer.names)) + (...,)]

    def read(self, native: NativeStream) -> np.ndarray:
        return self.first_view(native).astype(self.buffer.variable.aval.dtype, "C")


class Built(NamedTuple):
    native: Any
    carries: list[Slot]
    frames: list[Slot]
    outputs: list[Slot]
    output_structure: Structure


def build(step: Callable[..., object], carry: object, frame: object) -> Built:
    """Raises a `Refusal` if the step cannot run. The carry is left for the caller to write."""
    module: Any = extension.load("simd").module
    if module is None:
        raise Refusal(f"simd cannot run: {extension.load('simd').error}")
    body, output_structure = _trace(step, carry, frame)
    counts = {"num_consts": 0, "num_carry": len(jax.tree.leaves(carry))}
    loop = program.read({"jaxpr": body, "length": 1, "reverse": False, **counts})
    for equation in loop.equations:
        if why := translate.lack(equation):
            if equation.primitive.name == "jaxlstm_call":
                why += f". A layer may take at most {definitions.MOST_UNROLLED_STEPS} steps a call"
            raise Refusal.of(equation, why)
    part = Part(loop.equations, loop.carries, loop.ys, totals=[])
    found = independent.find(loop, part, may_leave=lambda _: False)
    translation = translate.Translation(loop, part, found)

    def sizes(names: axes.Axes) -> dict[str, int]:
        return {name: found.sizes[name] for name in names}

    def shape(names: axes.Axes, width: int) -> tuple[int, ...]:
        groups = (group if set(group) & set(names) else () for group in (found.models, found.rows))
        return *axes.merged_shape(list(groups), found.sizes), width

    # A frame that the step does not read still needs somewhere to go.
    frames = [translation.sequence(x) for x in loop.xs]
    weights = [buffer for buffer in translation.arguments if buffer.variable not in loop.moving]
    results, everything = [*translation.carries, *translation.outputs], found.models + found.rows
    slots = [
        Slot(number, buffer, sizes(found.filled(buffer.among(everything))))
        for number, buffer in enumerate(frames)
    ]
    slots += [
        Slot(number, buffer, sizes(everything))
        for number, buffer in enumerate(results, len(frames) + len(weights) + 1)
    ]
    blanks = [
        _words(np.zeros(shape(tuple(s.sizes), s.buffer.memory.width), s.buffer.dtype))
        for s in slots
    ]
    values = [
        _words(np.asarray(rows).reshape(shape(buffer.among(everything), buffer.memory.width)))
        for buffer, rows in zip(weights, _weights(loop, weights, found), strict=True)
    ]
    constants = np.array(translation.writer.words, np.int32).reshape(1, 1, -1)

    memories = [buffer.memory for buffer in (*frames, *weights)]
    memories += [translation.writer.constants, *(buffer.memory for buffer in results)]
    code = schedule.make(translation, has_chunks=False).encode(memories, module.loop_operations())
    native = module.Stream(
        *shape(everything, 0)[:2],
        [*blanks[: len(frames)], *values, constants],
        len(frames),
        blanks[len(frames) :],
        code["scratch"].tolist(),
        code["instructions"].tolist(),
    )
    of_frames, of_results, carries = slots[: len(frames)], slots[len(frames) :], len(loop.carries)
    return Built(native, of_results[:carries], of_frames, of_results[carries:], output_structure)


def _trace(
    step: Callable[..., object], carry: object, frame: object
) -> tuple[ClosedJaxpr, Structure]:
    def strong(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype)

    carry, frame = jax.tree.map(strong, (carry, frame))
    with jax.disable_jit(False):
        body, result = jax.make_jaxpr(lambda *args: step(*args), return_shape=True)(carry, frame)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`step` must return a pair (carry, output), but returns {_shown(result)}.")
    if _shown(result[0]) != _shown(carry) or structure_of(result[0]) != structure_of(carry):
        raise TypeError(
            f"`step` must return a carry like the one that it takes, {_shown(carry)}, but returns "
            f"{_shown(result[0])}."
        )
    for equation in filter(marking.has_effects, body.eqns):
        raise Refusal(marking.cause_of_effects(equation))
    return body, structure_of(result[1])


def _shown(tree: object) -> object:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _weights(loop: Loop, buffers: list[Buffer], found: independent.Independent) -> list[jax.Array]:
    """What the step computes from its weights alone is computed here, once."""

    def rows(known: list[jax.Array]) -> list[jax.Array]:
        fixed = equations.evaluate(loop.fixed_equations, dict(zip(loop.known, known, strict=True)))
        values = (fixed[loop.aliases.get(buffer.variable, buffer.variable)] for buffer in buffers)
        return [found.rows_of(b, value).value for b, value in zip(buffers, values, strict=True)]

    return jax.jit(rows)(list(loop.known.values()))


def _words(array: np.ndarray) -> np.ndarray:
    """As unsigned integers, since nanobind does not know every type of JAX's."""
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")
