"""Prints what the planner's model says of an LSTM on an H100. It needs no card, and it measures
nothing. ffi/cuda/recurrent/model.cc is the model.
"""

import jax.numpy as jnp

from jaxlstm._runtime import cards, extension

STEPS = 128
CALLS = {
    "bfloat16": [
        *[(16, 128), (64, 256), (64, 512), (256, 512), (4096, 256)],
        *[(16, 768), (64, 1024), (256, 1024), (4096, 1024), (64, 2048)],
    ],
    "float32": [(64, 256), (16, 512), (64, 512), (256, 512), (64, 1024)],
}

if __name__ == "__main__":
    module = extension.load("cuda").module
    print("| Type | B | H | Kernel | Launches in a pass | Kernel, µs | Lean loop, µs |")
    print("| --- " * 7 + "|")
    for dtype, shapes in CALLS.items():
        for batch, units in shapes:
            itemsize = jnp.dtype(dtype).itemsize
            plan = module.plan(1, batch, STEPS, units, 4, itemsize, True, cards.h100(module))
            print(
                f"| {dtype} | {batch:,} | {units:,} | {plan.kernel} | {plan.launches}",
                f"| {plan.microseconds:.1f} | {plan.lean_loop_microseconds:.0f} |",
            )
