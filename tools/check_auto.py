"""Checks that a first use of `auto` makes a trial, follows its verdict, and gives right numbers."""

import os
import tempfile
import warnings

import backends
import jax
import jax.numpy as jnp
import oracle

import jaxlstm
from jaxlstm._runtime.trials import cache, machine


def main() -> None:
    problem = oracle.problem(8, 8, 3, 64, jnp.bfloat16)

    def gradients(args: tuple, cotangents: tuple) -> tuple:
        return jax.vjp(jaxlstm.lstm, *args)[1](cotangents)

    warnings.filterwarnings("error", "jaxlstm")
    lowered = jax.jit(gradients).lower(problem.args, problem.cotangents)
    print(jaxlstm.explain(problem.x, problem.weights))
    (verdict,) = cache.read_all(machine.setup(jax.devices()[0])).values()
    ran = "cuda" if backends.targets(lowered.as_text()) else "xla"
    assert ran == verdict.implementation("training"), f"{ran} ran, although {verdict}"
    actual = lowered.compile()(problem.args, problem.cotangents)
    oracle.assert_close(actual, problem.expected()[1], jnp.bfloat16)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["XDG_CACHE_HOME"] = empty
        main()
