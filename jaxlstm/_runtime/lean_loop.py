"""`lax.scan` with fewer device operations in a step, for GPUs and TPUs.

A step of a recurrence is short, so on an accelerator a loop's time is that of its launches. Besides
those that do the work, `lax.scan` has one for its counter and one for each array that it stores.
This loop takes several steps in a *turn* and stores their outputs together. It also *packs* arrays,
which is to lay them side by side along their last axis, so that one launch stores them all.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

Carry = TypeVar("Carry")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")

Label = Callable[[KeyPath], Hashable]
"""From a leaf's path, a label. Only leaves with equal labels are packed, and None never is."""

# Longer turns would save little more, and the time to compile grows with them.
_STEPS_IN_A_TURN = 4, 5
_COST_OF_A_TURN = 2  # its own launches, in steps
_NOT_NEGATIVE = {"allow_negative_indices": False}  # allowing for one would take a launch


@jax.named_scope("lean_loop")
def scan(
    step: Callable[[Carry, Inputs], tuple[Carry, Outputs]],
    init: Carry,
    xs: Inputs,
    length: int | None = None,
    reverse: bool = False,
    *,
    label_inputs: Label = lambda _: None,
    label_outputs: Label = lambda _: "all",
) -> tuple[Carry, Outputs]:
    """Returns what `lax.scan` does.

    It is meant for lowering rules. Its derivatives are right, but slower than those of `lax.scan`.

    The results are slices of the packs. XLA fuses a slice into most operations that read it, but
    has to copy it for another loop. So give a loop that reads them `label_inputs` that make the
    same packs again, in the same order, and XLA cancels the packing against the slicing. An output
    that will outlive the others is best left out, since it would keep their memory in use.
    """
    step = jax.jit(step)  # so that it is traced once
    # This also refuses whatever `lax.scan` would.
    whole = functools.partial(jax.lax.scan, step, length=length, reverse=reverse)
    program, (_, output_shapes) = jax.make_jaxpr(whole, return_shape=True)(init, xs)
    steps = jax.tree.leaves(xs)[0].shape[0] if length is None else length
    # A few steps may run twice, which would repeat their effects.
    if program.effects or jax.export.is_symbolic_dim(steps) or steps < min(_STEPS_IN_A_TURN):
        return whole(init, xs)

    output_types = program.out_avals[len(jax.tree.leaves(init)) :]
    inputs = _Packing(xs, [*map(jax.typeof, jax.tree.leaves(xs))], label_inputs)
    outputs = _Packing(output_shapes, output_types, label_outputs)

    def packed_step(carry: Carry, packs: list[jax.Array]) -> tuple[Carry, list[jax.Array]]:
        carry, ys = step(carry, inputs.unpack(packs))
        return carry, outputs.pack(ys)

    carry, packs = _in_turns(packed_step, init, inputs.pack(xs), outputs.empty(), steps, reverse)
    return carry, outputs.unpack(packs)


def _in_turns(
    step: Callable[[Carry, list[jax.Array]], tuple[Carry, list[jax.Array]]],
    init: Carry,
    xs: list[jax.Array],
    unwritten: list[jax.Array],
    steps: int,
    reverse: bool,
) -> tuple[Carry, list[jax.Array]]:
    """Reads and writes each turn's steps where they lie.

    If the steps do not divide into turns, the first two turns overlap. `lax.scan`'s own `unroll`
    would copy every input and output then, and compile the step up to three more times.
    """
    sizes = (size for size in _STEPS_IN_A_TURN if size <= steps)
    size = min(sizes, key=lambda size: math.ceil(steps / size) * (size + _COST_OF_A_TURN))
    overlap = -steps % size

    def turn(
        index: jax.Array, state: tuple[Carry, list[jax.Array]]
    ) -> tuple[Carry, list[jax.Array]]:
        (carry, stored), carries, ys = state, [], []
        done = jnp.maximum(index * size - overlap, 0)
        start = steps - size - done if reverse else done
        part = [jax.lax.dynamic_slice_in_dim(x, start, size, **_NOT_NEGATIVE) for x in xs]
        for position in reversed(range(size)) if reverse else range(size):
            carry, y = step(carry, [x[position] for x in part])
            carries.append(carry)
            ys.append(y)
        if overlap:
            carry = jax.tree.map(
                functools.partial(jax.lax.select, index == 0), carries[-1 - overlap], carry
            )
        stacks = map(jnp.stack, zip(*(reversed(ys) if reverse else ys), strict=True))
        return carry, [_write(0, *pair, start) for pair in zip(stored, stacks, strict=True)]

    return jax.lax.fori_loop(0, (steps + overlap) // size, turn, (init, unwritten))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write(axis: int, whole: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    """`dynamic_update_slice`, which `vmap` would turn into a scatter of three launches."""
    write = jax.custom_batching.custom_vmap(functools.partial(_update, axis))

    @write.def_vmap
    def write_each(count: int, is_mapped: list[bool], *args: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(args[:2], is_mapped, strict=False)  # `start` comes from the loop's counter
        whole, part = (a if mapped else jax.lax.broadcast(a, [count]) for a, mapped in pairs)
        return _write(axis + 1, whole, part, args[2]), True

    return write(whole, part, start)


@_write.defjvp
def _differentiate_write(
    axis: int, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX cannot transpose a `custom_vmap`, so derivatives go without it."""
    return jax.jvp(functools.partial(_update, axis), primals, tangents)


def _update(axis: int, whole: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis, **_NOT_NEGATIVE)


class _Packing:
    """Which leaves of a pytree of sequences share a pack. It applies to one step of them too."""

    def __init__(self, tree: object, types: Sequence[jax.core.ShapedArray], label: Label) -> None:
        paths, self._structure = jax.tree.flatten_with_path(tree)
        self._types = types
        members: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index, ((path, _), leaf) in enumerate(zip(paths, types, strict=True)):
            is_alone = label(path) is None or not _can_be_packed(leaf)
            members[index if is_alone else (label(path), _with_width(leaf, 1))].append(index)
        self._packs = list(members.values())

    def pack(self, tree: object) -> list[jax.Array]:
        leaves = jax.tree.leaves(tree)
        groups = ([leaves[index] for index in pack] for pack in self._packs)
        return [jnp.concatenate(group, -1) if len(group) > 1 else group[0] for group in groups]

    def unpack(self, packs: Sequence[jax.Array]) -> Outputs:  # type: ignore[type-var]
        leaves: dict[int, jax.Array] = {}
        for members, pack in zip(self._packs, packs, strict=True):
            ends = list(itertools.accumulate(self._types[i].shape[-1] for i in members[:-1]))
            leaves.update(zip(members, jnp.split(pack, ends, -1) if ends else [pack], strict=True))
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])

    def empty(self) -> list[jax.Array]:
        """A pack of each kind, not yet written."""

        def allocate(members: Sequence[int]) -> jax.Array:
            first = self._types[members[0]]
            shape = (*first.shape[:-1], sum(self._types[index].shape[-1] for index in members))
            sharding = None if first.sharding.mesh.empty else first.sharding
            pack = jax.lax.empty(shape, first.dtype, out_sharding=sharding)
            return jax.lax.pcast(pack, tuple(first.manual_axis_type.varying), to="varying")

        return list(map(allocate, self._packs))


def _can_be_packed(sequence: jax.core.ShapedArray) -> bool:
    """A step of it needs a last axis that is whole on each device, and of a known size."""
    return (
        sequence.ndim > 1
        and sequence.sharding.spec[-1] is None
        and not jax.export.is_symbolic_dim(sequence.shape[-1])
        and not jax.dtypes.issubdtype(sequence.dtype, jax.dtypes.prng_key)
    )


def _with_width(sequence: jax.core.ShapedArray, width: int) -> jax.core.ShapedArray:
    return sequence.update(shape=(*sequence.shape[:-1], width))
