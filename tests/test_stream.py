"""`Stream`, against the same step in float64 or in plain JAX."""

import copy
import functools
import pickle
import re
import sys
import threading
import tracemalloc

import backends
import cells
import drawn_steps
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from oracle import assert_close, assert_equal, problem
from processes import python

import jaxlstm

pytestmark = [
    pytest.mark.skipif(backends.ON_GPU, reason="for the CPU"),
    pytest.mark.usefixtures("lenient"),
]

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def assert_follows(step, carry, frames, oracle=None, dtype=jnp.float32):
    """A stream gives what a scan of the step does, or of `oracle`."""
    each = [
        jax.tree.map(lambda a, t=t: a[t], frames) for t in range(len(jax.tree.leaves(frames)[0]))
    ]
    stream = jaxlstm.Stream(step, carry, each[0])
    outputs = [stream(frame) for frame in each]
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves((outputs, stream.carry)))
    actual = stream.carry, jax.tree.map(lambda *steps: np.stack(steps), *outputs)
    expected = jax.jit(functools.partial(jax.lax.scan, oracle or step))(carry, frames)
    expected = jax.tree.map(
        lambda a: jax.random.key_data(a) if str(a.dtype) == "key<fry>" else a, expected
    )
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.map(lambda a: a.dtype, actual) == jax.tree.map(lambda a: a.dtype, expected)
    assert_close(actual, expected, dtype)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("name", cells.CELLS)
def test_any_cell(name, batch):
    cell = cells.CELLS[name]
    weights, carry, inputs = cells.draw(cell, 4, batch, 32)
    frames = {name: inputs.pop(name) for name in ("x", "reset") if name in inputs}

    def step(state, frame):
        key, drawn = jax.random.split(state[1])
        carry, y = cell.step(weights, state[0], inputs | frame | {"key": drawn})
        return (carry, key), y

    assert_follows(step, (carry, jax.random.key(1)), frames)


@pytest.mark.parametrize("seed", range(100 if backends.WHOLE_MATRIX else 6))
@pytest.mark.every_combination
def test_a_drawn_step(seed):
    loop = drawn_steps.Loop(seed, is_native=True)

    def check(step, first, xs, reverse):
        assert_follows(step, first, xs)
        return jax.lax.scan(step, first, xs)

    loop.run(check, *loop.args)


@pytest.mark.parametrize("weights_type", ["float32", "int8", "int8 input", "bfloat16"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "projected"])
@pytest.mark.parametrize("steps", [None, 1, 5])
def test_our_own_cells(cell, steps, weights_type):
    dtype = jnp.bfloat16 if weights_type == "bfloat16" else jnp.float32
    weights = jax.tree.map(lambda a: a.astype(dtype), problem(1, 1, 7, 20, cell=cell).weights)
    if "int8" in weights_type:
        weights = jaxlstm.quantize(weights, int8_input="input" in weights_type)
    time = () if steps is None else (steps,)
    frames = (
        normal(4, *time, 3, 7).astype(dtype),
        *(RNG.random((4, *time, 3)) < p for p in (0.8, 0.2)),
    )
    functions = (
        (jaxlstm.gru_step, jaxlstm.gru) if cell == "gru" else (jaxlstm.lstm_step, jaxlstm.lstm)
    )
    function = functools.partial(functions[1], time_major=True) if steps else functions[0]

    def step(carry, frame, implementation="auto"):
        x, mask, reset = frame
        return function(x, weights, carry, mask=mask, reset=reset, implementation=implementation)

    carry = jax.tree.map(lambda a: a + 0.25, jaxlstm.zero_carry(weights, 3))
    oracle = functools.partial(step, implementation="xla")
    assert_follows(step, carry, frames, oracle, dtype)


class Detector(nn.Module):
    """What streaming models have around their cell."""

    @nn.compact
    def __call__(self, carry, frame):
        audio = jnp.concatenate([carry["audio"], frame["pcm"] / 32768], -1)
        x = nn.Conv(12, 16, 8, "VALID")(audio[..., None])
        x = nn.relu(nn.BatchNorm(use_running_average=True)(x))
        x = nn.Conv(12, 3, feature_group_count=12)(x)
        x = nn.max_pool(nn.Conv(8, 3, 2, "CAUSAL", kernel_dilation=2)(x), (2,), (2,))
        x = nn.LayerNorm()(x.reshape(len(x), -1)) + nn.Embed(5, 16)(frame["speaker"])
        state, h = nn.GRUCell(10)(carry["state"], x)
        scores = jaxlstm.softmax(nn.Dense(4)(h))
        return {"audio": audio[:, -8:], "state": state}, {
            "scores": scores,
            "best": scores.argmax(-1),
        }


@pytest.mark.parametrize("rows", [1, 3])
def test_a_whole_model(rows):
    carry = {"audio": np.zeros((rows, 8), np.float32), "state": normal(rows, 10)}
    frames = {
        "pcm": RNG.integers(-30000, 30000, (4, rows, 64), np.int16),
        "speaker": RNG.integers(0, 5, (4, rows), np.int32),
    }
    shapes = jax.eval_shape(
        Detector().init, jax.random.key(0), carry, jax.tree.map(lambda a: a[0], frames)
    )
    variables = jax.tree.map(lambda a: normal(*a.shape) / 3, shapes)
    variables["batch_stats"] = jax.tree.map(np.abs, variables["batch_stats"])
    assert_follows(functools.partial(Detector().apply, variables), carry, frames)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_our_layers(is_quantized):
    rngs, init = nnx.Rngs(0), jax.nn.initializers.normal(0.3)
    layer = jaxlstm.nnx.LSTM(6, 16, num_layers=2, recurrent_kernel_init=init, rngs=rngs)
    head = jaxlstm.nnx.SoftmaxOutput(16, 40, rngs=rngs)
    if is_quantized:
        layer, head = map(jaxlstm.nnx.quantize, (layer, head))

    def step(carry, x):
        carry, y = layer.step(carry, x)
        return carry, head(y)

    assert_follows(step, layer.initialize_carry((2,)), normal(4, 2, 6))


def test_an_ensemble_under_vmap():
    matrices = normal(3, 8, 8) / 3
    step = jax.vmap(lambda w, h, x: (jnp.tanh(h @ w + x),) * 2, (0, 1, None), (1, 2))
    assert_follows(functools.partial(step, matrices), normal(2, 3, 8), normal(4, 2, 8))


def test_results_that_are_not_computed():
    def step(carry, frame):
        return carry[::-1], (frame[0], carry[0], np.float32(2), jnp.ones(3), None)

    assert_follows(step, (normal(2, 3), normal(2, 3)), (normal(4, 2, 3), normal(4)))
    assert jaxlstm.Stream(lambda count, _: (count + 1, count), 5, None)(None) == 5


def leaky(units=8, rows=2):
    matrix = normal(units, units) / units**0.5
    first = normal(rows, units)
    return jaxlstm.Stream(lambda h, x: (jnp.tanh(h @ matrix + x),) * 2, first, first), matrix, first


def test_it_owns_its_weights_its_carry_and_its_results():
    stream, matrix, first = leaky()
    x = normal(2, 8)
    expected, start = np.tanh(first @ matrix + x), first.copy()
    matrix[:], first[:], stream.carry[:] = 0, 0, 0
    y = stream(x)
    kept = y.copy()
    stream(x)
    assert_equal(y, kept)
    assert_close(y, expected)
    stream.reset()
    assert_equal(stream.carry, start)
    assert_equal(stream(np.asfortranarray(x)), kept)
    stream.carry = start
    start[:] = 0
    assert_equal(stream(jnp.asarray(x)), kept)


@pytest.mark.parametrize("duplicate", [jaxlstm.Stream.copy, copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(duplicate):
    stream, _, first = leaky()
    x, now = normal(2, 8), stream(normal(2, 8))
    other = duplicate(stream)
    y = stream(x)
    del stream
    assert_equal(other.carry, now)
    assert_equal(other(x), y)
    other.reset()
    assert_equal(other.carry, first)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(other)


def test_a_wrong_frame_or_carry_changes_nothing():
    def step(h, frame):
        return (h + frame["x"] * frame["gain"],) * 2

    x = normal(2, 3)
    stream = jaxlstm.Stream(step, x, {"x": x, "gain": np.float32(1)})
    for frame, error, message in [
        ({"x": x[0], "gain": 1.0}, ValueError, r"frame\['x'\].*\(2, 3\).*float32 of shape \(3,\)"),
        ({"x": x.astype(float), "gain": 1.0}, TypeError, "must be float32.*but is float64"),
        ({"x": x, "gain": "loud"}, TypeError, "must be float32.*but is <U4"),
        ({"x": x}, TypeError, "must have the structure.*gain.*but has"),
        (x, TypeError, "must have the structure"),
    ]:
        with pytest.raises(error, match=message):
            stream(frame)
    with pytest.raises(ValueError, match=r"`carry` must be float32 of shape \(2, 3\).*\(3,\)"):
        stream.carry = x[0]
    assert_equal(stream.carry, x)
    assert_close(stream({"x": x, "gain": 2.0}), 3 * x)


def printing(h, x):
    jax.debug.print("{}", h)
    return h, x


def too_long(h, x):
    return h, jaxlstm.lstm(jnp.tile(x, (17, 1)), problem(1, 1, 4, 8).weights)[1]


def test_a_step_that_cannot_run():
    x = normal(4)
    for step, error, message in [
        (lambda h, x: (h, jnp.sort(x)), ValueError, rf"`sort` at {re.escape(__file__)}:\d+"),
        (too_long, ValueError, "at most 16 steps a call"),
        (printing, ValueError, r"`debug_\w+` at .*\(printing\) has an effect"),
        (lambda h, x: h, TypeError, r"must return a pair \(carry, output\)"),
        (lambda h, x: (h[:2], x), TypeError, r"carry like .*float32\[4\].*float32\[2\]"),
    ]:
        with pytest.raises(error, match=message):
            jaxlstm.Stream(step, x, x)


def test_copies_run_on_many_threads():
    stream, matrix, first = leaky(units=512, rows=4)
    frames, results = normal(30, 4, 512), {}

    def serve(index, stream):
        results[index] = [stream(frame) for frame in frames][-1]

    threads = [threading.Thread(target=serve, args=(i, stream.copy())) for i in range(6)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    serve("alone", stream)
    assert_equal(list(results.values()), [results["alone"]] * 7)
    expected = functools.reduce(lambda h, x: np.tanh(h @ matrix + x), frames, first.astype(float))
    assert_close(results["alone"], expected, jnp.float32)


def test_a_long_call_releases_the_gil_and_refuses_a_second():
    stream, _, x = leaky(units=512, rows=512)
    stop, refusals = threading.Event(), []

    def call_until_refused():
        while not stop.is_set():
            try:
                stream(x)
            except RuntimeError as error:
                refusals.append(str(error))
                stop.set()

    other = threading.Thread(target=call_until_refused)
    # Python then never takes the GIL from a thread, so the calls overlap only if one gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        call_until_refused()
        other.join()
    finally:
        sys.setswitchinterval(interval)
    assert "in use by another call" in refusals[0]


def test_a_call_keeps_no_memory():
    stream, _, x = leaky()
    tracemalloc.start()
    for _ in range(10_000):
        stream(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000  # under a byte for each call


FORKING = """
import os, sys, time, warnings, numpy as np, jax.numpy as jnp, jaxlstm
warnings.simplefilter("ignore")  # JAX warns of every fork
matrix, x = np.eye(1024, dtype=np.float32) / 2, np.ones((2, 1024), np.float32)
step = lambda h, x: (jnp.tanh(h @ matrix + x),) * 2
stream = jaxlstm.Stream(step, x, x)
y = stream(x)
time.sleep(0.2)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.05, "an idle stream spins"
if os.fork() == 0:
    stream.reset()
    print((stream.copy()(x) == y).all(), (stream(x) == y).all(), (stream.carry == y).all())
    try:
        jaxlstm.Stream(step, x, x)
    except RuntimeError as error:
        print(error)
    sys.stdout.flush()
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_it_sleeps_when_idle_and_works_after_fork():
    output = python("-c", FORKING, timeout=120).stdout
    assert output.startswith("True True True\n")
    assert "`spawn`" in output
