"""Applies a stack of layers to its input, for NNX and Linen alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlstm._cells import onnx_variants
from jaxlstm._cells.any_cell import Weights
from jaxlstm._layers import carries, requirements
from jaxlstm._layers.stack import CellCarry, GivenCarry, Params, Stack
from jaxlstm._layers.structure import Direction, Layer
from jaxlstm._recurrence import run as recurrence
from jaxlstm._recurrence import validation
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import arguments
from jaxlstm._runtime.axes import Values
from jaxlstm._runtime.int8 import QuantizedMatrix

Dropout = Callable[[jax.Array], jax.Array]
Tree = TypeVar("Tree")

# How the outputs of a layer's two directions are joined, unless they lie side by side.
_MERGES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "sum": jnp.add,
    "mul": jnp.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


def no_dropout(x: jax.Array) -> jax.Array:
    return x


@dataclasses.dataclass(frozen=True, repr=False)  # Linen's `tabulate` would print every setting
class Runner:
    """A stack with all that one call needs from its framework. The methods are the layers'."""

    stack: Stack
    params: Params
    dropout: Dropout = no_dropout
    weight_dropout: Dropout = no_dropout
    # Is given each call of a cell, with the names of the directions that it runs side by side.
    observe: Callable[[Sequence[str], Options, Operands], None] | None = None

    def __call__(
        self,
        x: ArrayLike,
        initial_carry: object = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_carry: bool = False,
        return_sequences: bool = True,
        return_layers: bool = False,
    ) -> object:
        masking = {"seq_lengths": seq_lengths, "mask": mask, "reset": reset}
        return_sequences = arguments.flag("return_sequences", return_sequences)
        if arguments.flag("return_layers", return_layers) and not return_sequences:
            raise ValueError(
                "`return_layers=True` needs `return_sequences=True`. The last h of each layer is "
                "in the carry."
            )
        validation.check_order("x", x, initial_carry, self.stack.weights(self.params["layer_0"]))
        self._check_call(initial_carry, **masking)
        starts = self._starts(initial_carry, "initial_carry")
        finals, outputs = self._run(x, starts, return_sequences, **masking)
        model = self.stack.structure
        if model.flip_output and return_sequences:
            outputs[-1] = jnp.flip(outputs[-1], self.stack.time_axis)
        y: object = outputs[-1]
        if model.layers[-1].merge == "separate":
            width = self.stack.output_features(model.layers[-1].directions[0])
            y = outputs[-1][..., :width], outputs[-1][..., width:]
        if return_layers:
            y = *outputs[:-1], y
        if arguments.flag("return_carry", return_carry):
            return carries.join(finals, initial_carry), y
        return y

    def step(
        self,
        carry: GivenCarry | None,
        x_t: ArrayLike,
        *,
        mask: ArrayLike | None,
        reset: ArrayLike | None,
    ) -> tuple[GivenCarry, jax.Array]:
        stack = self.stack
        for layer in stack.structure.layers:
            if any(direction.reverse for direction in layer.directions):
                name = "bidirectional" if len(layer.directions) == 2 else "reverse"
                raise ValueError(f"`step` needs `{name}=False`: later inputs are not known yet.")
        first = stack.weights(self.params["layer_0"])
        validation.check_order("x_t", x_t, carry, first)
        requirements.check_step(stack.requires, carry, mask)
        x, masking = validation.check_step(x_t, first.kernel, mask=mask, reset=reset)
        starts = self._starts(carry, "carry")
        if stack.learn_initial_state and "reset" in masking:
            is_reset = masking.pop("reset")[0]
            starts = carries.restart(starts, self._starts(None, "carry"), is_reset)
        if not stack.time_major:  # so that locked dropout finds the time axis
            x = jnp.moveaxis(x, 0, -2)
            masking = {name: jnp.moveaxis(flags, 0, -1) for name, flags in masking.items()}
        finals, outputs = self._run(x, starts, True, checkpoint_every=None, **masking)
        final = cast(GivenCarry, carries.join(finals, carry))
        return final, jnp.squeeze(outputs[-1], stack.time_axis)

    def gates_and_states(
        self, x: ArrayLike, carry: object, **masking: ArrayLike | None
    ) -> dict[str, Values]:
        self._check_call(carry, **masking)
        x, found, starts = self._cast(x), {}, self._starts(carry, "initial_carry")
        for index, (layer, names) in enumerate(self.stack.structure.named_layers()):
            for name, direction, start in zip(names, layer.directions, starts[index], strict=True):
                weights = self.stack.weights(self.params[name])
                call = self._prepare(direction, x, weights, start, **masking)
                found[name] = recurrence.gates_and_states(*call)
            x = _merge(layer, [found[name]["h"] for name in names])
        return found

    def _check_call(self, carry: object, seq_lengths: object, mask: object, reset: object) -> None:
        requirements.check_call(self.stack.requires, carry, seq_lengths, mask)
        if reset is not None and self.stack.learn_initial_state:
            raise ValueError(
                "`reset` would start each segment from zero, and this layer has a learned initial "
                "state. `step` resets to that state, so run it in a `lax.scan`."
            )

    def _starts(self, carry: object, name: str) -> carries.ByLayer:
        """The carry that each direction starts from, where None stands for zero."""
        if carry is not None:
            return carries.split(self.stack, carry, name)

        def start(name: str) -> CellCarry | None:
            is_learned = self.stack.learn_initial_state
            return self.stack.learned_carry(self.params[name]) if is_learned else None

        return [list(map(start, names)) for _, names in self.stack.structure.named_layers()]

    def _cast(self, x: ArrayLike) -> jax.Array:
        x = arguments.floats("x", x)
        return x.astype(self.stack.compute_dtype(x.dtype))

    def _run(
        self, x: ArrayLike, starts: carries.ByLayer, return_sequences: bool, **options: object
    ) -> tuple[carries.ByLayer, list[jax.Array]]:
        """The final carry and the output of each layer."""
        model, x = self.stack.structure, self._cast(x)
        finals, outputs = [], []
        for index, (layer, names) in enumerate(model.named_layers()):
            final, x = self._run_layer(
                layer,
                self.dropout(x) if index else x,
                names,
                starts[index],
                return_sequences=return_sequences or index < len(model.layers) - 1,
                **options,
            )
            finals.append(final)
            outputs.append(x)
        return finals, outputs

    def _weights(self, name: str) -> Weights:
        """One direction's weights for this call."""
        weights = self.stack.weights(self.params[name])
        if isinstance(weights.recurrent_kernel, QuantizedMatrix):  # which is never trained
            return weights
        dropped = self.weight_dropout(cast(jax.Array, weights.recurrent_kernel))
        return weights._replace(recurrent_kernel=dropped)

    def _run_layer(
        self,
        layer: Layer,
        x: jax.Array,
        names: Sequence[str],
        starts: Sequence[CellCarry | None],
        **options: object,
    ) -> tuple[list[CellCarry], jax.Array]:
        def run(
            names: Sequence[str],
            direction: Direction,
            weights: Weights,
            start: CellCarry | None,
            reverse: bool | jax.Array,
        ) -> tuple[CellCarry, jax.Array]:
            call = self._prepare(direction, x, weights, start, reverse=reverse, **options)
            if self.observe is not None:
                self.observe(names, *call)
            results = recurrence.run(*call)
            return self.stack.make_carry(results["final_memory"], results["final_h"]), results["y"]

        weights = list(map(self._weights, names))
        reverse = [direction.reverse for direction in layer.directions]
        if _can_share_a_call(layer, starts):
            # One mapped call, so that the two directions run side by side.
            both = jax.vmap(functools.partial(run, names, layer.directions[0]))
            results = both(_stacked(weights), _stacked(starts), jnp.array(reverse))
            each = [jax.tree.map(lambda a, k=k: a[k], results) for k in range(2)]
        else:
            alone = [[name] for name in names]
            each = list(map(run, alone, layer.directions, weights, starts, reverse))
        return [final for final, _ in each], _merge(layer, [y for _, y in each])

    def _prepare(
        self,
        direction: Direction,
        x: jax.Array,
        weights: Weights,
        start: CellCarry | None,
        **options: object,
    ) -> tuple[Options, Operands]:
        """Checks the call of one direction. `options` replace the stack's own."""
        stack = self.stack
        settings: dict[str, object] = {
            "activations": direction.activations,
            "reverse": direction.reverse,
            "time_major": stack.time_major,
            "precision": stack.precision,
            "checkpoint_every": stack.checkpoint_every,
            "implementation": stack.implementation,
        }
        if stack.cell == "lstm":
            settings["cell_clip"] = stack.cell_clip
        else:
            settings["reset_after"] = direction.reset_after
        checked, call = stack.module.prepare(x, weights, start, **settings | options)
        if direction.clip is not None or direction.input_forget:
            cell = onnx_variants.variant_of(checked.cell, direction.clip, direction.input_forget)
            checked = dataclasses.replace(checked, cell=cell)
        return checked, call


def _can_share_a_call(layer: Layer, starts: Sequence[CellCarry | None]) -> bool:
    """Whether the layer has two directions that differ only in their order and their values."""
    if len(layer.directions) == 1:
        return False
    first, second = layer.directions
    first_start, second_start = (jax.tree.map(jnp.shape, start) for start in starts)
    return first._replace(reverse=second.reverse) == second and first_start == second_start


def _stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _merge(layer: Layer, outputs: Sequence[jax.Array]) -> jax.Array:
    if layer.is_side_by_side:
        return jnp.concatenate(outputs, axis=-1)
    return _MERGES[layer.merge](*outputs)
