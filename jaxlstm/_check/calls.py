"""From the sizes of a call, finds the case that `auto` would try for it."""

import jax
import jax.numpy as jnp

from jaxlstm._cells import gru, lstm
from jaxlstm._recurrence.dispatch import cuda_case
from jaxlstm._runtime import axes
from jaxlstm._runtime.dispatch import case_of_rows
from jaxlstm._runtime.trials.types import Case

_CELLS = {"lstm": (lstm, lstm.LSTMWeights, 4), "gru": (gru, gru.GRUWeights, 3)}


def case_for(call: Case) -> Case | str:
    """`call` has the call's own sizes, and no kernel. A string says why it needs no trial."""
    if call.function not in _CELLS:
        return case_of_rows(call)
    module, container, gates = _CELLS[call.function]
    found = []

    def trace() -> None:
        x = jnp.zeros((call.rows, call.steps, call.width), call.dtype)
        kernel = jnp.zeros((call.width, gates * call.width), call.dtype)
        options, checked = module.prepare(
            x,
            container(kernel, kernel),
            mask=jnp.ones(x.shape[:-1], bool) if "masked" in call.traits else None,
            precision="highest" if "highest" in call.traits else "default",
        )
        operands = options.named(checked.present())
        stacked = jax.tree.map(lambda array: jnp.stack([array] * call.models), operands)
        _, mapped = axes.add_mapped_axis(stacked, [0] * len(operands))
        found.append(cuda_case(options, mapped))

    jax.eval_shape(trace)
    return found[0]
