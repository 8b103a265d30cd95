"""Finds the line of a user's source that made an equation."""

import sys

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

_PLUMBING = ("jax", "jaxlstm", "contextlib", "functools")
# A loop or an operation in one of these is reported at the line that called the library.
_LIBRARIES = (*_PLUMBING, "flax", "haiku", "equinox", "keras")


def line_of(equation: JaxprEqn, caller: str | None = None) -> str:
    """JAX records the stack only as far up as the last `jit`, and `caller` is the line beyond."""
    step = getattr(equation.params.get("held"), "params", equation.params).get("jaxpr")
    return (
        users_line(equation)
        or caller
        or _first_line(equation, _PLUMBING)
        or (step and step.debug_info.func_src_info)
        or "an unknown line"
    )


def users_line(equation: JaxprEqn) -> str | None:
    return _first_line(equation, _LIBRARIES)


def with_present_line(equation: JaxprEqn) -> JaxprEqn:
    """A trace hides its caller, so a scan that we or a library made has no line of the user's."""
    if equation.primitive.name != "scan" or users_line(equation):
        return equation
    traceback = source_info_util.current().traceback
    here = equation.replace(source_info=equation.source_info.replace(traceback=traceback))
    return here if users_line(here) else equation


def is_library(path: str) -> bool:
    return path.startswith(_paths(_LIBRARIES))


def _first_line(equation: JaxprEqn, skipped_modules: tuple[str, ...]) -> str | None:
    traceback, skipped = equation.source_info.traceback, _paths(skipped_modules)
    for frame in getattr(traceback, "frames", ()):
        if not frame.file_name.startswith(skipped):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return None


def _paths(modules: tuple[str, ...]) -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return tuple(file.removesuffix("__init__.py") for file in files if file)
