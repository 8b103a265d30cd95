"""JAX's classes, with the narrower types that they have in this folder."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import jax
from jax.extend import core

if TYPE_CHECKING:

    class Var(core.Var):
        """A variable that is an array."""

        aval: jax.core.ShapedArray

    class Equation(core.JaxprEqn):
        """An equation that has no literals among its operands."""

        invars: list[Var]  # type: ignore[assignment]
        outvars: list[Var]  # type: ignore[assignment]

        def replace(self, *args: object, **fields: object) -> "Equation": ...

else:
    Var, Equation = core.Var, core.JaxprEqn


class Structure(Protocol):
    """A `PyTreeDef`, which mypy cannot read."""

    def flatten_up_to(self, tree: object) -> list[Any]: ...

    def unflatten(self, leaves: Iterable[object]) -> Any: ...


def structure_of(tree: object) -> Structure:
    return jax.tree.structure(tree)
