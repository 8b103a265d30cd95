"""The loggers, judged by the event files that they write."""

import math
import types

import events
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX import SummaryWriter

from jaxlstm import tensorboard
from jaxlstm.tensorboard import Speedometer, ValidationLogger


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


@pytest.fixture
def written(writer, tmp_path):
    def read():
        writer.close()
        return events.scalars(tmp_path)

    return read


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(tensorboard, "time", clock)
    return clock


class Pending:
    """A result that a device finishes at a given time. Reading it waits until then."""

    def __init__(self, clock, ready_at):
        self.clock, self.ready_at = clock, ready_at

    def __array__(self, dtype=None, copy=None):
        self.clock.now = max(self.clock.now, self.ready_at)
        return np.ones((), dtype)


def test_speed_and_means_leave_out_compilation(writer, written, clock):
    speedometer = Speedometer(writer, every=4)
    assert math.isnan(speedometer.mean_speed)
    logged = {}
    for step in range(1, 11):
        clock.now += {1: 1000, 9: 2, 10: 2}.get(step, 0.5)
        logged[step] = speedometer(step, {"loss": jnp.float32(step)}, samples=8)
    assert [step for step in logged if logged[step]] == [1, 4, 8]
    assert logged[8] == {"loss": 6.5, "samples_per_second": 16}
    assert speedometer.stop() == {"loss": 9.5, "samples_per_second": 4}
    assert speedometer.stop() is None
    assert speedometer.mean_speed == 72 / 7.5
    assert written() == {
        "train/loss": [(1, 1), (4, 3), (8, 6.5), (10, 9.5)],
        "train/samples_per_second": [(4, 16), (8, 16), (10, 4)],
    }


def test_it_waits_for_the_device_only_when_it_logs(writer, written, clock):
    speedometer = Speedometer(writer, every=3)
    times = []
    for step in range(1, 8):
        result = Pending(clock, ready_at=2 * step)
        speedometer(step, {"loss": result}, samples=result)
        times.append(clock.now)
    assert times == [2, 2, 6, 6, 6, 12, 12]
    assert written()["train/samples_per_second"] == [(3, 0.5), (6, 0.5)]


@pytest.mark.parametrize(("start", "speed"), [(False, 10), (True, 20)])
def test_a_pause_is_not_timed(writer, written, clock, start, speed):
    speedometer = Speedometer(writer, every=2)
    for first in 1, 3:
        clock.now += 1000
        if start:
            speedometer.start()
        for step, samples in (first, 30), (first + 1, 10):
            clock.now += 1
            speedometer(step, {"loss": 0}, samples=samples)
        speedometer.stop()
    assert written()["train/samples_per_second"] == [(2, speed), (4, speed)]


def test_strides_arrays_and_changing_metrics(writer, written, clock):
    speedometer = Speedometer(writer, every=10, unit="words", prefix="fit")
    metrics = {}  # one dictionary, changed between calls
    for step in 107, 114, 117, 119, 135:
        clock.now += 1
        metrics["loss"] = jnp.array([step - 1, step + 1], jnp.bfloat16)
        if step == 119:
            metrics["rate"] = 0.25
        speedometer(np.int64(step), metrics, samples=jnp.array([5, 0, 2]))
    assert written() == {
        "fit/loss": [(107, 107), (114, 114), (135, pytest.approx(371 / 3))],
        "fit/rate": [(135, 0.25)],
        "fit/words_per_second": [(114, 7), (135, 7)],
    }


def test_arrays_may_be_refilled_before_they_are_logged(writer, clock):
    speedometer = Speedometer(writer, every=3)
    speedometer.start()
    losses, lengths = np.zeros(2), [0, 0]
    for step in 1, 2, 3:
        clock.now += 1
        losses[:], lengths[:] = step, [step, step]
        logged = speedometer(step, {"loss": losses}, samples=lengths)
    assert logged == {"loss": 2, "samples_per_second": 4}


def test_validation_means(writer, written):
    log = ValidationLogger(writer)
    assert log(5, {"loss": jnp.float16(2), "right": np.array([True, False])})["right"] == 0.5
    batches = [jnp.float32(1), jnp.float32(5), jnp.float32(jnp.nan)]
    assert log(9, {"loss": batches}, weights=[6, 2, 0]) == {"loss": 2}
    ValidationLogger(writer, prefix="test")(9, {"loss": jnp.full(3, 60000, jnp.float16)})
    assert written() == {
        "validation/loss": [(5, 2), (9, 2)],
        "validation/right": [(5, 0.5)],
        "test/loss": [(9, 60000)],
    }


def test_a_diverged_loss_is_logged(writer, written):
    Speedometer(writer)(1, {"loss": jnp.nan}, samples=1)
    assert math.isnan(written()["train/loss"][0][1])


def speed(writer, step=1, metrics=None, samples=1):
    Speedometer(writer)(step, {"loss": 1} if metrics is None else metrics, samples=samples)


def validate(writer, value, weights=None):
    ValidationLogger(writer)(1, {"good": np.ones(2), "loss": value}, weights=weights)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: Speedometer("runs"), TypeError, "`writer` must be a SummaryWriter"),
        (lambda w: Speedometer(w, every=0), ValueError, "`every` must be at least 1"),
        (lambda w: Speedometer(w, unit=""), ValueError, "`unit` must not be empty"),
        (lambda w: ValidationLogger(w, prefix=None), TypeError, "`prefix` must be a string"),
        (lambda w: speed(w, step=jnp.int32(1)), TypeError, "`step` must be an integer on the host"),
        (lambda w: speed(w, metrics=1.0), TypeError, "`metrics` must map names"),
        (lambda w: speed(w, metrics={}), ValueError, "`metrics` must hold at least one"),
        (lambda w: speed(w, metrics={"samples_per_second": 1}), ValueError, "speed's own name"),
        (lambda w: speed(w, samples=-2), ValueError, "`samples` must be .* at least 0, .* -2"),
        (lambda w: jax.jit(lambda x: validate(w, x))(1.0), TypeError, "outside `jit`"),
        (lambda w: validate(w, None), TypeError, r"`metrics\['loss'\]` must be a real number"),
        (lambda w: validate(w, {"a": 1}), TypeError, "must be a real number"),
        (lambda w: validate(w, []), ValueError, r"`metrics\['loss'\]` must hold at least one"),
        (lambda w: validate(w, [1], [1, 2]), ValueError, r"shape \(2,\), that of `weights`"),
        (lambda w: validate(w, [1, 2], [0, 0]), ValueError, "`weights` must have a positive"),
    ],
)
def test_bad_arguments_write_nothing(writer, written, call, error, message):
    with pytest.raises(error, match=message):
        call(writer)
    assert written() == {}
