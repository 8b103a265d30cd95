"""Imported models that a `Stack` cannot describe: all that NNX and Linen have in common.

Every layer of a stack has the same settings. In a chain each direction of each layer has its own,
and may have a learned initial state.
"""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlstm._cells import gru, lstm, onnx_variants
from jaxlstm._layers import stack
from jaxlstm._runtime import arguments
from jaxlstm._runtime.numerics import accumulator

Params = Mapping[str, Mapping[str, jax.Array]]  # by direction, and then by field

STATE_FIELDS = "initial_c", "initial_h"
# "separate" is "concat" between layers, and leaves the last layer's y as a pair.
MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], -1),
    "separate": lambda a, b: jnp.concatenate([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
}


class Direction(NamedTuple):
    """What one direction of one layer computes. `clip` and `input_forget` are ONNX's."""

    in_features: int
    hidden_features: int
    fields: tuple[str, ...]  # the names of its parameters
    activations: tuple[Any, ...]
    reverse: bool = False
    reset_after: bool = True
    clip: float | None = None
    input_forget: bool = False


class Layer(NamedTuple):
    directions: tuple[Direction, ...]  # one, or two in the order in which they are merged
    merge: str = "concat"


def names(index: int) -> tuple[str, str]:
    """What a layer's first and second directions are called in the parameter tree."""
    return f"layer_{index}", f"layer_{index}_reverse"


@dataclasses.dataclass(frozen=True)
class Chain:
    """`flip_output` reverses y in time. The settings after it are those of `jaxlstm.nnx.LSTM`."""

    cell: str
    layers: tuple[Layer, ...]
    flip_output: bool = False
    dropout_rate: float = 0.0
    time_major: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    checkpoint_every: int | None = None
    implementation: str = "auto"

    def __post_init__(self) -> None:
        for name in ("flip_output", "time_major"):
            arguments.flag(name, getattr(self, name))
        if not isinstance(self.dropout_rate, numbers.Real) or not 0 <= self.dropout_rate < 1:
            raise ValueError(f"`dropout_rate` must be in [0, 1), but is {self.dropout_rate!r}.")
        arguments.float_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)

    @property
    def has_dropout(self) -> bool:
        return self.dropout_rate > 0 and len(self.layers) > 1

    def directions(self) -> Iterator[tuple[str, Direction]]:
        for index, layer in enumerate(self.layers):
            yield from zip(names(index), layer.directions, strict=False)

    def draw(self, key: jax.Array, direction: Direction) -> dict[str, jax.Array]:
        """New parameters for one direction, from the layers' default initialisers."""
        units = direction.hidden_features
        columns = units * (4 if self.cell == "lstm" else 3)
        kinds: dict[str, tuple[stack.Initializer, stack.Shape]] = {
            "kernel": (stack.KERNEL_INIT, (direction.in_features, columns)),
            "recurrent_kernel": (stack.RECURRENT_KERNEL_INIT, (units, columns)),
            "peephole": (stack.PEEPHOLE_INIT, (3, units)),
            **dict.fromkeys(["bias", "recurrent_bias"], (stack.BIAS_INIT, (columns,))),
            **dict.fromkeys(STATE_FIELDS, (jax.nn.initializers.zeros, (units,))),
        }
        keys = jax.random.split(key, len(direction.fields))
        return {
            field: kinds[field][0](key, kinds[field][1], jnp.float32).astype(self.param_dtype)
            for field, key in zip(direction.fields, keys, strict=True)
        }

    def initialize_carry(
        self, params: Params, batch_shape: int | Sequence[int], dtype: Any
    ) -> tuple[Any, ...]:
        """The learned state where `params` has one, and zeros elsewhere."""
        dtype = self._compute_dtype(self.param_dtype if dtype is None else dtype)
        batch = arguments.shape("batch_shape", batch_shape)

        def carry(name: str, direction: Direction) -> Any:
            def state(field: str, dtype: Any) -> jax.Array:
                row = jnp.asarray(params.get(name, {}).get(field, 0), dtype)
                return jnp.broadcast_to(row, (*batch, direction.hidden_features))

            if self.cell == "gru":
                return state("initial_h", accumulator(dtype))
            return lstm.Carry(state("initial_c", accumulator(dtype)), state("initial_h", dtype))

        layers = [tuple(map(carry, names(i), own.directions)) for i, own in enumerate(self.layers)]
        return tuple(own if len(own) == 2 else own[0] for own in layers)

    def run(
        self,
        params: Params,
        dropout: stack.Dropout,
        x: Any,
        carry: Any,
        return_sequences: Any,
        **masking: Any,
    ) -> tuple[Any, Any]:
        x = arguments.floats("x", x)
        x = x.astype(self._compute_dtype(x.dtype))
        if x.ndim < 2:
            raise ValueError(f"`x` must have axes of time and features, but has shape {x.shape}.")
        batch = x.shape[1:-1] if self.time_major else x.shape[:-2]
        default = self.initialize_carry(params, batch, x.dtype)
        if carry is None:
            carry = default
        elif _outline(carry) != _outline(default):
            raise ValueError(
                f"The carry must have the form that `initialize_carry` gives: {_outline(default)}, "
                f"but is {_outline(carry)}."
            )
        finals, return_sequences = [], arguments.flag("return_sequences", return_sequences)
        for index, (layer, start) in enumerate(zip(self.layers, carry, strict=True)):
            x, outputs = dropout(x) if index else x, []
            starts = start if len(layer.directions) == 2 else [start]
            for name, direction, own in zip(names(index), layer.directions, starts, strict=False):
                final, y = self._run_direction(direction, x, params[name], own, masking)
                if not return_sequences and index == len(self.layers) - 1:
                    y = self._last_output(y, direction.reverse, masking)
                finals.append(final)
                outputs.append(y)
            x = MERGES[layer.merge](*outputs) if len(outputs) == 2 else outputs[0]
        result = tuple(outputs) if self.layers[-1].merge == "separate" else x
        if self.flip_output and return_sequences:
            result = jax.tree.map(lambda a: jnp.flip(a, 0 if self.time_major else -2), result)
        return jax.tree.unflatten(jax.tree.structure(carry), jax.tree.leaves(finals)), result

    def step(
        self, params: Params, dropout: stack.Dropout, x_t: Any, carry: Any, **masking: Any
    ) -> tuple[Any, jax.Array]:
        for name, direction in self.directions():
            if direction.reverse:
                raise ValueError(f"`step` cannot run `{name}`, which reads backward.")
        masking = {k: arguments.booleans(k, v)[None] for k, v in masking.items() if v is not None}
        one_step = dataclasses.replace(self, time_major=True, checkpoint_every=None)
        x = arguments.floats("x_t", x_t)[None]
        carry, y = one_step.run(params, dropout, x, carry, return_sequences=True, **masking)
        return carry, y[0]

    def _run_direction(
        self, direction: Direction, x: jax.Array, own: Any, carry: Any, masking: Mapping[str, Any]
    ) -> tuple[Any, jax.Array]:
        shared = "time_major", "precision", "checkpoint_every", "implementation"
        options = {name: getattr(self, name) for name in shared} | dict(masking)
        options |= {"reverse": direction.reverse, "activations": direction.activations}
        arrays = {field: own[field] for field in direction.fields if field not in STATE_FIELDS}
        function: Any = lstm.lstm
        container: Any = lstm.LSTMWeights
        if self.cell == "gru":
            function, container = gru.gru, gru.GRUWeights
            options["reset_after"] = direction.reset_after
        if direction.clip is not None or direction.input_forget:
            function = onnx_variants.run_variant
            options |= {"clip": direction.clip, "input_forget": direction.input_forget}
        return function(x, container(**arrays), carry, **options)

    def _last_output(self, y: jax.Array, reverse: bool, masking: Mapping[str, Any]) -> jax.Array:
        """Each row's in reading order, or 0 if the row has no live step."""
        y = y if self.time_major else jnp.moveaxis(y, -2, 0)
        is_live = jnp.ones(y.shape[:-1], bool)
        steps = jax.lax.broadcasted_iota(jnp.int32, is_live.shape, 0)
        if masking["mask"] is not None:
            mask = arguments.booleans("mask", masking["mask"])
            is_live &= mask if self.time_major else jnp.moveaxis(mask, -1, 0)
        if masking["seq_lengths"] is not None:
            lengths = arguments.lengths("seq_lengths", masking["seq_lengths"], y.shape[0])
            is_live &= steps < jnp.broadcast_to(lengths, steps.shape)
        order = -steps if reverse else steps
        last = order.max(0, keepdims=True, where=is_live, initial=jnp.iinfo(jnp.int32).min)
        return jnp.where((order == last)[..., None], y, 0).sum(0)

    def _compute_dtype(self, input_dtype: Any) -> Any:
        if self.dtype is not None:
            return self.dtype
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(arguments.float_dtype("dtype", input_dtype), self.param_dtype)


def _outline(carry: Any) -> Any:
    """The carry's nesting, whatever its containers are."""
    if isinstance(carry, tuple | list):
        return tuple(map(_outline, carry))
    return "array" if hasattr(carry, "shape") else type(carry).__name__
