"""Shardings that JAX's types record: those of explicit meshes, and of `shard_map`.

Only batch axes and mapped axes are ever split between devices. `partitioning.py` does the split.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, ArrayType, NamedArray, Types

NO_MESH = AbstractMesh((), ())

_Split = dict[str, str | tuple[str, ...]]  # for some axes of arrays, the mesh axes that split them


def align(operands: Arrays) -> Arrays:
    """Gives the operands of one op types that agree.

    On an explicit mesh, each batch axis is sharded the same way in every array, and nothing else is
    sharded. Under `shard_map`, every array varies over the same mesh axes.
    """
    types = {name: jax.typeof(array.value) for name, array in operands.items()}
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types.values()))
    mesh = next((t.sharding.mesh for t in types.values() if any(t.sharding.spec)), None)
    split: _Split = {}  # as in the largest operand that is split at all
    for name in sorted(types, key=lambda name: (-types[name].ndim, -types[name].dtype.itemsize)):
        split = split or _mesh_axes(operands[name].axes, types[name])

    def aligned(array: NamedArray, aval: jax.core.ShapedArray) -> NamedArray:
        value, spec = array.value, tuple(map(split.get, array.axes))
        if mesh is not None and spec != tuple(aval.sharding.spec):
            value = jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec(*spec)))
        if lacking := varying - aval.manual_axis_type.varying:
            value = jax.lax.pcast(value, tuple(sorted(lacking)), to="varying")
        return NamedArray(value, array.axes)

    return {name: aligned(array, types[name]) for name, array in operands.items()}


def replicated(array: jax.Array, last_axes: int = 1) -> jax.Array:
    """The array with its last axes whole on each device, so that any slice of them works.

    An explicit mesh refuses most slices and reshapes of a sharded axis, and loops over one.
    """
    placement = jax.typeof(array).sharding
    if not any(placement.spec[-last_axes:]):
        return array
    spec = PartitionSpec(*placement.spec[:-last_axes])
    return jax.sharding.reshard(array, NamedSharding(placement.mesh, spec))


def abstract_results(operands: Arrays, results: Types) -> dict[str, jax.core.ShapedArray]:
    """JAX's abstract value for each result. The operands are aligned, and hold abstract values."""
    types: list[Any] = list(axes.values(operands).values())
    on_mesh = next((aval for aval in types if not aval.sharding.mesh.empty), types[0])
    sizes = axes.sizes(operands)
    split: _Split = {}
    for array in operands.values():
        split |= _mesh_axes(array.axes, array.value)

    def abstract(result: ArrayType) -> jax.core.ShapedArray:
        spec = PartitionSpec(*map(split.get, result.axes))
        return on_mesh.update(
            shape=tuple(sizes[axis] for axis in result.axes),
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(on_mesh.sharding.mesh, spec),
        )

    return {name: abstract(result) for name, result in results.items()}


def zeros(operands: Arrays, results: Types) -> Arrays:
    """Zeros that are sharded as results of these operands would be."""
    types = abstract_results(jax.tree.map(jax.typeof, operands), results)
    return {name: NamedArray(ad.zeros_like_aval(types[name]), results[name].axes) for name in types}


def run_automatic(function: Callable[[Arrays], Arrays], operands: Arrays, results: Types) -> Arrays:
    """Runs plain JAX, and leaves the shardings inside it to XLA.

    An explicit mesh refuses most reshapes of a sharded axis, and products that sum over one.
    """
    types = jax.tree.map(jax.typeof, operands)
    # No operand need look sharded: `vmap` hides the axis that it maps, which may be.
    meshes = (array_type.sharding.mesh for array_type in jax.tree.leaves(types))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(operands)

    def on_mesh(value: jax.Array) -> jax.Array:
        """Under `vmap`, JAX cannot transpose the `reshard` with which `auto_axes` would do this."""
        if not jax.typeof(value).sharding.mesh.empty:
            return value
        return value * jnp.ones((), value.dtype, out_sharding=NamedSharding(mesh, PartitionSpec()))

    shardings = {name: aval.sharding for name, aval in abstract_results(types, results).items()}
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return automatic(jax.tree.map(on_mesh, operands))


def _mesh_axes(names: axes.Axes, array_type: Any) -> _Split:
    """The mesh axes over which each of an array's batch axes and mapped axes is split."""
    pairs = zip(names, array_type.sharding.spec, strict=False)
    return {axis: over for axis, over in pairs if over and axes.is_batch_or_mapped(axis)}
