"""Times the LSTM recipes of docs/other-libraries.md against each library's own layer."""

import argparse
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing

PAGE = pathlib.Path(__file__).parents[1] / "docs/other-libraries.md"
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=4, default=[64, 32, 128, 256], metavar=(*"TBDH",)
    )
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    (steps, batch, width, units), recipes = args.shape, load_recipes()
    print(f"{timing.machine()}; T, B, D, H = {args.shape}; milliseconds")
    table = timing.Table("library", "mode")
    for library in equinox, haiku, keras:
        shape = (steps, batch, width) if library is haiku else (batch, steps, width)
        x = jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)
        params, *functions = library(recipes, x, units)
        for mode, transform in ("inference", lambda function: function), ("training", gradient):
            ours, theirs = (timing.jitted(transform(own), params, x) for own in functions)
            errors = jax.tree.leaves(jax.tree.map(timing.relative_error, ours(), theirs()))
            if not all(error < 1e-2 for error in errors):  # loose enough for a GPU's TF32
                raise SystemExit(f"the recipe for {library.__name__} is off by {errors}")
            times = timing.interleave({"recipe": ours, "its own": theirs}, args.rounds)
            table.add([library.__name__, mode], times)


if __name__ == "__main__":
    main()
