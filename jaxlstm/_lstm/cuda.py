"""The lowering for CUDA: an FFI call for the recurrence, and XLA for the large products around it.

The arguments and results are those of the functions of the same name in `reference`, on one
device's arrays with any leading mapped axes.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._lstm import reference
from jaxlstm._lstm.types import Operands, Options
from jaxlstm._runtime import cards, extension
from jaxlstm._runtime.kernel import over_mapped_axes

Arrays = Sequence[jax.Array]

forced_kernel: contextvars.ContextVar[str | None] = contextvars.ContextVar("kernel", default=None)


@contextlib.contextmanager
def force(kernel: str) -> Iterator[None]:
    """For tests and benchmarks: calls traced inside use the named kernel, or the "planned" one."""
    token = forced_kernel.set(kernel)
    try:
        yield
    finally:
        forced_kernel.reset(token)


def describe(options: Options, call: Operands) -> str:
    """Names the kernel for a call that is not mapped."""
    if call.c.size == 0:
        return "no kernel"
    plan = _plan(options, 1, math.prod(call.c.shape[:-1]), call.c.shape[-1])
    return (
        f"the {plan.kernel} kernel, with {plan.blocks} block(s) for each {plan.rows} rows, "
        f"planned for {cards.planning_device(_module())[0]}"
    )


def inference(options: Options, *args: jax.Array) -> Arrays:
    return _forward(options, args, save=False)


def forward(options: Options, *args: jax.Array) -> Arrays:
    return _forward(options, args, save=True)


def backward(options: Options, *args: jax.Array) -> Arrays:
    call = _Call(options, args)
    gates, old_c, _, dy, dc, dh = Operands.split(args)[1]
    results = [(options.dtype, 4)]
    dz, dc, dh = call.run("backward", [gates, old_c, dy], [dc, dh], results)

    def products(dz: jax.Array, *args: jax.Array) -> Arrays:
        return reference.product_gradients(options, *Operands.split(args), dz)

    return *over_mapped_axes(products, len(call.mapped))(dz, *args[:-3]), dc, dh


def _forward(options: Options, args: Arrays, save: bool) -> Arrays:
    call = _Call(options, args)
    x, kernel, _, vectors, c, h = call.operands[:6]
    # Skipped steps need no masking here, since the kernel does not use their projection.
    project = over_mapped_axes(functools.partial(reference.project, options), len(call.mapped))
    y = (options.dtype, 1)
    results = [y, (c.dtype, 4), (c.dtype, 1)] if save else [y]
    return call.run(
        "forward" if save else "inference", [project(x, kernel, vectors)], [c, h], results
    )


class _Call:
    """Brings one call to the handlers' form, which has one axis of models and one of rows.

    A mapped axis along which the recurrent kernel, direction and peepholes are shared joins the
    rows, so that it fills the tiles. The other mapped axes become the models.
    """

    def __init__(self, options: Options, args: Arrays) -> None:
        self.options = options
        self.operands = call = Operands.split(args)[0]
        depth = call.reverse.ndim
        self.mapped = jnp.broadcast_shapes(*(a.shape[:depth] for a in args))
        self.model_operands = [call.recurrent_kernel, call.reverse]
        if options.cell.peepholes:
            self.model_operands.append(call.vectors[..., call.kernel.shape[-1] :])
        self.per_model = jnp.broadcast_shapes(*(a.shape[:depth] for a in self.model_operands))
        self.model_axes = [i for i in range(depth) if self.per_model[i] != 1]
        self.row_axes = [i for i in range(depth) if self.per_model[i] == 1]
        *self.batch, self.units = call.c.shape[depth:]
        self.models = math.prod(self.per_model)
        self.rows = math.prod([*(self.mapped[i] for i in self.row_axes), *self.batch])

    def run(
        self, name: str, sequences: Arrays, state: Arrays, results: Sequence[tuple[Any, int]]
    ) -> Arrays:
        """Returns the first sequence, the two states, then the other sequences.

        `results` gives each sequence's type, and its width in multiples of H.
        """
        call, options, depth = self.operands, self.options, len(self.mapped)
        flags = self._fold(call.flags[..., None], is_sequence=True)[..., 0]
        args = [flags, *map(self._by_model, self.model_operands)]
        args += [self._fold(a, is_sequence=True) for a in sequences]
        args += [self._fold(a, is_sequence=False) for a in state]

        types = [jax.ShapeDtypeStruct((*flags.shape, n * self.units), t) for t, n in results]
        types[1:1] = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args[-2:]]
        sizes = self.models, self.rows, self.units
        space = _module().workspace_bytes(*sizes, options.dtype.itemsize, name == "backward")
        cooperative = _plan(options, *sizes).kernel == "cooperative"
        target = f"jaxlstm_cuda_lstm_{name}" + "_cooperative" * cooperative
        *values, _ = jax.ffi.ffi_call(target, [*types, jax.ShapeDtypeStruct((space,), jnp.uint8)])(
            *args,
            time_major=options.time_major,
            cell=options.cell.attribute(),
            tf32=jax.lax.Precision.HIGHEST not in options.precision,
            kernel=np.int32(_forced_index(options)),
        )

        sequence = call.flags.shape[depth:]
        return [
            self._unfold(value, (*(sequence if value.ndim == 4 else self.batch), value.shape[-1]))
            for value in values
        ]

    def _by_model(self, array: jax.Array) -> jax.Array:
        inner = array.shape[len(self.mapped) :]
        return jnp.broadcast_to(array, self.per_model + inner).reshape(self.models, *inner)

    def _order(self, rank: int, is_sequence: bool) -> list[int]:
        """The axes of an array in the handlers' order."""
        inner = list(range(len(self.mapped), rank))
        time = int(is_sequence and self.options.time_major)
        return [*self.model_axes, *inner[:time], *self.row_axes, *inner[time:]]

    def _fold(self, array: jax.Array, is_sequence: bool) -> jax.Array:
        inner = array.shape[len(self.mapped) :]
        middle = [self.rows]
        if is_sequence:
            middle.insert(0 if self.options.time_major else 1, inner[self.options.time_axis])
        full = jnp.broadcast_to(array, self.mapped + inner)
        ordered = full.transpose(self._order(full.ndim, is_sequence))
        return ordered.reshape(self.models, *middle, inner[-1])

    def _unfold(self, array: jax.Array, inner: tuple[int, ...]) -> jax.Array:
        shape = self.mapped + inner
        order = self._order(len(shape), is_sequence=array.ndim == 4)
        return array.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())


def _module() -> Any:
    return extension.load("cuda").module


def _forced_index(options: Options) -> int:
    is_forced = options.cuda_kernel not in (None, "planned")
    return _module().kernels.index(options.cuda_kernel) if is_forced else -1


def _plan(options: Options, models: int, rows: int, units: int) -> Any:
    name, device = cards.planning_device(_module())
    plan = _module().plan(
        models, rows, units, options.dtype.itemsize, device, _forced_index(options)
    )
    if plan is None:
        raise ValueError(f"The {options.cuda_kernel} kernel does not fit H = {units} on {name}.")
    return plan
