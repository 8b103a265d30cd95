"""Times the LSTM recipes of docs/other-libraries.md against each library's own layer."""

import argparse
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import layouts
import numpy as np
import report
import timing
from timing import Row

PAGE = report.ROOT / "docs/other-libraries.md"
KEY = jax.random.key(0)

# The parameters, and the recipe and the library's layer as functions from those and x to y.
Pair = tuple[Any, Callable[..., jax.Array], Callable[..., jax.Array]]


def load_recipes() -> types.SimpleNamespace:
    """The page's own snippets, so that what is timed is what a reader copies."""
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    return types.SimpleNamespace(**names)


def equinox(recipes: Any, x: jax.Array, units: int) -> Pair:
    def scan(cell: Any, xs: jax.Array) -> jax.Array:
        def step(state: Any, x: jax.Array) -> Any:
            state = cell(x, state)
            return state, state[0]

        return jax.lax.scan(step, (jnp.zeros(units),) * 2, xs)[1]

    ours = jax.vmap(lambda cell, xs: recipes.unroll(cell, xs)[1], (None, 0))
    return recipes.eqx.nn.LSTMCell(x.shape[-1], units, key=KEY), ours, jax.vmap(scan, (None, 0))


def haiku(recipes: Any, x: jax.Array, units: int) -> Pair:
    hk = recipes.hk

    def unroll(x: jax.Array) -> jax.Array:
        core = hk.LSTM(units)
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    ours = hk.without_apply_rng(hk.transform(lambda x: recipes.HaikuLSTM(units)(x)[0]))
    theirs = hk.without_apply_rng(hk.transform(unroll))
    return theirs.init(KEY, x), ours.apply, theirs.apply


def keras(recipes: Any, x: jax.Array, units: int) -> Pair:
    def build(kind: Any) -> tuple[Any, Callable[..., jax.Array]]:
        layer = kind(units, return_sequences=True)
        layer.build(x.shape)
        others = [variable.value for variable in layer.non_trainable_variables]
        return layer.get_weights(), lambda params, x: layer.stateless_call(params, others, x)[0]

    params, theirs = build(recipes.keras.layers.LSTM)
    return params, build(recipes.KerasLSTM)[1], theirs


def gradient(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda params, x: jnp.square(function(params, x)).sum(), (0, 1))


def each_library(options: argparse.Namespace) -> Iterator[Row]:
    recipes = load_recipes()
    for steps, batch, width, units in options.shape or [(64, 32, 128, 256)]:
        sizes = {"T": steps, "B": batch, "D": width, "H": units}
        for library in equinox, haiku, keras:
            shape = (steps, batch, width) if library is haiku else (batch, steps, width)
            x = jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)
            params, ours, theirs = library(recipes, x, units)
            for mode, transform in ("inference", lambda function: function), ("training", gradient):
                work = f"{library.__name__.capitalize()}, {mode}"
                functions = {"recipe": transform(ours), "its own layer": transform(theirs)}
                tolerance = 1e-2  # loose enough for a GPU's TF32
                yield timing.compare(work, sizes, functions, (params, x), options.rounds, tolerance)


def layout(rows: Sequence[Row]) -> list[layouts.Line]:
    return [{"Library": row.work} | layouts.in_full(row) for row in rows]


PARTS = {"recipes": each_library}
TABLES = {"recipes": report.Table(["recipes"], layout)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    report.main(parser, PARTS, TABLES, shape=[(3, 2, 5, 7)])
