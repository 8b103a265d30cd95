"""JAX's elementwise primitives, in terms of the instructions.

Every float is a float32 while it is in the loop. A 16-bit one is rounded where the program asks for
that, and where it is carried or stored. Every integer is a 32-bit word, in which a narrower one has
its own value.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._loops.instructions import Writer
from jaxlstm._loops.types import Equation
from jaxlstm._loops.views import View

Rule = Callable[..., View | list[View]]  # from a writer, the equation and a view of each operand

_SIGN_BIT = -(1 << 31)
# The kind of each type that a loop can hold: float, integer or boolean.
KINDS = {
    **dict.fromkeys(["float32", "bfloat16", "float16"], "f"),
    **dict.fromkeys(["int32", "int16", "int8", "uint32", "uint16", "uint8"], "i"),
    "bool": "b",
}
_16_BIT_FORMATS = {(8, 7): "bfloat16", (5, 10): "float16"}  # by bits of exponent and of fraction


def rule_for(equation: Equation) -> Rule | None:
    """None unless the equation is elementwise and has instructions. Its types are among `KINDS`."""
    name, params = equation.primitive.name, equation.params
    if name == "reduce_precision":
        bits = params["exponent_bits"], params["mantissa_bits"]
        return _reduce_precision if bits in _16_BIT_FORMATS or bits == (8, 23) else None
    old, new = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if name == "convert_element_type":
        return None if KINDS[old.name] == "f" and new == np.uint32 else _convert
    if name == "bitcast_convert_type":
        is_word = old.itemsize == new.itemsize == 4
        return _bitcast if is_word or (old.name, new.name) == ("uint16", "bfloat16") else None
    if name in _FOR_ANY_KIND:
        return _FOR_ANY_KIND[name]
    kind = KINDS[old.name]
    if name in _COMPARISONS:
        return functools.partial(_COMPARISONS[name], _FLOAT_ORDER if kind == "f" else _INT_ORDER)
    if kind != KINDS[new.name] and name != "is_finite":
        return None
    if kind == "i" and name in _FOR_INTEGERS:
        return lambda w, *others: wrapped(w, _FOR_INTEGERS[name](w, *others), new)
    return {"f": _FOR_FLOATS, "i": {}, "b": _FOR_BOOLEANS}[kind].get(name)


def word_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if KINDS[dtype.name] == "f" else np.int32)


def loaded(w: Writer, x: View, dtype: np.dtype) -> View:
    """Words, from a buffer of this type."""
    if dtype.itemsize == 4:
        return x
    x = w.map(f"widen_{_format(dtype)}", x)
    return wrapped(w, x, dtype) if dtype.kind == "i" else x


def storing(dtype: np.dtype) -> str:
    """The operation that writes words to a buffer of this type."""
    return "copy" if dtype.itemsize == 4 else f"narrow_{_format(dtype)}"


def _format(dtype: np.dtype) -> str:
    return dtype.name if KINDS[dtype.name] == "f" else f"{8 * dtype.itemsize}_bits"


def rounded(w: Writer, x: View, dtype: np.dtype) -> View:
    is_narrow = KINDS[dtype.name] == "f" and dtype.itemsize == 2
    return w.map(f"round_to_{dtype.name}", x) if is_narrow else x


def wrapped(w: Writer, x: View, dtype: np.dtype) -> View:
    """The integer of this type that has a word's low bits."""
    if not (spare := 32 - 8 * dtype.itemsize):
        return x
    if dtype.kind == "u":
        return w.map("bit_and", x, int(np.iinfo(dtype).max))
    return w.map("shift_right_arithmetic", w.map("shift_left", x, spare), spare)


def in_signed_order(w: Writer, equation: Equation, x: View) -> View:
    """Makes an equation's operands compare as int32 do. A second use undoes it."""
    return _neg(w, x) if equation.invars[0].aval.dtype == np.uint32 else x


def _as(operation: str) -> Callable[..., View]:
    return lambda w, _, *operands: w.map(operation, *operands)


def _not(w: Writer, x: View) -> View:
    return w.map("bit_xor", x, 1)


def _neg(w: Writer, x: View) -> View:
    return w.map("bit_xor", x, _SIGN_BIT)


def _abs(w: Writer, x: View) -> View:
    return w.map("bit_and", x, ~_SIGN_BIT)


def _with_sign_of(w: Writer, size: View | float, x: View) -> View:
    return w.map("bit_or", size, w.map("bit_and", x, _SIGN_BIT))


def _floor(w: Writer, x: View) -> View:
    nearest = w.map("round_to_even", x)
    return w.map("select", w.map("lt", x, nearest), nearest, w.map("sub", nearest, 1.0))


def _round(w: Writer, equation: Equation, x: View) -> View:
    if equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return w.map("round_to_even", x)
    # Adding a whole half would carry the float just below it up to 1.
    return _with_sign_of(w, _floor(w, w.map("add", _abs(w, x), 0.5 - 2.0**-25)), x)


def _sign(w: Writer, _: Equation, x: View) -> View:
    return w.map("select", w.map("lt", 0.0, _abs(w, x)), x, _with_sign_of(w, 1.0, x))


def _integer_pow(w: Writer, equation: Equation, x: View) -> View:
    def power(exponent: int) -> View:
        if exponent <= 1:
            return x if exponent else w.constant(1.0).broadcast(x.shape)
        square = w.map("mul", half := power(exponent // 2), half)
        return w.map("mul", square, x) if exponent % 2 else square

    exponent = equation.params["y"]
    return power(exponent) if exponent >= 0 else w.map("div", 1.0, power(-exponent))


def _pow(w: Writer, equation: Equation, x: View, y: View) -> View:
    is_float = jnp.issubdtype(equation.invars[1].aval.dtype, jnp.floating)
    return w.map("pow", x, y if is_float else w.map("to_float", y))


def _convert(w: Writer, equation: Equation, x: View) -> View:
    old, new = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    kinds = KINDS[old.name] + KINDS[new.name]
    if kinds in ("fb", "ib"):
        return _not(w, w.map("eq", x, 0.0) if kinds == "fb" else w.map("int_eq", x, 0))
    if kinds == "fi":
        x = w.map("to_int", x)
        low, high = (w.constant(int(limit)) for limit in (np.iinfo(new).min, np.iinfo(new).max))
        return (
            x if new.itemsize == 4 else _int_min(w, equation, _int_max(w, equation, x, low), high)
        )
    if kinds == "ii":
        return wrapped(w, x, new)
    if kinds == "if" and old == np.uint32:  # in two halves, each of which is exact
        high, low = w.map("shift_right_logical", x, 16), w.map("bit_and", x, 0xFFFF)
        x = w.map("add", w.map("mul", w.map("to_float", high), 65536.0), w.map("to_float", low))
    elif kinds in ("if", "bf"):
        x = w.map("to_float", x)
    return x if old.kind == "b" else rounded(w, x, new)


def _bitcast(w: Writer, equation: Equation, x: View) -> View:
    return x if equation.invars[0].aval.dtype.itemsize == 4 else w.map("shift_left", x, 16)


def _reduce_precision(w: Writer, equation: Equation, x: View) -> View:
    name = _16_BIT_FORMATS.get((equation.params["exponent_bits"], equation.params["mantissa_bits"]))
    return w.map(f"round_to_{name}", x) if name else x


def _select_n(w: Writer, _: Equation, which: View, first: View, *cases: View) -> View:
    for index, case in enumerate(cases, 1):
        is_chosen = which if len(cases) == 1 else w.map("int_lt", index - 1, which)
        first = w.map("select", is_chosen, first, case)
    return first


def _int_lt(w: Writer, equation: Equation, a: View, b: View) -> View:
    return w.map("int_lt", in_signed_order(w, equation, a), in_signed_order(w, equation, b))


def _int_max(w: Writer, equation: Equation, a: View, b: View) -> View:
    return w.map("select", _int_lt(w, equation, a, b), a, b)


def _int_min(w: Writer, equation: Equation, a: View, b: View) -> View:
    return w.map("select", _int_lt(w, equation, a, b), b, a)


def _int_sign(w: Writer, equation: Equation, x: View) -> View:
    zero = w.constant(0)
    return w.map("int_sub", _int_lt(w, equation, zero, x), _int_lt(w, equation, x, zero))


def _int_div(w: Writer, equation: Equation, a: View, b: View) -> View:
    return w.map("unsigned_div" if equation.invars[0].aval.dtype.kind == "u" else "int_div", a, b)


def _shift_right(w: Writer, equation: Equation, x: View, bits: View) -> View:
    """What comes in from the left depends on the operation, and not on the type."""
    name, size = equation.primitive.name, equation.invars[0].aval.dtype.itemsize
    return w.map(name, wrapped(w, x, np.dtype(f"{'u' if 'logical' in name else 'i'}{size}")), bits)


def _threefry(w: Writer, _: Equation, *words: View) -> list[View]:
    return [w.map("threefry_first", *words), w.map("threefry_second", *words)]


# How to test for ==, < and <=. With NaN, a <= b is not the opposite of b < a.
_FLOAT_ORDER = _as("eq"), _as("lt"), _as("le")
_INT_ORDER = _as("int_eq"), _int_lt, lambda w, e, a, b: _not(w, _int_lt(w, e, b, a))
_COMPARISONS: dict[str, Rule] = {
    "eq": lambda order, w, e, a, b: order[0](w, e, a, b),
    "ne": lambda order, w, e, a, b: _not(w, order[0](w, e, a, b)),
    "lt": lambda order, w, e, a, b: order[1](w, e, a, b),
    "gt": lambda order, w, e, a, b: order[1](w, e, b, a),
    "le": lambda order, w, e, a, b: order[2](w, e, a, b),
    "ge": lambda order, w, e, a, b: order[2](w, e, b, a),
}

_FOR_ANY_KIND: dict[str, Rule] = {"select_n": _select_n, "threefry2x32": _threefry}

_SAME_NAME = (
    "add sub mul div max min exp expm1 log log1p tanh logistic erf erfc erf_inv sqrt sin cos"
)
_FOR_FLOATS: dict[str, Rule] = {
    **{name: _as(name) for name in _SAME_NAME.split()},
    "add_any": _as("add"),
    "neg": lambda w, _, x: _neg(w, x),
    "abs": lambda w, _, x: _abs(w, x),
    "square": lambda w, _, x: w.map("mul", x, x),
    "one_minus_square": lambda w, _, x: w.map("mul", w.map("add", 1.0, x), w.map("sub", 1.0, x)),
    "rsqrt": lambda w, _, x: w.map("div", 1.0, w.map("sqrt", x)),
    "exp2": lambda w, _, x: w.map("pow", 2.0, x),
    "floor": lambda w, _, x: _floor(w, x),
    "ceil": lambda w, _, x: _neg(w, _floor(w, _neg(w, x))),
    "is_finite": lambda w, _, x: w.map("lt", _abs(w, x), math.inf),
    "clamp": lambda w, _, low, x, high: w.map("min", w.map("max", low, x), high),
    "round": _round,
    "sign": _sign,
    "integer_pow": _integer_pow,
    "pow": _pow,
}
_BITWISE = {name: _as(f"bit_{name}") for name in ("and", "or", "xor")}
_FOR_INTEGERS: dict[str, Callable[..., View]] = {
    **_BITWISE,
    **{name: _as(f"int_{name}") for name in ("add", "sub", "mul")},
    "neg": lambda w, _, x: w.map("int_sub", 0, x),
    "abs": lambda w, e, x: _int_max(w, e, x, w.map("int_sub", 0, x)),
    "not": lambda w, _, x: w.map("bit_xor", x, -1),
    "max": _int_max,
    "min": _int_min,
    "clamp": lambda w, e, low, x, high: _int_min(w, e, _int_max(w, e, low, x), high),
    "sign": _int_sign,
    "div": _int_div,
    "rem": lambda w, e, a, b: w.map("int_sub", a, w.map("int_mul", _int_div(w, e, a, b), b)),
    "shift_left": _as("shift_left"),
    "shift_right_logical": _shift_right,
    "shift_right_arithmetic": _shift_right,
}
_FOR_BOOLEANS: dict[str, Rule] = {**_BITWISE, "not": lambda w, _, x: _not(w, x)}
