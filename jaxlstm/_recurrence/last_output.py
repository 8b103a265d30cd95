"""`return_sequences=False`: each row's last output, from a run that gives only the final carry.

The final h is the last output, with two exceptions. A row with no live step keeps its initial h,
and a reset after the last live step zeroes it. So those resets are held back, and applied here.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlstm._recurrence.types import LIVE, RESET, Operands, Options
from jaxlstm._runtime.axes import Values


def run(options: Options, call: Operands, final_carry: Callable[[Operands], Values]) -> Values:
    """Returns y, final_memory and final_h. `final_carry` runs a call, and gives the last two."""
    axis, flags, ends_reset = options.time_axis, call.flags, None
    if flags is not None and "reset" in options.masking:
        is_late = _after_last_live_step(options, call)
        ends_reset = (is_late & (flags & RESET != 0)).any(axis)[..., None]
        call = call._replace(flags=jnp.where(is_late, 0, flags))
    results = final_carry(call)
    memory, h = results["final_memory"], results["final_h"]
    y = jnp.zeros_like(h) if call.x.shape[axis] == 0 else h
    if flags is not None:
        y = jnp.where((flags & LIVE != 0).any(axis)[..., None], y, 0)
    if ends_reset is not None:
        memory, h = jnp.where(ends_reset, 0, memory), jnp.where(ends_reset, 0, h)
    return {"y": y, "final_memory": memory, "final_h": h}


def _after_last_live_step(options: Options, call: Operands) -> jax.Array:
    """Booleans with the shape of the flags. "After" is in reading order."""
    assert call.flags is not None
    time = jax.lax.broadcasted_iota(jnp.int32, call.flags.shape, options.time_axis)
    order = jnp.where(bool(options.reverse) if call.reverse is None else call.reverse, -time, time)
    is_live, before_all = call.flags & LIVE != 0, jnp.iinfo(jnp.int32).min
    return order > order.max(options.time_axis, keepdims=True, initial=before_all, where=is_live)
