"""Prints a model of the fast CUDA kernels' times on an H100, from their machine code. It needs no
card, and it measures nothing. Run it with tests/ on PYTHONPATH.
"""

import math

import machine_code

from jaxlstm._runtime import extension

CYCLES_IN_MICROSECOND = 1980
MULTIPROCESSORS = 132
# These are assumptions: how long a message takes to arrive, and how fast the L2 cache is.
MICROSECONDS_TO_EXCHANGE = {"fast-block": 0, "fast-cluster": 0.45, "fast-staged": 1.2}
L2_BYTES_IN_MICROSECOND = 4e6

SHAPES = (16, 128), (64, 256), (16, 512), (64, 512), (16, 768), (64, 1024), (256, 1024)


def model_row(batch: int, units: int) -> list[object]:
    """For a bfloat16 LSTM."""
    module = extension.load("cuda").module
    h100 = module.Device(90, MULTIPROCESSORS, 227 << 10, 16, True)
    plan = module.plan(1, batch, 128, units, 4, 2, True, h100)
    groups, tiles = math.ceil(batch / plan.rows), plan.rows // 8
    at_once = min(groups, plan.groups or MULTIPROCESSORS)
    # What one block writes and reads in the workspace, for one tile.
    staged_bytes = {"Forward": 8 * 2 * (16 + units), "Backward": 2 * 512 * plan.blocks}

    counts, cycles, microseconds = [], [], 0.0
    for direction, own_bytes in staged_bytes.items():
        kernel = machine_code.FastKernel(direction, "BF16", "Lstm", plan.kernel, plan.width)
        step = machine_code.fast_steps(module)[kernel]
        counts.append(len(step))
        cycles.append(machine_code.cycles(step))
        work = cycles[-1] / CYCLES_IN_MICROSECOND
        traffic = (plan.kernel == "fast-staged") * own_bytes * tiles * plan.blocks * at_once
        wait = MICROSECONDS_TO_EXCHANGE[plan.kernel]
        slowest = max(tiles * work, work + wait, traffic / L2_BYTES_IN_MICROSECOND)
        microseconds += math.ceil(groups / at_once) * slowest
    pairs = (f"{forward:,} / {backward:,}" for forward, backward in (counts, cycles))
    return [batch, units, plan.kernel, *pairs, f"{microseconds:.1f}"]


if __name__ == "__main__":
    print("| B | H | Kernel | Instructions | Cycles | µs a step, both passes |")
    print("| --- " * 6 + "|")
    for shape in SHAPES:
        print("|", " | ".join(map(str, model_row(*shape))), "|")
