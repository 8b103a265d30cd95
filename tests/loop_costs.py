"""What training costs on an H100 when `auto` takes no kernel, by XLA's compiled program.

As a script, it prints the table of docs/cuda-kernels.md. It needs no card, and runs nothing.
"""

import contextlib
import os
import typing
from unittest import mock

import h100
import jax
import jax.numpy as jnp

import jaxlstm
from jaxlstm._recurrence import passes


@contextlib.contextmanager
def on_lax_scan():
    with contextlib.ExitStack() as stack:
        for function in passes._FORWARD, passes._BACKWARD:
            stack.enter_context(mock.patch.dict(vars(function), plain_off_cpu=function.plain))
        yield


class Call(typing.NamedTuple):
    cell: str
    dtype: str
    steps: int
    batch: int
    units: int
    masking: str  # "reset" or "seq_lengths"
    directions: int = 1

    def compiled(self, lean=True):
        """Without `lean`, the same two passes run on `lax.scan`."""

        def layer(x, weights, flags, reverse=False):
            masking = {self.masking: flags if self.masking == "reset" else flags.sum(1)}
            function = getattr(jaxlstm, self.cell)
            return function(x, weights, **masking, reverse=reverse, precision="default")[1]

        def both_ways(*args):
            return jax.vmap(lambda reverse: layer(*args, reverse))(jnp.array([False, True])).sum(0)

        def train(x, weights, flags, dy):
            function = both_ways if self.directions == 2 else layer
            y, pull_back = jax.vjp(lambda *args: function(*args, flags), x, weights)
            return y, pull_back(dy)

        gates, container = (
            (3, jaxlstm.GRUWeights) if self.cell == "gru" else (4, jaxlstm.LSTMWeights)
        )
        x = jax.ShapeDtypeStruct((self.batch, self.steps, self.units), self.dtype)
        kernel = jax.ShapeDtypeStruct((self.units, gates * self.units), self.dtype)
        weights = container(kernel, kernel, jax.ShapeDtypeStruct(kernel.shape[1:], self.dtype))
        with contextlib.nullcontext() if lean else on_lax_scan():
            return h100.compiled(train, x, weights, jax.ShapeDtypeStruct(x.shape[:2], bool), x)


CALLS = [
    Call("lstm", "float32", 128, 64, 256, "reset"),
    Call("gru", "float32", 50, 16, 512, "reset"),
    Call("lstm", "bfloat16", 127, 256, 1024, "seq_lengths", directions=2),
    Call("lstm", "bfloat16", 128, 4096, 1024, "reset"),
    Call("gru", "float16", 128, 4096, 1024, "seq_lengths"),
]


def costs(call, lean):
    """The operations of a step, the megabytes of temporaries, and the CPU seconds to compile."""
    jax.clear_caches()
    start = sum(os.times()[:4])  # with ptxas, which is a child process
    program = call.compiled(lean)
    seconds = sum(os.times()[:4]) - start
    megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
    return h100.operations_in_a_step(program, call.steps), megabytes, seconds


if __name__ == "__main__":
    CALLS[0].compiled(lean=False)  # the first compilation starts the compiler too
    print("| Call | T, B, H | Operations a step | Temporaries | Time to compile |")
    print("| --- " * 5 + "|")
    for call in CALLS:
        lean, usual = costs(call, lean=True), costs(call, lean=False)
        name = f"{call.dtype} {call.cell.upper()}, `{call.masking}`"
        name += ", both directions" * (call.directions == 2)
        print(
            f"| {name} | {call.steps}, {call.batch}, {call.units} | {usual[0]:.0f} → {lean[0]:.1f}",
            f"| {lean[1] / usual[1]:.2f}x | {lean[2] / usual[2]:.1f}x |",
        )
