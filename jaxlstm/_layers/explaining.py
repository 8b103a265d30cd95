"""`jaxlstm.explain` of a stack of layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlstm._layers.running import Runner
from jaxlstm._layers.stack import Params, Stack
from jaxlstm._recurrence import run
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime import axes
from jaxlstm._runtime.dispatch import Explanation


def explain(
    stack: Stack,
    params: Params,
    x: jax.Array,
    platform: str,
    *,
    deterministic: object = None,
    rngs: object = None,
    **keywords: Any,
) -> Explanation:
    """The keywords are those of a layer's call. Dropout has no bearing on what runs."""
    found: dict[str, Explanation] = {}

    def observe(names: Sequence[str], options: Options, call: Operands) -> None:
        operands = options.named(call.present())
        if len(names) == 2:  # under a `vmap` over the directions, whose axis these arrays hide
            operands = _for_both_directions(operands)
        found[" and ".join(names)] = run.explain(options, operands, platform)

    Runner(stack, params, observe=observe)(x, **keywords)
    implementations = dict.fromkeys(choice.implementation for choice in found.values())
    reasons = (f"{names} on {choice}" for names, choice in found.items())
    return Explanation(", ".join(implementations), "\n".join(reasons))


def _for_both_directions(operands: axes.Arrays) -> axes.Arrays:
    """The directions share x and its flags, and have their own weights and carries."""
    shared = axes.select(operands, "x", "flags")
    doubled = jax.tree.map(lambda array: jnp.stack([array, array]), operands)
    return axes.add_mapped_axis(doubled, [0] * len(doubled))[1] | shared
