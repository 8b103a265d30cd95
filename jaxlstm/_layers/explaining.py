"""`jaxlstm.explain` of a stack of layers."""

from collections.abc import Sequence

import jax

from jaxlstm._layers.running import Runner
from jaxlstm._layers.stack import Params, Stack
from jaxlstm._recurrence import dispatch
from jaxlstm._recurrence.types import Operands, Options
from jaxlstm._runtime.dispatch import Explanation


def explain(
    stack: Stack,
    params: Params,
    x: jax.Array,
    platform: str,
    *,
    initial_carry: object = None,
    seq_lengths: object = None,
    mask: object = None,
    reset: object = None,
    return_carry: bool = False,
    return_sequences: bool = True,
    return_layers: bool = False,
    deterministic: object = None,
    rngs: object = None,
) -> Explanation:
    """The keywords are those of a layer's call. Dropout has no bearing on what runs."""
    found: dict[str, Explanation] = {}

    def observe(names: Sequence[str], options: Options, call: Operands) -> None:
        found[" and ".join(names)] = dispatch.explain(options, call, platform)

    Runner(stack, params, observe=observe)(
        x,
        initial_carry,
        seq_lengths=seq_lengths,
        mask=mask,
        reset=reset,
        return_carry=return_carry,
        return_sequences=return_sequences,
        return_layers=return_layers,
    )
    implementations = dict.fromkeys(choice.implementation for choice in found.values())
    reasons = (f"{names} on {choice}" for names, choice in found.items())
    return Explanation(", ".join(implementations), "\n".join(reasons))
