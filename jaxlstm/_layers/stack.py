"""Stacked and bidirectional layers of any cell: all that NNX and Linen have in common."""

import abc
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxlstm._cells.any_cell import zero_carry
from jaxlstm._runtime import arguments

Initializer = Callable[..., jax.Array]
Dropout = Callable[[jax.Array], jax.Array]
Weights = Mapping[str, Any]  # by `Stack.names`, each in the cell's container
Shape = tuple[int, ...]

KERNEL_INIT = jax.nn.initializers.lecun_normal()
RECURRENT_KERNEL_INIT = jax.nn.initializers.orthogonal()
BIAS_INIT = PEEPHOLE_INIT = jax.nn.initializers.zeros
PROJECTION_INIT = KERNEL_INIT

_MERGES = ("concat", "sum", "separate")


@dataclasses.dataclass(frozen=True)
class Stack(abc.ABC):
    """The settings that every layer has, which `jaxlstm.nnx.LSTM` documents.

    cells.py has a subclass for each cell.
    """

    cell: ClassVar[str]  # as in `Converted.cell`
    container: ClassVar[Any]  # of one direction's weights
    carry_fields: ClassVar[str]  # a letter for each array of one direction's carry
    model_settings: ClassVar[tuple[str, ...]]  # the cell's own that say what it computes, not how

    hidden_features: int
    num_layers: int
    bidirectional: bool
    merge: str
    reverse: bool
    dropout_rate: float
    use_bias: bool
    activations: Sequence[Any]
    time_major: bool
    dtype: Any
    param_dtype: Any
    kernel_init: Initializer
    recurrent_kernel_init: Initializer
    bias_init: Initializer
    precision: Any
    checkpoint_every: int | None
    implementation: str

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From a layer's arguments or attributes, among which there may be others."""
        return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        arguments.count("num_layers", self.num_layers)
        for name in ("bidirectional", "reverse", "use_bias", "time_major"):
            arguments.flag(name, getattr(self, name))
        if self.checkpoint_every is not None:
            arguments.count("checkpoint_every", self.checkpoint_every)
        if self.merge not in _MERGES:
            raise ValueError(f"`merge` must be one of {_MERGES}, but is {self.merge!r}.")
        if self.merge != "concat" and not self.bidirectional:
            raise ValueError(f"`merge={self.merge!r}` needs `bidirectional=True`.")
        if self.reverse and self.bidirectional:
            raise ValueError("`reverse=True` needs `bidirectional=False`.")
        self.check_cell()
        # As tuples, since `jit` hashes the settings.
        activations = tuple(a if isinstance(a, str) else tuple(a) for a in self.activations)
        object.__setattr__(self, "activations", activations)
        if not isinstance(self.dropout_rate, numbers.Real) or not 0 <= self.dropout_rate < 1:
            raise ValueError(f"`dropout_rate` must be in [0, 1), but is {self.dropout_rate!r}.")
        arguments.float_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            arguments.float_dtype("dtype", self.dtype)
        arguments.implementation(self.implementation)

    @abc.abstractmethod
    def check_cell(self) -> None:
        """Raises if `activations` or one of the cell's own settings is wrong."""

    @abc.abstractmethod
    def direction_parameters(self, in_features: int) -> dict[str, tuple[Initializer, Shape]]:
        """The parameters of one layer and direction, in the order in which they are drawn."""

    @abc.abstractmethod
    def run_direction(self, x: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        """The cell's function for whole sequences, with the cell's own settings."""

    @abc.abstractmethod
    def step_direction(self, x_t: jax.Array, weights: Any, carry: Any, **options: Any) -> Any:
        """Likewise, for one step."""

    @property
    def has_dropout(self) -> bool:
        return self.dropout_rate > 0 and self.num_layers > 1

    @property
    def output_features(self) -> int:
        """The width of one direction's h."""
        return self.hidden_features

    def names(self, layer: int) -> list[str]:
        """What one layer's directions are called in the parameter tree. Checkpoints hold these."""
        return [f"layer_{layer}", f"layer_{layer}_reverse"][: 1 + self.bidirectional]

    def parameters(self, in_features: int) -> dict[str, dict[str, Initializer]]:
        """The parameter tree, with a function from a random key to the value at each leaf."""

        def leaf(init: Initializer, shape: Shape) -> Initializer:
            # The orthogonal initialiser needs a QR decomposition, which 16-bit types lack.
            wide = jnp.float32 if jnp.dtype(self.param_dtype).itemsize == 2 else self.param_dtype
            return lambda key: jnp.asarray(init(key, shape, wide), self.param_dtype)

        tree = {}
        for layer in range(self.num_layers):
            own = self.direction_parameters(in_features)
            for name in self.names(layer):
                tree[name] = {field: leaf(init, shape) for field, (init, shape) in own.items()}
            directions = 2 if self.bidirectional and self.merge != "sum" else 1
            in_features = self.output_features * directions
        return tree

    def initialize_carry(self, batch_shape: int | Sequence[int], dtype: Any) -> tuple[Any, ...]:
        dtype = self._compute_dtype(self.param_dtype if dtype is None else dtype)
        own = self.direction_parameters(in_features=1).items()
        weights = self.container(**{n: jax.ShapeDtypeStruct(shape, dtype) for n, (_, shape) in own})
        types = jax.eval_shape(lambda weights: zero_carry(weights, batch_shape), weights)

        def carry() -> Any:  # new arrays each time, so that all can be donated
            return jax.tree.map(jnp.zeros_like, types)

        return tuple(
            (carry(), carry()) if self.bidirectional else carry() for _ in range(self.num_layers)
        )

    def run(
        self,
        weights: Weights,
        dropout: Dropout,
        x: Any,
        carry: Any,
        return_sequences: Any,
        **masking: Any,
    ) -> tuple[tuple[Any, ...], Any]:
        return_sequences = arguments.flag("return_sequences", return_sequences)

        def direction(
            is_last: bool, x: jax.Array, weights: Any, carry: Any, reverse: Any = self.reverse
        ) -> Any:
            return self.run_direction(
                x,
                weights,
                carry,
                reverse=reverse,
                time_major=self.time_major,
                checkpoint_every=self.checkpoint_every,
                return_sequences=return_sequences or not is_last,
                **self._cell_options(),
                **masking,
            )

        def both_directions(
            is_last: bool, x: jax.Array, forward: Any, backward: Any, carry: Any
        ) -> Any:
            # One mapped call, so that the two directions run side by side.
            stacked = jax.tree.map(lambda *pair: jnp.stack(pair), forward, backward)
            start = carry and _like(
                carry[0], map(jnp.stack, zip(*map(jax.tree.leaves, carry), strict=True))
            )
            reverse = jnp.array([False, True])
            ends, y = jax.vmap(functools.partial(direction, is_last), (None, 0, 0, 0))(
                x, stacked, start, reverse
            )
            final = jax.tree.map(lambda a: a[0], ends), jax.tree.map(lambda a: a[1], ends)
            return final, y[0] + y[1] if self.merge == "sum" else jnp.concatenate([*y], axis=-1)

        layer = both_directions if self.bidirectional else direction
        carry, y = self._through_layers(layer, weights, dropout, x, carry, "initial_carry")
        return carry, tuple(jnp.split(y, 2, axis=-1)) if self.merge == "separate" else y

    def step(
        self, weights: Weights, dropout: Dropout, x_t: Any, carry: Any, **masking: Any
    ) -> tuple[tuple[Any, ...], jax.Array]:
        for name in ("bidirectional", "reverse"):
            if getattr(self, name):
                raise ValueError(f"`step` needs `{name}=False`: later inputs are not known yet.")

        def layer(_: bool, x: jax.Array, weights: Any, carry: Any) -> Any:
            return self.step_direction(x, weights, carry, **masking, **self._cell_options())

        return self._through_layers(layer, weights, dropout, x_t, carry, "carry")

    def _cell_options(self) -> dict[str, Any]:
        names = "activations", "precision", "implementation"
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
            is_last = i == self.num_layers - 1
            final, x = layer(is_last, dropout(x) if i else x, *own, carry and carry[i])
            finals.append(final)
        if carry is None:
            return tuple(finals), x
        # In the caller's own containers, so that it can be the carry of a `lax.scan`.
        return _like(carry, jax.tree.leaves(finals)), x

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

        fields, array = self.carry_fields, jax.ShapeDtypeStruct((), jnp.float32)
        one = array if len(fields) == 1 else [array] * len(fields)
        expected = outline([(one, one) if self.bidirectional else one] * self.num_layers)
        if outline(carry) != expected:
            entry = fields if len(fields) == 1 else f"({', '.join(fields)})"
            entry = "(forward, backward) pair of carries" if self.bidirectional else entry
            raise ValueError(
                f"`{name}` must have one {entry} for each layer, as `initialize_carry` gives: "
                f"{expected}, but is {outline(carry)}."
            )
        for i, field in enumerate(fields):
            if len(shapes := {a.shape for a in jax.tree.leaves(carry)[i :: len(fields)]}) > 1:
                raise ValueError(f"Each {field} of `{name}` must have one shape, but has {shapes}.")


def _like(tree: Any, leaves: Iterable[jax.Array]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
