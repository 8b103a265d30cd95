"""Stacked and bidirectional LSTMs: everything that the NNX and Linen layers have in common."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._lstm.api import lstm, lstm_step, zero_carry
from jaxlstm._lstm.cell import STANDARD, Cell
from jaxlstm._lstm.types import Carry, LSTMWeights
from jaxlstm._runtime import arguments

Initializer = Callable[..., jax.Array]
Dropout = Callable[[jax.Array], jax.Array]
Weights = Mapping[str, LSTMWeights]

KERNEL_INIT = jax.nn.initializers.lecun_normal()
RECURRENT_KERNEL_INIT = jax.nn.initializers.orthogonal()
BIAS_INIT = PEEPHOLE_INIT = jax.nn.initializers.zeros
PROJECTION_INIT = KERNEL_INIT
ACTIVATIONS = STANDARD

_MERGES = ("concat", "sum", "separate")


@dataclasses.dataclass(frozen=True)
class Stack:
    """A layer's settings, which `jaxlstm.nnx.LSTM` documents."""

    hidden_features: int
    num_layers: int
    bidirectional: bool
    merge: str
    reverse: bool
    dropout_rate: float
    use_bias: bool
    use_peepholes: bool
    projection_features: int | None
    activations: Sequence[Any]
    cell_clip: float | None
    time_major: bool
    dtype: Any
    param_dtype: Any
    kernel_init: Initializer
    recurrent_kernel_init: Initializer
    bias_init: Initializer
    peephole_init: Initializer
    projection_init: Initializer
    precision: Any
    checkpoint_every: int | None
    implementation: str

    def __post_init__(self) -> None:
        arguments.count("num_layers", self.num_layers)
        for name in ("bidirectional", "reverse", "use_bias", "use_peepholes", "time_major"):
            arguments.flag(name, getattr(self, name))
        for name in ("projection_features", "checkpoint_every"):
            if getattr(self, name) is not None:
                arguments.count(name, getattr(self, name))
        if self.merge not in _MERGES:
            raise ValueError(f"`merge` must be one of {_MERGES}, but is {self.merge!r}.")
        if self.merge != "concat" and not self.bidirectional:
            raise ValueError(f"`merge={self.merge!r}` needs `bidirectional=True`.")
        if self.reverse and self.bidirectional:
            raise ValueError("`reverse=True` needs `bidirectional=False`.")
        Cell.check(self.activations, self.cell_clip, self.use_peepholes)
        # As tuples, since `jit` hashes the settings.
        activations = tuple(a if isinstance(a, str) else tuple(a) for a in self.activations)
        object.__setattr__(self, "activations", activations)
        if not isinstance(self.dropout_rate, numbers.Real) or not 0 <= self.dropout_rate < 1:
            raise ValueError(f"`dropout_rate` must be in [0, 1), but is {self.dropout_rate!r}.")
        arguments.float_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)

    @property
    def has_dropout(self) -> bool:
        return self.dropout_rate > 0 and self.num_layers > 1

    @property
    def output_features(self) -> int:
        """The width of one direction's h."""
        return self.projection_features or self.hidden_features

    def names(self, layer: int) -> list[str]:
        """What one layer's directions are called in the parameter tree. Checkpoints hold these."""
        return [f"layer_{layer}", f"layer_{layer}_reverse"][: 1 + self.bidirectional]

    def parameters(self, in_features: int) -> dict[str, dict[str, Initializer]]:
        """The parameter tree, with a function from a random key to the value at each leaf."""

        def leaf(init: Initializer, *shape: int) -> Initializer:
            # The orthogonal initialiser needs a QR decomposition, which 16-bit types lack.
            wide = jnp.float32 if jnp.dtype(self.param_dtype).itemsize == 2 else self.param_dtype
            return lambda key: jnp.asarray(init(key, shape, wide), self.param_dtype)

        tree, units, outputs = {}, self.hidden_features, self.output_features
        for layer in range(self.num_layers):
            for name in self.names(layer):
                tree[name] = {
                    "kernel": leaf(self.kernel_init, in_features, 4 * units),
                    "recurrent_kernel": leaf(self.recurrent_kernel_init, outputs, 4 * units),
                }
                if self.use_bias:
                    tree[name]["bias"] = leaf(self.bias_init, 4 * units)
                if self.use_peepholes:
                    tree[name]["peephole"] = leaf(self.peephole_init, 3, units)
                if self.projection_features:
                    tree[name]["projection"] = leaf(self.projection_init, units, outputs)
            in_features = outputs * (2 if self.bidirectional and self.merge != "sum" else 1)
        return tree

    def initialize_carry(self, batch_shape: int | Sequence[int], dtype: Any) -> tuple[Any, ...]:
        dtype = self._compute_dtype(self.param_dtype if dtype is None else dtype)
        units, outputs = self.hidden_features, self.output_features
        shapes = (1, 4 * units), (outputs, 4 * units), (units, outputs)
        kernel, recurrent, projection = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        weights = LSTMWeights(kernel, recurrent, projection=projection)

        def carry() -> Carry:  # new arrays each time, so that all can be donated
            zero = functools.partial(zero_carry, batch_shape=batch_shape)
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(zero, weights))

        return tuple(
            (carry(), carry()) if self.bidirectional else carry() for _ in range(self.num_layers)
        )

    def run(
        self, weights: Weights, dropout: Dropout, x: Any, carry: Any, **masking: Any
    ) -> tuple[tuple[Any, ...], Any]:
        def direction(x: jax.Array, weights: Any, carry: Any, reverse: Any = self.reverse) -> Any:
            return lstm(
                x,
                weights,
                carry,
                reverse=reverse,
                time_major=self.time_major,
                checkpoint_every=self.checkpoint_every,
                **self._cell_options(),
                **masking,
            )

        def both_directions(x: jax.Array, forward: Any, backward: Any, carry: Any) -> Any:
            # One mapped call, so that the two directions run side by side.
            stacked = jax.tree.map(lambda *pair: jnp.stack(pair), forward, backward)
            start = carry and [jnp.stack(pair) for pair in zip(*carry, strict=True)]
            reverse = jnp.array([False, True])
            (c, h), y = jax.vmap(direction, (None, 0, 0, 0))(x, stacked, start, reverse)
            final = Carry(c[0], h[0]), Carry(c[1], h[1])
            return final, y[0] + y[1] if self.merge == "sum" else jnp.concatenate([*y], axis=-1)

        layer = both_directions if self.bidirectional else direction
        carry, y = self._through_layers(layer, weights, dropout, x, carry, "initial_carry")
        return carry, tuple(jnp.split(y, 2, axis=-1)) if self.merge == "separate" else y

    def step(
        self, weights: Weights, dropout: Dropout, x_t: Any, carry: Any, reset: Any
    ) -> tuple[tuple[Any, ...], jax.Array]:
        for name in ("bidirectional", "reverse"):
            if getattr(self, name):
                raise ValueError(f"`step` needs `{name}=False`: later inputs are not known yet.")

        def layer(x: jax.Array, weights: Any, carry: Any) -> Any:
            return lstm_step(x, weights, carry, reset=reset, **self._cell_options())

        return self._through_layers(layer, weights, dropout, x_t, carry, "carry")

    def _cell_options(self) -> dict[str, Any]:
        names = "activations", "cell_clip", "precision", "implementation"
        return {name: getattr(self, name) for name in names}

    def _through_layers(
        self,
        layer: Callable[..., Any],
        weights: Weights,
        dropout: Dropout,
        x: Any,
        carry: Any,
        carry_name: str,
    ) -> tuple[tuple[Any, ...], jax.Array]:
        x = arguments.floats("x", x)
        x = x.astype(self._compute_dtype(x.dtype))
        if carry is not None:
            self._check_carry(carry_name, carry)
        finals = []
        for i in range(self.num_layers):
            own = (weights[name] for name in self.names(i))
            final, x = layer(dropout(x) if i else x, *own, carry and carry[i])
            finals.append(final)
        if carry is None:
            return tuple(finals), x
        # In the caller's own containers, so that it can be the carry of a `lax.scan`.
        return jax.tree.unflatten(jax.tree.structure(carry), jax.tree.leaves(finals)), x

    def _compute_dtype(self, input_dtype: Any) -> Any:
        if self.dtype is not None:
            return self.dtype
        with jax.numpy_dtype_promotion("standard"):
            return jnp.promote_types(arguments.float_dtype("dtype", input_dtype), self.param_dtype)

    def _check_carry(self, name: str, carry: Any) -> None:
        def outline(node: Any) -> str:
            if isinstance(node, tuple | list):
                return "(" + ", ".join(map(outline, node)) + "," * (len(node) == 1) + ")"
            return "array" if hasattr(node, "shape") else type(node).__name__

        pair = (np.empty(0),) * 2
        expected = outline([(pair, pair) if self.bidirectional else pair] * self.num_layers)
        if outline(carry) != expected:
            entry = "(forward, backward) pair of carries" if self.bidirectional else "(c, h)"
            raise ValueError(
                f"`{name}` must have one {entry} for each layer, as `initialize_carry` gives: "
                f"{expected}, but is {outline(carry)}."
            )
        for i, field in enumerate("ch"):
            if len(shapes := {a.shape for a in jax.tree.leaves(carry)[i::2]}) > 1:
                raise ValueError(f"Each {field} of `{name}` must have one shape, but has {shapes}.")
