"""Compiles training for an H100 that need not be there, and prints what XLA made of it."""

import json
import math
import re

import backends
import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxlstm

H100 = {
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


BATCH, STEPS, INPUTS = 64, 2048, 24  # so that every sequence is far larger than the weights
BYTES = {"f32": 4, "s32": 4, "bf16": 2, "f16": 2}


def written_for_each_cell(text, units):
    """The bytes for each unit, row and step in each of the program's arrays of that size."""
    cells, sizes = BATCH * STEPS * units, []
    for line in text[text.index("\nENTRY") :].splitlines():
        if made := re.search(r" = (.*?) (fusion|custom-call|copy|transpose|concatenate)\(", line):
            for dtype, shape in re.findall(r"(f32|s32|bf16|f16)\[([\d,]+)\]", made[1]):
                count = math.prod(map(int, shape.split(",")))
                if count >= cells:
                    sizes.append(BYTES[dtype] * (count // cells))  # XLA may put x beside the old h
    return sorted(sizes)


def main():
    jax.devices()  # loads the CUDA plugin
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    cudnn = "dnn_version_info { major: 9 minor: 12 }"
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" {cudnn}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def layer(x, weights, **options):
        function = jaxlstm.gru if isinstance(weights, jaxlstm.GRUWeights) else jaxlstm.lstm
        return function(x, weights, **options, implementation="cuda")[1]

    def tagger(x, weights, _):
        def one(reverse):
            return layer(x, weights, seq_lengths=jnp.arange(BATCH), reverse=reverse)

        def loss(y):
            labels = jnp.zeros(y.shape[:-1], int)
            return jaxlstm.cross_entropy(y, labels, implementation="cuda").sum()

        return loss(jax.vmap(one)(jnp.array([False, True])))

    def one_layer(x, weights, dy, **options):
        y, pull_back = jax.vjp(
            lambda *args: layer(jnp.tanh(args[0]), args[1], **options), x, weights
        )
        return y, pull_back(dy)

    def masked(*args):
        return one_layer(*args, seq_lengths=jnp.arange(BATCH))

    def compiled(function, gates, units, dtype):
        shapes = (INPUTS, gates * units), (units, gates * units), (gates * units,)
        shapes += (BATCH, STEPS, INPUTS), (BATCH, STEPS, units)
        *weights, x, dy = (jax.ShapeDtypeStruct(s, dtype, sharding=sharding) for s in shapes)
        container = jaxlstm.GRUWeights if gates == 3 else jaxlstm.LSTMWeights
        return jax.jit(function).lower(x, container(*weights), dy).compile().as_text()

    calls = {}
    for gates, units, dtype in (4, 256, jnp.float32), (4, 768, jnp.bfloat16), (3, 320, jnp.float16):
        text = compiled(jax.grad(tagger, (0, 1)), gates, units, dtype)
        calls[units] = backends.targets(text) + ["while"] * text.count(" while(")
    written = {
        name: written_for_each_cell(compiled(function, gates, 256, dtype), 256)
        for name, function, gates, dtype in [
            ("lstm", one_layer, 4, jnp.bfloat16),
            ("masked lstm", masked, 4, jnp.float16),
            ("gru", one_layer, 3, jnp.bfloat16),
        ]
    }
    print(json.dumps({"calls": calls, "written": written}))


if __name__ == "__main__":
    main()
