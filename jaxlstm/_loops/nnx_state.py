"""Lets a traced function update the NNX objects among its arguments.

NNX forbids a trace to change an object that was made outside it. So the function gets copies, and
what it changed in them is written back.
"""

import types
from collections.abc import Callable
from typing import TypeVar

import jax
from flax import nnx

Result = TypeVar("Result")
# The changed variables or, if attributes changed too, as under `model.eval()`, the whole new graph.
Changes = tuple[nnx.GraphDef | None, nnx.State]


def call(
    run: Callable[[Callable[[], tuple[Result, Changes]]], tuple[Result, Changes]],
    function: Callable[..., Result],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Result:
    """`function(*args, **kwargs)`, called by `run`. The function may be a module, or its method."""
    if isinstance(function, types.MethodType) and _is_object(owner := function.__self__):
        function, args = function.__func__, (owner, *args)
    leaves, structure = jax.tree.flatten((function, args, kwargs), is_leaf=_is_object)
    objects = {index: leaf for index, leaf in enumerate(leaves) if _is_object(leaf)}

    def with_copies() -> tuple[Result, Changes]:
        with nnx.merge_context(__name__, True) as merging:
            copies = merging.merge(definition, state)
        graph, before = nnx.graphdef(copies, graph=True), arrays_of(copies)
        called, args, kwargs = jax.tree.unflatten(
            structure, [copies.get(*pair) for pair in enumerate(leaves)]
        )
        result = called(*args, **kwargs)
        if nnx.graphdef(copies, graph=True) == graph:
            # An object that an outer trace closes over cannot be written to, but may well be read.
            return result, (None, changes(copies, before))
        with nnx.split_context(__name__) as splitting:
            return result, splitting.split(copies)

    with nnx.update_context(__name__):
        with nnx.split_context(__name__) as splitting:
            definition, state = splitting.split(objects)
        result, (new_definition, changed) = run(with_copies)
        if new_definition is None:
            nnx.update(objects, changed)
        else:
            with nnx.merge_context(__name__, False) as merging:
                merging.merge(new_definition, changed)
    return result


def changes(objects: object, before: dict[object, list[object]]) -> nnx.State:
    """The variables that are new, or hold other arrays, since `arrays_of` gave `before`."""
    flat = nnx.to_flat_state(nnx.state(objects, graph=True))
    return nnx.from_flat_state(
        (path, variable)
        for path, variable in flat
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
    )


def _is_object(value: object) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def arrays_of(objects: object) -> dict[object, list[object]]:
    """What each variable holds, by its path."""
    flat = nnx.to_flat_state(nnx.state(objects, graph=True))
    return {path: jax.tree.leaves(variable) for path, variable in flat}
