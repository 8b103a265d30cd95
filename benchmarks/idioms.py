"""Times `auto` inside the programs that users write, against plain JAX.

The LSTM's peer is `implementation="xla"`. Softmax and the losses are compared with jax.nn and
Optax. Every op's input is computed in the same `jit`.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import idioms_lstm
import idioms_rows
import jax
import timing
from idioms_case import Case, Program

import jaxlstm

GROUPS = idioms_lstm.GROUPS | idioms_rows.GROUPS


def prepare(program: Program, args: Any) -> tuple[Callable[[], Any], int]:
    """Returns what runs a program, and the bytes of its temporaries and results."""
    compiled = jax.jit(program).lower(*args).compile()
    memory = compiled.memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*args)), size


def measure(case: Case, rounds: int) -> float:
    """Checks a case and prints its row. Returns our speed-up."""
    args = jax.device_put(case.args)
    (ours, our_bytes), (peer, peer_bytes) = prepare(case.ours, args), prepare(case.peer, args)
    leaves = jax.tree.leaves(args)
    tolerance = 1e-4 if all(a.dtype != jax.dtypes.bfloat16 for a in leaves) else 0.05
    for actual, expected in zip(jax.tree.leaves(ours()), jax.tree.leaves(peer()), strict=True):
        if not (error := timing.relative_error(actual, expected)) <= tolerance:
            raise SystemExit(f"{case.work} of {case.sizes} is off by {error:.1e}")
    times = timing.interleave({"ours": ours, "peer": peer}, rounds)
    speed_up = times["peer"].milliseconds / times["ours"].milliseconds
    cells = [case.work, ", ".join(map(str, case.sizes)), *map(str, times.values())]
    cells += [f"{speed_up:.2f}x", f"{our_bytes / 1e6:.2f}", f"{peer_bytes / 1e6:.2f}"]
    print("|", " | ".join(cells), "|", flush=True)
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--group", nargs="+", choices=GROUPS, default=list(GROUPS))
    add("--shape", nargs=4, type=int, action="append", metavar=("T", "B", "D", "H"))
    add("--rows", nargs=2, type=int, action="append", metavar=("ROWS", "V"))
    add("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(timing.machine(), jaxlstm.features(), sep="\n")
    for name in args.group:
        shapes = args.shape if name in idioms_lstm.GROUPS else args.rows
        print(f"\n{name}: {GROUPS[name].__doc__}\n")
        print("| work | sizes | ms | peer, ms | speed-up | MB | peer, MB |\n" + "| --- " * 7 + "|")
        speed_ups = [measure(case, args.rounds) for case in GROUPS[name](shapes)]
        mean = statistics.geometric_mean(speed_ups)
        print(f"\n{name}: geometric mean {mean:.2f}x, worst {min(speed_ups):.2f}x")
        jax.clear_caches()


if __name__ == "__main__":
    main()
