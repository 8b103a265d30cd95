"""Many callers, few cores, long runs and several processes. Each case has a process of its own."""

import concurrent.futures
import os
import pathlib
import resource
import socket
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from oracle import assert_close, assert_equal, problem
from processes import python

import jaxlstm

CPU = [name for name in ("simd", "onednn") if name in jaxlstm.features().implementations]
SIZES = [(11, 70, 19, 67), (4, 9, 33, 390)]  # threads divide the first by row, the second by unit


def training(implementation):
    def loss(weights, x):
        y = jaxlstm.lstm(x, weights, implementation=implementation)[1]
        log_p = jaxlstm.log_softmax(y, implementation=implementation)
        return jaxlstm.cross_entropy(log_p, jnp.zeros(y.shape[:-1], int)).sum()

    return jax.value_and_grad(loss, (0, 1))


def threads_and_devices(implementation):
    jax.config.update("jax_num_cpu_devices", 8)
    for sizes in SIZES:
        p, function = problem(*sizes), jax.jit(training(implementation))
        expected = function(p.weights, p.x)
        assert_close(expected, training("xla")(p.weights, p.x))
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            calls = [
                pool.submit(lambda f, *a: jax.device_get(f(*a)), function, p.weights, p.x)
                for _ in range(64)
            ]
        for call in calls:
            assert_equal(call.result(), expected)
        on_each_device = jax.pmap(function, in_axes=(None, 0))
        for _ in range(8):
            actual = jax.device_get(on_each_device(p.weights, np.stack([p.x] * 8)))
            assert_close(actual, jax.tree.map(lambda a: np.stack([a] * 8), expected))


def one_core(implementation):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
    threads_and_devices(implementation)


def megabytes(field="VmRSS"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def many_steps(implementation):
    p, gradient = problem(8, 16, 32, 64), training(implementation)
    step = jax.jit(lambda w: jax.tree.map(lambda a, g: a - g / 1e4, w, gradient(w, p.x)[1][0]))
    weights, used = p.weights, []
    for _ in range(10):
        for _ in range(1000):
            weights = jax.block_until_ready(step(weights))
        used.append(megabytes())
    assert gradient(weights, p.x)[0] < gradient(p.weights, p.x)[0]
    assert used[-1] - used[1] < 4, used


def many_shapes(implementation):
    """JAX's own caches are dropped, so what is left is ours, which has filled by half way."""
    used = []
    for shape in range(1000):
        p = problem(
            2 + shape % 10, 1 + shape // 10 % 10, 9, 40 + 9 * (shape // 100 % 5) + shape // 500
        )
        jax.block_until_ready(jax.jit(training(implementation))(p.weights, p.x))
        if shape % 50 == 49:
            jax.clear_caches()
            used.append(megabytes())
    assert used[-1] - used[9] < 32, used


def failed_allocation(implementation):
    weights = jaxlstm.LSTMWeights(
        jnp.zeros((1, 4 * 4096)), jnp.zeros((4096, 4 * 4096)), jnp.ones(4 * 4096)
    )
    x = jnp.ones((1, 32, 1))  # long enough for `simd` to make a packed copy of the weights
    layer = jax.jit(lambda *a: jaxlstm.lstm(*a, implementation=implementation)[1])
    expected = jax.device_get(layer(x, weights))
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 64) << 20, before[1]))
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED: jaxlstm: out of memory"):
        jax.block_until_ready(layer(x, weights))
    resource.setrlimit(resource.RLIMIT_AS, before)
    assert_equal(layer(x, weights), expected)


def one_of_two(address, index):
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    p = problem(7, 6, 5, 9)
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    x = jax.make_array_from_callback(p.x.shape, rows, lambda part: p.x[part])
    loss, (dweights, dx) = jax.jit(training("simd"))(p.weights, x)
    expected, (expected_dweights, expected_dx) = training("xla")(p.weights, p.x)
    (own,) = dx.addressable_shards
    assert own.data.shape == (3, 7, 5)
    assert_close((loss, dweights, own.data), (expected, expected_dweights, expected_dx[own.index]))


@pytest.mark.parametrize("implementation", CPU)
@pytest.mark.parametrize(
    "case", [threads_and_devices, one_core, many_steps, many_shapes, failed_allocation]
)
def test_load(case, implementation):
    python(__file__, case.__name__, implementation, timeout=1500)


def ten_million_frames():
    weights, frame = problem(1, 1, 16, 16).weights, np.ones(16, np.float32)
    step = lambda carry, x: jaxlstm.lstm_step(x, weights, carry)  # noqa: E731
    stream, pages = jaxlstm.Stream(step, jaxlstm.zero_carry(weights, ()), frame), []
    for count in (100_000, 10_000_000):
        for _ in range(count):
            stream(frame)
        pages.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]))
    assert (pages[1] - pages[0]) * resource.getpagesize() < 1 << 20  # a tenth of a byte a call


def test_a_streams_memory_is_flat():
    python(__file__, "ten_million_frames")


def test_two_processes_give_the_gradients_of_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda index: python(__file__, "one_of_two", address, index), range(2)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
