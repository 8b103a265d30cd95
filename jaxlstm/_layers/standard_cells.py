"""Tells whether a Flax cell computes just the LSTM or the GRU that our kernels do.

It compares programs and never values, since an adapter such as LoRA starts at zero. The cell's step
and our definition are traced together, and each result is brought to a normal form. That form does
not depend on the order of a sum, or on whether the gates' weights are joined or apart.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._loops import equations
from jaxlstm._loops.types import Equation, Var, structure_of
from jaxlstm._recurrence.activations import Named, name_of

Blocks = tuple[Hashable, ...]  # a value's expression, for each H columns of it
Variables = TypeVar("Variables")


class StandardCell(NamedTuple):
    """What a cell would be if it were standard. Each list has arrays that hold the gates in order.

    Attributes:
        dtype: That of the products. None means that of their operands.
        candidate_bias: What Linen's GRU adds to the product of h, for its gate n alone.
    """

    is_gru: bool
    kernels: list[jax.Array]
    recurrent_kernels: list[jax.Array]
    biases: list[jax.Array]
    gate_fn: Callable[[jax.Array], jax.Array]
    activation_fn: Callable[[jax.Array], jax.Array]
    dtype: DTypeLike | None
    precision: jax.lax.PrecisionLike = None
    candidate_bias: jax.Array | None = None

    def activations(self) -> tuple[Named, ...]:
        """As `lstm` or `gru` takes them, or empty if the kernels lack one."""
        gate, squash = name_of(self.gate_fn), name_of(self.activation_fn)
        if gate is None or squash is None:
            return ()
        return (gate, squash) if self.is_gru else (gate, squash, squash)

    def weights(self) -> LSTMWeights[jax.Array] | GRUWeights[jax.Array]:
        if not self.is_gru:
            return LSTMWeights(*self._joined())
        of_n = self.candidate_bias
        recurrent_bias = None if of_n is None else jnp.pad(of_n, (2 * len(of_n), 0))
        return GRUWeights(*self._joined(), recurrent_bias)

    def memory_and_h(self, carry: object) -> tuple[jax.Array, jax.Array]:
        """An LSTM's (c, h). A GRU's h is both."""
        arrays = jax.tree.leaves(carry)
        return arrays[0], arrays[-1]

    def product_type(self, x: jax.Array, h: jax.Array) -> DTypeLike:
        weights = self.kernels, self.recurrent_kernels, self.biases, self.candidate_bias
        return self.dtype or jnp.result_type(x, h, *jax.tree.leaves(weights))

    def fits(self, carry: object, x: jax.Array) -> bool:
        """Whether `step` can take these shapes."""
        if structure_of(carry) != structure_of(0 if self.is_gru else (0, 0)):
            return False
        memory, h = self.memory_and_h(carry)
        if h.ndim == 0 or memory.shape[-1:] != h.shape[-1:]:
            return False
        units = h.shape[-1]
        columns = units * (3 if self.is_gru else 4)
        return (
            _joins_to(self.kernels, (x.shape[-1], columns))
            and _joins_to(self.recurrent_kernels, (units, columns))
            and _joins_to(self.biases, (columns,))
            and (self.candidate_bias is None or self.candidate_bias.shape == (units,))
        )

    def step(self, carry: object, x: jax.Array) -> tuple[object, jax.Array]:
        """The definition, with the types and the roundings that Flax's cells have."""
        c, h = self.memory_and_h(carry)
        dtype, gate, squash = self.product_type(x, h), self.gate_fn, self.activation_fn
        kernel, recurrent_kernel, bias = (array.astype(dtype) for array in self._joined())
        from_x = jnp.dot(x.astype(dtype), kernel, precision=self.precision) + bias
        from_h = jnp.dot(h.astype(dtype), recurrent_kernel, precision=self.precision)
        if not self.is_gru:
            i, f, g, o = jnp.split(from_x + from_h, 4, -1)
            c = gate(f) * c + gate(i) * squash(g)
            h = gate(o) * squash(c)
            return (c, h), h
        (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
        if self.candidate_bias is not None:
            hn += self.candidate_bias.astype(dtype)
        z = gate(xz + hz)
        h = (1.0 - z) * squash(xn + gate(xr + hr) * hn) + z * h
        return h, h

    def _joined(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        join = functools.partial(jnp.concatenate, axis=-1)
        return join(self.kernels), join(self.recurrent_kernels), join(self.biases)


class Probe(NamedTuple):
    """`carry` has the shapes and types that a step returns."""

    is_standard: bool
    carry: object


def probe(
    step: Callable[[Variables, object, jax.Array], tuple[object, StandardCell | None]],
    variables: Variables,
    carry: object,
    x: jax.ShapeDtypeStruct,
) -> Probe:
    """`step` gives the cell's results, and what the cell would be if it were standard."""

    def both(variables: Variables, carry: object, x: jax.Array) -> tuple[object, object]:
        results, standard = step(variables, carry, x)
        if standard and standard.activations() and standard.fits(carry, x):
            return results, standard.step(carry, x)
        return results, None

    jaxpr, (results, expected) = jax.make_jaxpr(both, return_shape=True)(variables, carry, x)
    if jaxpr.effects or structure_of(results) != structure_of(expected):
        return Probe(False, results[0])
    flat = equations.flatten(jaxpr, equations.body_of_call)
    forms = _NormalForms(flat, units=expected[1].shape[-1])
    half = len(flat.outputs) // 2
    theirs, ours = flat.outputs[:half], flat.outputs[half:]
    has_same_forms = list(map(forms.of, theirs)) == list(map(forms.of, ours))
    # The forms say nothing of types. The cell may use the definition's, and those of its floats.
    allowed = _types(flat, ours)
    allowed |= {t.dtype for t in jaxpr.in_avals if jnp.issubdtype(t.dtype, jnp.floating)}
    has_same_types = (
        _types(flat, theirs) <= allowed and jaxpr.out_avals[:half] == jaxpr.out_avals[half:]
    )
    return Probe(has_same_forms and has_same_types, results[0])


def _joins_to(blocks: list[jax.Array], shape: tuple[int, ...]) -> bool:
    have_its_rows = {block.shape[:-1] for block in blocks} == {shape[:-1]}
    return have_its_rows and sum(block.shape[-1] for block in blocks) == shape[-1]


def _types(flat: equations.Flat, outputs: list[Var]) -> set[object]:
    needed = equations.needed_for(flat.equations, outputs)
    return {variable.aval.dtype for variable in equations.results_of(needed) if variable.aval.ndim}


class _NormalForms:
    """The normal form of each variable. An operation that it has no rule for stays opaque."""

    def __init__(self, flat: equations.Flat, units: int) -> None:
        self._known, self._units = flat.known, units
        self._forms: dict[Var, Blocks] = {}
        for equation in flat.equations:
            self._forms.update(zip(equation.outvars, self._results(equation), strict=True))

    def of(self, variable: Var) -> Blocks:
        if variable in self._forms:
            return self._forms[variable]
        value = self._known.get(variable)
        if variable.aval.ndim == 0 and value is not None and not isinstance(value, jax.Array):
            return (float(value),)  # type: ignore[arg-type]
        return self._opaque(variable, variable)

    def _opaque(self, variable: Var, expression: Hashable) -> Blocks:
        columns = variable.aval.shape[-1] if variable.aval.ndim else 1
        count = 1 if columns % self._units else columns // self._units
        return tuple((expression, block) for block in range(count))

    def _results(self, equation: Equation) -> list[Blocks]:
        name, params = equation.primitive.name, equation.params
        types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        operands, last = list(map(self.of, equation.invars)), types[0].ndim - 1
        is_in_blocks = all(t.ndim and t.shape[-1] % self._units == 0 for t in types)
        if name == "convert_element_type":
            return operands
        if name in ("reshape", "broadcast_in_dim") and _only_adds_leading_axes(equation):
            return operands
        if name == "concatenate" and params["dimension"] == last and is_in_blocks:
            return [sum(operands, ())]
        if name == "split" and params["axis"] == last and is_in_blocks:
            rest = iter(operands[0])
            return [
                tuple(next(rest) for _ in range(size // self._units)) for size in params["sizes"]
            ]
        if (
            name == "dot_general"
            and types[1].ndim == 2
            and params["dimension_numbers"] == (((last,), (0,)), ((), ()))
        ):
            return [tuple((name, operands[0], block, params["precision"]) for block in operands[1])]
        if name in ("add", "mul") and is_in_blocks and len(operands[0]) == len(operands[1]):
            return [tuple(map(functools.partial(_in_any_order, name), *operands))]
        expression = name, str(params), *operands
        return [self._opaque(v, (expression, i)) for i, v in enumerate(equation.outvars)]


def _only_adds_leading_axes(equation: Equation) -> bool:
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    is_transposed = bool(equation.params.get("dimensions"))
    return after == (1,) * (len(after) - len(before)) + before and not is_transposed


def _in_any_order(name: str, *operands: Hashable) -> Hashable:
    """A sum of sums is one sum, and so for products."""
    terms = collections.Counter[Hashable]()
    for operand in operands:
        if isinstance(operand, tuple) and operand[0] == name:
            terms.update(dict(operand[1]))
        else:
            terms[operand] += 1
    return name, frozenset(terms.items())
