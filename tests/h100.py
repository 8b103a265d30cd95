"""Compiles programs for an H100 that need not be there, and reads what XLA made of them."""

import collections
import functools
import math
import re
import subprocess

import jax
import machine_code
from jax.experimental import topologies

PROPERTIES = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80 << 30,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}

# These only name memory, so the card does nothing for them.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
INSTRUCTION = re.compile(r"^\s*(?:ROOT )?\S+ = .*? ([a-z][\w-]*)\((.*)", re.MULTILINE)


@functools.cache
def _target():
    """A sharding on the absent card, and the folder of the CUDA toolkit."""
    machine_code.installed("jax-cuda13-plugin")
    jax.devices()  # loads the CUDA plugin
    fields = " ".join(f"{name}: {value}" for name, value in PROPERTIES.items())
    cudnn = "dnn_version_info { major: 9 minor: 12 }"
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" {cudnn}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    # nvcc knows where its toolkit is, even when what is on the path is a wrapper.
    dry_run = subprocess.run(["nvcc", "--dryrun", "-c", "a.cu"], capture_output=True, text=True)
    toolkit = re.search(r"#\$ _HERE_=(.*)/bin", dry_run.stderr)[1]
    return jax.sharding.SingleDeviceSharding(topology.devices[0]), toolkit


def compiled(function, *args):
    """`function`, compiled for the shapes and types of `args`. It skips the test without XLA's
    GPU compiler."""
    sharding, toolkit = _target()
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*args).compile({"xla_gpu_cuda_data_dir": toolkit})


def operations_in_loops(program):
    """How many times a compiled program runs each kind of device operation inside its loops.

    Each is a launch, a copy or a call of a library. Every loop must have a fixed number of turns.
    """
    found = COMPUTATION.findall(program.as_text())
    bodies = {name: INSTRUCTION.findall(body) for _, name, body in found}
    counts = collections.Counter()

    def visit(name, times, is_in_loop):
        for opcode, rest in bodies[name]:
            if opcode == "while":
                turns = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)[1])
                visit(re.search(r"body=%?([\w.-]+)", rest)[1], times * turns, True)
            elif opcode == "call":
                visit(re.search(r"to_apply=%?([\w.-]+)", rest)[1], times, is_in_loop)
            elif is_in_loop and opcode not in FREE:
                counts[opcode] += times

    visit(next(name for is_entry, name, _ in found if is_entry), 1, False)
    return counts


def operations_in_a_step(program, steps):
    """The device operations of all the loops, for each step of a sequence."""
    return operations_in_loops(program).total() / steps


def bytes_written(text, elements):
    """The bytes for each of so many elements, in every array that large that no loop makes."""
    widths, sizes = {"f32": 4, "s32": 4, "bf16": 2, "f16": 2}, []
    for line in text[text.index("\nENTRY") :].splitlines():
        if made := re.search(r" = (.*?) (fusion|custom-call|copy|transpose|concatenate)\(", line):
            for dtype, shape in re.findall(r"(f32|s32|bf16|f16)\[([\d,]+)\]", made[1]):
                count = math.prod(map(int, shape.split(",")))
                if count >= elements:  # XLA may put a small array beside a large one
                    sizes.append(widths[dtype] * (count // elements))
    return sorted(sizes)
