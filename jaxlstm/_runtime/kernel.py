"""Takes a native call through vmap, higher derivatives, sharding and the choice of platform.

From the outside in, a call is:

1. `_call_p`, which owns the derivative and batching rules. (`custom_jvp` around `custom_vmap`
   looks like the same thing, but loses second derivatives inside `lax.scan`.)
2. `sharding.partitioned`, which splits the work between devices.
3. `_device_p`, which picks the platform when the program is lowered. (`lax.platform_dependent`
   around an FFI call fails under `shard_map` and on explicit meshes.)
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxlstm._runtime import sharding
from jaxlstm._runtime.dispatch import Request

Function = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """A function of arrays that has native code on some platforms.

    Each `vmap` adds a leading axis to every operand, of size 1 where the operand is not mapped, so
    shared weights are never copied. Results have the full size on those axes.

    Attributes:
        name: What jaxprs call it.
        twin: The same function in plain JAX, without mapped axes. It gives the result types and
            the derivatives, and runs on the platforms that `native` lacks.
        native: By platform, the function to run on one device's arrays, mapped axes included.
        operands: The axis names of each operand.
        results: The axis names of each result.
        check_platform: Raises if the kernel must not be lowered for the platform that it is given.
    """

    name: str
    twin: Function
    native: Mapping[str, Function]
    operands: Sequence[sharding.Axes]
    results: Sequence[sharding.Axes]
    check_platform: Callable[[str], object]

    @classmethod
    def build(
        cls,
        request: Request,
        options: Any,
        name: str,
        twin: Function,
        native: Function,
        operands: Sequence[sharding.Axes],
        results: Sequence[sharding.Axes],
    ) -> "Kernel":
        """From `twin(options, *arrays)` and `native(implementation, options, *arrays)`."""
        choices = request.native_choices().items()
        natives = {p: functools.partial(native, choice, options) for p, choice in choices}
        return cls(
            name, functools.partial(twin, options), natives, operands, results, request.choose
        )

    def __call__(self, *args: jax.Array) -> Sequence[jax.Array]:
        # The program is a parameter, not built at lowering, because JAX has to find the
        # custom_partitioning in it beforehand.
        return _call_p.bind(*args, kernel=self, program=jax.make_jaxpr(self._partitioned)(*args))

    def __repr__(self) -> str:
        return self.name

    def mapped_twin(self, *args: jax.Array) -> Sequence[jax.Array]:
        return tuple(over_mapped_axes(self.twin, args[0].ndim - len(self.operands[0]))(*args))

    @functools.cached_property
    def _partitioned(self) -> Function:
        def local(*args: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(_device_p.bind(*args, kernel=self))

        return sharding.partitioned(local, self.operands, self.results)


def over_mapped_axes(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    """Maps `function` over `depth` leading axes, on which an operand of size 1 is shared."""
    if depth == 0:
        return function

    def mapped(*args: jax.Array) -> Any:
        (size,) = jnp.broadcast_shapes(*(a.shape[:1] for a in args))
        axes = [0 if a.shape[0] == size else None for a in args]
        own = (a if axis == 0 else a[0] for a, axis in zip(args, axes, strict=True))
        return jax.vmap(over_mapped_axes(function, depth - 1), axes)(*own)

    return mapped


def _lower_device(ctx: Any, *args: Any, kernel: Kernel, platform: str = "") -> Any:
    if platform not in kernel.native:
        return mlir.lower_fun(kernel.mapped_twin)(ctx, *args)

    def local(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    # These are one device's arrays, so the native function need not know of any mesh.
    with jax.sharding.use_abstract_mesh(sharding.NO_MESH):
        ctx = ctx.replace(avals_in=local(ctx.avals_in), avals_out=local(ctx.avals_out))
        return mlir.lower_fun(kernel.native[platform])(ctx, *args)


_device_p = Primitive("jaxlstm_device")
_device_p.multiple_results = True
_device_p.def_abstract_eval(
    lambda *avals, kernel: jax.make_jaxpr(kernel.mapped_twin)(*avals).out_avals
)
mlir.register_lowering(_device_p, _lower_device)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(
        _device_p, functools.partial(_lower_device, platform=_platform), _platform
    )


def _lower_call(ctx: Any, *args: Any, kernel: Kernel, program: Any) -> Any:
    for platform in ctx.platforms or ctx.module_context.platforms:
        kernel.check_platform(platform)
    return mlir.lower_fun(jaxpr_as_fun(program))(ctx, *args)


def _run_call(*args: jax.Array, kernel: Kernel, program: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(kernel)(*args)


def _differentiate_call(primals: Any, tangents: Any, *, kernel: Kernel, program: Any) -> Any:
    return jax.jvp(kernel.mapped_twin, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch_call(_: Any, args: Any, axes: Any, *, kernel: Kernel, program: Any) -> Any:
    if all(axis is None for axis in axes):  # JAX calls this rule even then
        return kernel(*args), [None] * len(kernel.results)
    # A new axis, since folding it into a sharded batch axis would cost an all-gather.
    pairs = zip(args, axes, strict=True)
    results = kernel(
        *(jnp.expand_dims(a, 0) if i is None else jnp.moveaxis(a, i, 0) for a, i in pairs)
    )
    return results, [0] * len(results)


_call_p = Primitive("jaxlstm_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *avals, kernel, program: program.out_avals)
_call_p.def_impl(_run_call)
mlir.register_lowering(_call_p, _lower_call)
ad.primitive_jvps[_call_p] = _differentiate_call
batching.fancy_primitive_batchers[_call_p] = _batch_call
