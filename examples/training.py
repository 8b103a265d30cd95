"""What the examples share: common flags, reading text, and the training loop."""

import argparse
import datetime
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from tensorboardX import SummaryWriter
from tqdm import tqdm

import jaxlstm

STEPS_PER_CALL = 10  # the jitted loop runs this many steps between updates of the progress bar

Metrics = dict[str, jax.Array]


class State(NamedTuple):
    """Everything that one step hands to the next."""

    params: Any
    moments: Any  # the optimiser's
    carried: Any = None  # the example's own, such as an LSTM's carry


# From (params, carried, data, the step's index) to (loss, (carried, metrics)).
Loss = Callable[[Any, Any, Any, jax.Array], tuple[jax.Array, tuple[Any, Metrics]]]
# From (state, data, the step's index) to (state, metrics).
Step = Callable[[State, Any, jax.Array], tuple[State, Metrics]]


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """The `type` of a flag that takes a positive number."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    return number


def make_parser(name: str, description: str | None, **numbers: float) -> argparse.ArgumentParser:
    """The common flags, and one for each of `numbers`, which are positive, with that default."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    for flag, value in numbers.items():
        kind = positive(type(value))
        add(f"--{flag.replace('_', '-')}", type=kind, default=value, help=f"default: {value}")
    add("--implementation", default="auto", choices=("auto", *jaxlstm.features().implementations))
    add("--seed", type=int, default=0)
    # TensorBoard takes a folder for one run, and there a second would hide the first one's curves.
    new_folder = f"runs/{name}/{datetime.datetime.now():%Y-%m-%d-%H%M%S.%f}"
    add("--logdir", default=new_folder, help="for TensorBoard; the default is a new one in runs/")
    return parser


def read_text(path: pathlib.Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise SystemExit(f"{path} is not UTF-8 text: it holds NUL, as UTF-16 and binary files do")
    return text


def show(text: str) -> None:
    """Prints a user's text, with "?" for each character that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def open_log(folder: str) -> SummaryWriter:
    try:
        return SummaryWriter(folder, flush_secs=10)
    except OSError as error:
        raise SystemExit(f"cannot write to {folder}: {error.strerror}") from error


def print_implementation(
    rnn: jaxlstm.nnx.LSTM | jaxlstm.nnx.GRU, batch: int, steps: int, *args: Any, **options: Any
) -> None:
    """`print_choice` for a model's first layer."""
    layer = rnn.layer_0  # type: ignore[union-attr]
    container = jaxlstm.GRUWeights if isinstance(rnn, jaxlstm.nnx.GRU) else jaxlstm.LSTMWeights
    weights = container(layer.kernel[...], layer.recurrent_kernel[...])
    print_choice(weights, batch, steps, *args, **options)


def print_choice(
    weights: jaxlstm.LSTMWeights | jaxlstm.GRUWeights,
    batch: int,
    steps: int,
    dtype: Any = jnp.float32,
    **options: Any,
) -> None:
    """Prints what will run a layer with these options, or exits with why nothing can."""
    x = jax.ShapeDtypeStruct((batch, steps, len(weights.kernel)), dtype)
    try:
        print("implementation", jaxlstm.explain(x, weights, **options))
    except ValueError as error:
        raise SystemExit(str(error)) from error


def make_step(loss_of: Loss, optimizer: optax.GradientTransformation) -> Step:
    """One step of gradient descent."""

    def step(state: State, data: Any, index: jax.Array) -> tuple[State, Metrics]:
        gradient_of = jax.grad(loss_of, has_aux=True)
        gradients, (carried, metrics) = gradient_of(state.params, state.carried, data, index)
        updates, moments = optimizer.update(gradients, state.moments, state.params)
        return State(optax.apply_updates(state.params, updates), moments, carried), metrics

    return step


def adam(learning_rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))


class Trainer:
    """Runs steps in a compiled loop, with a progress bar and a speedometer.

    Each step handles `samples` of `unit`. The latest state is `self.state`.
    """

    def __init__(
        self, step: Step, state: State, data: Any, log: SummaryWriter, samples: float, unit: str
    ) -> None:
        step = jax.jit(step)  # so that it is traced once

        def run(state: State, data: Any, first: jax.Array, last: jax.Array) -> Any:
            def body(index: jax.Array, carried: tuple[State, Metrics]) -> tuple[State, Metrics]:
                state, metrics = step(carried[0], data, index)
                return state, jax.tree.map(jnp.add, carried[1], metrics)

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, data, first)[1])
            state, totals = jax.lax.fori_loop(first, last, body, (state, zeros))
            return state, {
                name: total / jnp.float32(last - first) for name, total in totals.items()
            }

        self.state, self._data, self._samples, self._unit = state, data, samples, unit
        state = jax.device_put(state)
        where = jax.tree.map(lambda array: array.sharding, state)  # so that the next call fits
        self._run = jax.jit(run, out_shardings=(where, None)).lower(state, data, 0, 1).compile()
        self._speedometer = jaxlstm.tensorboard.Speedometer(log, every=STEPS_PER_CALL, unit=unit)

    def train(self, first: int, last: int) -> None:
        """Runs the steps whose indices are in [first, last)."""
        self._speedometer.start()
        with tqdm(initial=first, total=last, unit="step") as progress:
            for start in range(first, last, STEPS_PER_CALL):
                end = min(start + STEPS_PER_CALL, last)
                self.state, metrics = self._run(self.state, self._data, start, end)
                if logged := self._speedometer(end, metrics, samples=(end - start) * self._samples):
                    progress.set_postfix({name: logged[name] for name in metrics}, refresh=False)
                progress.update(end - start)
            self._speedometer.stop()

    def print_speed(self) -> None:
        """Prints the speed of training alone: no compilation, validation or saving."""
        print(f"{self._speedometer.mean_speed:.0f} {self._unit} per second")
