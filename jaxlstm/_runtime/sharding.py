"""How arrays with named axes are spread over devices.

Each array of an op has a tuple of axis names. Arrays that share a name share that axis. Only batch
axes and mapped axes are ever split between devices.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, use_abstract_mesh

Axes = tuple[str, ...]
NO_MESH = AbstractMesh((), ())


def batch_axes(count: int) -> Axes:
    return tuple(f"batch{i}" for i in range(count))


def _can_split(axis: str) -> bool:
    return axis.startswith(("batch", "map"))


def align(arrays: Sequence[Any], axes: Sequence[Axes]) -> list[Any]:
    """Gives the operands of one op types that agree. Anything but an array passes through.

    On an explicit mesh, each batch axis is sharded the same way in every array, and nothing else is
    sharded. Under `shard_map`, every array varies over the same mesh axes.
    """
    types = {i: jax.typeof(a) for i, a in enumerate(arrays) if isinstance(a, jax.Array)}
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types.values()))
    mesh = next((t.sharding.mesh for t in types.values() if any(t.sharding.spec)), None)
    split: dict[str, Any] = {}
    for i, type_ in types.items():
        found = zip(axes[i], type_.sharding.spec, strict=False)
        split = split or {axis: over for axis, over in found if over and _can_split(axis)}

    aligned = list(arrays)
    for i, type_ in types.items():
        spec = tuple(map(split.get, axes[i]))
        if mesh is not None and spec != tuple(type_.sharding.spec):
            aligned[i] = jax.sharding.reshard(aligned[i], NamedSharding(mesh, PartitionSpec(*spec)))
        if lacking := varying - type_.manual_axis_type.varying:
            aligned[i] = jax.lax.pcast(aligned[i], tuple(sorted(lacking)), to="varying")
    return aligned


def partitioned(
    local: Callable[..., tuple[jax.Array, ...]], operands: Sequence[Axes], results: Sequence[Axes]
) -> Callable[..., tuple[jax.Array, ...]]:
    """Makes each device run `local` on its own rows. Left alone, XLA would gather every operand.

    Operands and results may have leading mapped axes besides the named ones; an operand that is
    not mapped has size 1 there. The first result must have every batch axis. A result that lacks
    the batch axes is a sum over them.
    """

    def with_mapped_axes(shapes: Sequence[Sequence[int]]) -> tuple[list[Axes], list[Axes]]:
        mapped = tuple(f"map{i}" for i in range(len(shapes[0]) - len(operands[0])))
        inputs = [
            tuple(m if shape[i] != 1 else f"one{k}_{i}" for i, m in enumerate(mapped)) + axes
            for k, (shape, axes) in enumerate(zip(shapes, operands, strict=True))
        ]
        return inputs, [mapped + axes for axes in results]

    def sharding_rule(mesh: Any, inputs: Any, outputs: Any) -> tuple[str, dict[str, Axes]]:
        sides = with_mapped_axes([value.shape for value in inputs])
        names = dict.fromkeys(axis for side in sides for axes in side for axis in axes)
        rule = " -> ".join(", ".join(" ".join(axes) for axes in side) for side in sides)
        return rule, {"need_replication_factors": tuple(a for a in names if not _can_split(a))}

    def partition(mesh: Any, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        input_axes, output_axes = with_mapped_axes([value.shape for value in inputs])
        found = zip(output_axes[0], outputs[0].sharding.spec, outputs[0].shape, strict=False)
        # XLA pads an axis that does not divide, and the padding would join the sums.
        split = {
            axis: over
            for axis, over, size in found
            if over
            and _can_split(axis)
            and size % math.prod(mesh.shape[name] for name in jax.tree.leaves(over)) == 0
        }

        def shardings(side: list[Axes]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, PartitionSpec(*map(split.get, a))) for a in side)

        def total(value: jax.Array, axes: Axes) -> jax.Array:
            over = jax.tree.leaves([over for axis, over in split.items() if axis not in axes])
            return jax.lax.psum(value, tuple(over)) if over else value

        def on_shard(*args: jax.Array) -> tuple[jax.Array, ...]:
            with use_abstract_mesh(NO_MESH):  # or an explicit mesh would type the shards too
                return tuple(map(total, local(*args), output_axes))

        return mesh, on_shard, shardings(output_axes), shardings(input_axes)

    call = custom_partitioning(local)
    call.def_partition(partition=partition, sharding_rule=sharding_rule)

    def split_if_possible(*args: jax.Array) -> tuple[jax.Array, ...]:
        # Under `shard_map` the rows are split already. If that leaves some mesh axes automatic,
        # `partition` would be given no mesh, so the call is replicated over those.
        return (local if jax.sharding.get_abstract_mesh().manual_axes else call)(*args)

    return split_if_possible
