"""Makes each device run a function on its own rows. Left alone, XLA would gather every operand.

XLA shards intermediate values in ways that a `PartitionSpec` cannot express: unevenly, with padding
in the last shards, or over part of a mesh axis. So this module ignores the user's mesh, and works
from which device holds which shard.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.sharding import GSPMDSharding, get_op_sharding_from_serialized_proto

from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, Axes, NamedArray, Types
from jaxlstm._runtime.sharding import NO_MESH

Function = Callable[[Arrays], Arrays]

_DEVICES = "devices"  # the one axis of the mesh on which the shards run


def partitioned(function: Function, operands: Arrays, results: Types) -> Arrays:
    """`function(operands)`, split along batch axes and mapped axes.

    Each result that lacks one of those axes is summed across the devices that split it.
    """
    # Under `shard_map` the rows are split already. If that leaves some mesh axes automatic, the
    # call is repeated along those.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return function(operands)

    def infer(mesh: object, args: tuple[Arrays], results: Arrays) -> Arrays:
        return _Split.finest(*args[0].values()).shardings(results)

    # JAX flattens a dict in the order of its keys.
    sides = [[side[name].axes for name in sorted(side)] for side in (operands, results)]
    whole = {
        a: None for side in sides for names in side for a in names if not axes.is_batch_or_mapped(a)
    }
    call = custom_partitioning(function)
    call.def_partition(
        partition=functools.partial(_partition, function),
        infer_sharding_from_operands=infer,  # for GSPMD; Shardy reads the rule
        sharding_rule=" -> ".join(", ".join(" ".join(names) for names in side) for side in sides),
        need_replication_factors=tuple(whole),
        decode_shardings=False,
    )
    return call(operands)


def _partition(
    function: Function, mesh: object, args: tuple[Arrays], results: Arrays
) -> tuple[jax.sharding.Mesh, Function, Arrays, tuple[Arrays]]:
    (operands,) = args
    split, sizes = _Split.finest(*results.values(), *operands.values()), axes.sizes(operands)
    summed = {axis for result in results.values() for axis in split.lacking_from(result.axes)}
    unpadded = function
    for axis in sorted(summed):
        if sizes[axis] % split.count(axis):
            unpadded = functools.partial(
                _without_padding, unpadded, axis, sizes[axis], split.shards[axis]
            )

    def on_device(operands: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(NO_MESH):  # or an explicit mesh would type the shards
            return {name: split.total(array) for name, array in unpadded(operands).items()}

    flat_mesh = jax.sharding.Mesh(np.array(split.devices), (_DEVICES,))
    return flat_mesh, on_device, split.shardings(results), (split.shardings(operands),)


def _without_padding(
    function: Function, axis: str, size: int, shards: np.ndarray, operands: Arrays
) -> Arrays:
    """Runs a function on the part of one device's operands that lies within an axis's true size.

    No filling would make the padding harmless to every sum: a row of zeros can overflow, or pick
    a class whose logit is -inf, and its cotangent of 0 then gives NaN. So the padding is cut off.
    A shard is full, partly filled or empty, and the program has a branch for each that occurs.
    """
    padded_size = axes.sizes(operands)[axis]
    real_sizes = np.clip(size - shards * padded_size, 0, padded_size)
    distinct_sizes, branch_of_device = np.unique(real_sizes, return_inverse=True)

    def run(real_size: int, operands: Arrays) -> Arrays:
        if real_size == 0:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, operands))
        return _resized(function(_resized(operands, axis, real_size)), axis, padded_size)

    branches = [functools.partial(run, real_size) for real_size in distinct_sizes.tolist()]
    branch = jnp.asarray(branch_of_device, jnp.int32)[jax.lax.axis_index(_DEVICES)]
    return jax.lax.switch(branch, branches, operands)


def _resized(arrays: Arrays, axis: str, size: int) -> Arrays:
    """The arrays, cut to this size along an axis or filled up to it with zeros."""

    def resized(array: NamedArray) -> NamedArray:
        lengths = zip(array.axes, array.value.shape, strict=True)
        widths = [(0, size - length if name == axis else 0, 0) for name, length in lengths]
        zero = jnp.zeros((), array.value.dtype)
        return NamedArray(jax.lax.pad(array.value, zero, widths), array.axes)

    return {name: resized(a) if axis in a.axes else a for name, a in arrays.items()}


@dataclasses.dataclass(frozen=True)
class _Split:
    """How some axes are divided among devices.

    Attributes:
        devices: All of them, in the order in which the program numbers them.
        shards: For each axis that is divided, the index of the shard that each device holds.
    """

    devices: tuple[jax.Device, ...]
    shards: Mapping[str, np.ndarray]

    @classmethod
    def finest(cls, *arrays: NamedArray) -> "_Split":
        """That of the first array with the most shards along its batch axes and mapped axes."""
        splits = (cls._of(array) for array in arrays if array.value.sharding is not None)
        return max(splits, key=lambda split: math.prod(map(split.count, split.shards)))

    @classmethod
    def _of(cls, array: NamedArray) -> "_Split":
        sharding = array.value.sharding
        size = sharding.num_devices  # which every number of shards divides
        slices = sharding.devices_indices_map((size,) * len(array.axes))
        shards = {}
        for i, axis in enumerate(array.axes):
            parts = [range(size)[index[i]] for index in slices.values()]
            if axes.is_batch_or_mapped(axis) and len(parts[0]) < size:
                shards[axis] = np.array([part.start // len(part) for part in parts], np.int32)
        return cls(tuple(slices), shards)

    def count(self, axis: str) -> int:
        """The number of shards along an axis."""
        return int(self.shards[axis].max()) + 1 if axis in self.shards else 1

    def lacking_from(self, names: Axes) -> Axes:
        return tuple(axis for axis in self.shards if axis not in names)

    def shardings(self, arrays: Arrays) -> Arrays:
        return {
            name: NamedArray(self._sharding(array.axes), array.axes)
            for name, array in arrays.items()
        }

    def total(self, array: NamedArray) -> NamedArray:
        """Sums one device's result with those from the other shards of the axes that it lacks."""
        if not (summed := self.lacking_from(array.axes)):
            return array
        holders = self._holders(array.axes + summed)
        terms, copies = math.prod(map(self.count, summed)), holders.shape[-1]
        groups = holders.reshape(-1, terms, copies).swapaxes(1, 2).reshape(-1, terms)
        total = jax.lax.psum(array.value, _DEVICES, axis_index_groups=groups.tolist())
        return NamedArray(total, array.axes)

    def _holders(self, names: Axes) -> np.ndarray:
        """The numbers of the devices that hold each shard: [*shards along each axis, copies]."""
        keys = [self.shards[axis] for axis in names if axis in self.shards]
        order = sorted(range(len(self.devices)), key=lambda device: [key[device] for key in keys])
        return np.reshape(order, (*map(self.count, names), -1))

    def _sharding(self, names: Axes) -> Any:
        description = get_op_sharding_from_serialized_proto(b"")  # which means replicated
        if any(axis in self.shards for axis in names):
            holders = self._holders(names)
            has_copies = holders.shape[-1] > 1
            description.type = type(description.type).OTHER
            description.tile_assignment_devices = holders.ravel().tolist()
            description.tile_assignment_dimensions = holders.shape[: None if has_copies else -1]
            description.replicate_on_last_tile_dim = has_copies
        return GSPMDSharding(self.devices, description)
