"""Tells whether a Flax cell computes just the LSTM or the GRU that our kernels do.

It compares programs and never values, since an adapter such as LoRA starts at zero. The cell's step
and our definition are traced together, and each result is brought to a normal form. That form does
not depend on the order of a sum, or on whether the gates' weights are joined or apart.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlstm._cells.gru import GRUWeights
from jaxlstm._cells.lstm import LSTMWeights
from jaxlstm._loops import equations
from jaxlstm._loops.types import Equation, Var, structure_of
from jaxlstm._recurrence.activations import Named, name_of

Blocks = tuple[Hashable, ...]  # a value's expression, for each H columns of it


class StandardCell(NamedTuple):
    """What a cell would be if it were standard.

    Attributes:
        parts: Each field is None, or a list of arrays that hold the gates in order. In a GRU's
            `recurrent_bias`, the one array is that of n, since r and z have none.
        dtype: That of the products. None means that of their operands.
    """

    parts: LSTMWeights | GRUWeights
    gate_fn: Callable[[jax.Array], jax.Array]
    activation_fn: Callable[[jax.Array], jax.Array]
    dtype: DTypeLike | None
    precision: jax.lax.PrecisionLike = None

    @property
    def is_gru(self) -> bool:
        return isinstance(self.parts, GRUWeights)

    def activations(self) -> tuple[Named | None, Named | None]:
        return name_of(self.gate_fn), name_of(self.activation_fn)

    def product_type(self, x: jax.Array, h: jax.Array) -> DTypeLike:
        return self.dtype or jnp.result_type(x, h, *jax.tree.leaves(self.parts))

    def step(self, carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        h = carry if self.is_gru else carry[1]
        dtype, gate, squash = self.product_type(x, h), self.gate_fn, self.activation_fn
        kernel, recurrent_kernel, bias, recurrent_bias = (
            part and jnp.concatenate(part, -1).astype(dtype) for part in self.parts[:4]
        )
        from_x = jnp.dot(x.astype(dtype), kernel, precision=self.precision) + bias
        from_h = jnp.dot(h.astype(dtype), recurrent_kernel, precision=self.precision)
        if not self.is_gru:
            i, f, g, o = jnp.split(from_x + from_h, 4, -1)
            c = gate(f) * carry[0] + gate(i) * squash(g)
            h = gate(o) * squash(c)
            return (c, h), h
        (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
        z = gate(xz + hz)
        n = squash(xn + gate(xr + hr) * (hn if recurrent_bias is None else hn + recurrent_bias))
        h = (1.0 - z) * n + z * h
        return h, h


class Probe(NamedTuple):
    """`carry` has the shapes and types that a step returns."""

    is_standard: bool
    carry: Any


def probe(
    step: Callable[..., tuple[Any, StandardCell | None]], state: object, carry: Any, x: Any
) -> Probe:
    """`step(state, carry, x)` gives the cell's results, and what the cell seems to be."""

    def both(state: object, carry: Any, x: jax.Array) -> tuple[Any, Any]:
        results, standard = step(state, carry, x)
        fits = standard and all(standard.activations()) and _fits(standard, carry, x)
        return results, standard.step(carry, x) if standard and fits else None

    jaxpr, (results, expected) = jax.make_jaxpr(both, return_shape=True)(state, carry, x)
    if jaxpr.effects or structure_of(results) != structure_of(expected):
        return Probe(False, results[0])
    flat = equations.flatten(jaxpr, equations.body_of_call)
    forms = _NormalForms(flat, units=expected[1].shape[-1])
    half = len(flat.outputs) // 2
    found, wanted = (
        list(map(forms.of, side)) for side in (flat.outputs[:half], flat.outputs[half:])
    )
    # The forms say nothing of types. The cell may use the definition's, and those of its floats.
    used, allowed = (_types(flat, side) for side in (flat.outputs[:half], flat.outputs[half:]))
    allowed |= {t.dtype for t in jaxpr.in_avals if jnp.issubdtype(t.dtype, jnp.floating)}
    has_same_types = used <= allowed and jaxpr.out_avals[:half] == jaxpr.out_avals[half:]
    return Probe(found == wanted and has_same_types, results[0])


def _fits(cell: StandardCell, carry: Any, x: jax.Array) -> bool:
    """Whether the definition can take these shapes."""
    arrays = jax.tree.leaves(carry)
    if structure_of(carry) != structure_of(0 if cell.is_gru else (0, 0)):
        return False
    if any(array.ndim == 0 or array.shape[-1] != arrays[0].shape[-1] for array in arrays):
        return False
    units = arrays[0].shape[-1]
    width = units * (3 if cell.is_gru else 4)
    shapes = [(x.shape[-1], width), (units, width), (width,), (units,)]
    return all(
        {block.shape[:-1] for block in part} == {shape[:-1]}
        and sum(block.shape[-1] for block in part) == shape[-1]
        for part, shape in zip(cell.parts, shapes, strict=False)
        if part
    )


def _types(flat: equations.Flat, outputs: list[Var]) -> set[object]:
    needed = equations.needed_for(flat.equations, outputs)
    return {variable.aval.dtype for variable in equations.results_of(needed) if variable.aval.ndim}


class _NormalForms:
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
    return after == (1,) * (len(after) - len(before)) + before and not equation.params.get(
        "dimensions"
    )


def _in_any_order(name: str, *operands: Hashable) -> Hashable:
    """A sum of sums is one sum, and so for products."""
    terms = collections.Counter[Hashable]()
    for operand in operands:
        is_nested = isinstance(operand, tuple) and operand[0] == name
        terms.update(dict(operand[1]) if is_nested else [operand])  # type: ignore[index]
    return name, frozenset(terms.items())
