"""Compiles training for an H100 that need not be there, and prints each program's custom calls."""

import json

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


def main():
    jax.devices()  # loads the CUDA plugin
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    cudnn = "dnn_version_info { major: 9 minor: 12 }"
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" {cudnn}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def loss(x, weights):
        def one(reverse):
            layer = jaxlstm.gru if isinstance(weights, jaxlstm.GRUWeights) else jaxlstm.lstm
            return layer(
                x, weights, seq_lengths=jnp.arange(16), reverse=reverse, implementation="cuda"
            )[1]

        y = jax.vmap(one)(jnp.array([False, True]))
        return jaxlstm.cross_entropy(y, jnp.zeros(y.shape[:-1], int), implementation="cuda").sum()

    calls = {}
    for gates, units, dtype in (4, 256, jnp.float32), (4, 768, jnp.bfloat16), (3, 320, jnp.float16):
        shapes = (16, 32, 64), (64, gates * units), (units, gates * units), (gates * units,)
        x, *weights = (jax.ShapeDtypeStruct(s, dtype, sharding=sharding) for s in shapes)
        container = jaxlstm.GRUWeights if gates == 3 else jaxlstm.LSTMWeights
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(x, container(*weights))
        text = lowered.compile().as_text()
        calls[units] = backends.targets(text) + ["while"] * text.count(" while(")
    print(json.dumps(calls))


if __name__ == "__main__":
    main()
