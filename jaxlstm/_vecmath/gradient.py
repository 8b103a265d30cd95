"""Makes the native call differentiable. Given its result, derivatives are cheap in plain JAX."""

import functools

import jax

from jaxlstm._runtime import axes
from jaxlstm._runtime.axes import Arrays, NamedArray, Types
from jaxlstm._runtime.native_function import NativeFunction
from jaxlstm._vecmath import dispatch, native, reference
from jaxlstm._vecmath.types import Options


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply(options: Options, x: jax.Array) -> jax.Array:
    named = NamedArray(x, axes.batch_axes(x.ndim))
    return _ELEMENTWISE(options, {"x": named}, {"y": named.type})["y"].value


@apply.defjvp
def _differentiate(
    options: Options, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    y = apply(options, x)
    return y, reference.tangent(options, x, y, dx)


def _plain(options: Options, operands: Arrays, results: Types) -> Arrays:
    return {"y": jax.tree.map(functools.partial(reference.forward, options), operands["x"])}


def _native(chosen: str, options: Options, operands: Arrays, results: Types) -> Arrays:
    return {"y": jax.tree.map(functools.partial(native.forward, chosen, options), operands["x"])}


_ELEMENTWISE = NativeFunction("elementwise", dispatch.request, _plain, _native)
