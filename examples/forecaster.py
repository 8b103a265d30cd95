"""Trains an ensemble to forecast a time series with gaps, and plots what it expects next.

The code is written for one member, and `vmap` trains them all in the same calls.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import series
import training
from flax import nnx
from matplotlib.figure import Figure

import jaxlstm

VALIDATION_WINDOWS = 256  # at most


class Member(nnx.Module):
    def __init__(self, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        self.lstm = jaxlstm.nnx.LSTM(2, args.hidden, implementation=args.implementation, rngs=rngs)
        self.output = nnx.Linear(args.hidden, args.horizon, rngs=rngs)

    def __call__(self, past: jax.Array) -> jax.Array:
        """From [B, window], with NaN in the gaps, to [B, horizon].

        Time passes during a gap, so the step is not masked: the LSTM is told that it saw nothing.
        """
        is_known = ~jnp.isnan(past)
        level = jnp.nan_to_num(jnp.nanmean(past, -1, keepdims=True))
        x = jnp.stack([jnp.where(is_known, past - level, 0), is_known.astype(past.dtype)], -1)
        return level + self.output(self.lstm(x)[:, -1])


def cut(values: jax.Array, origins: jax.Array, args: argparse.Namespace) -> list[jax.Array]:
    """For each origin, the window before it and the horizon that starts there."""
    spans = values[origins[:, None] + jnp.arange(-args.window, args.horizon)]
    return jnp.split(spans, [args.window], -1)


def squared_error(forecast: jax.Array, future: jax.Array) -> jax.Array:
    """The mean over the values that are known."""
    is_known = ~jnp.isnan(future)
    errors = jnp.where(is_known, forecast - jnp.nan_to_num(future), 0)
    return jnp.square(errors).sum() / is_known.sum().clip(1)


def last_known(values: np.ndarray) -> np.ndarray:
    """At each step, the latest value that is not a gap."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def plot(data: series.Series, forecasts: np.ndarray, args: argparse.Namespace) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, past = figure.subplots(), data.values[-3 * args.window :]
    ahead = np.arange(1, args.horizon + 1)
    axes.plot(np.arange(1 - len(past), 1), past, ".-", label="observed")
    axes.plot(ahead, forecasts.mean(0), ".-", color="C1", label="the ensemble's mean")
    extremes = forecasts.min(0), forecasts.max(0)
    axes.fill_between(ahead, *extremes, color="C1", alpha=0.3, label="its members' range")
    axes.set_xlabel("steps after the last row")
    axes.set_ylabel(data.name, parse_math=False)  # a heading may have dollar signs
    axes.legend()
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.plot)
    except OSError as error:
        raise SystemExit(f"cannot write {args.plot}: {error.strerror}") from error


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    sizes = {"members": 5, "hidden": 32, "batch": 32, "window": 48, "horizon": 24}
    parser = training.make_parser("forecaster", __doc__, steps=500, learning_rate=5e-3, **sizes)
    add = parser.add_argument
    add("--data", type=pathlib.Path, help="a CSV file with headings; the default is made up")
    add("--plot", type=pathlib.Path, default="runs/forecast.png", help="a .png, .svg or .pdf file")
    series.add_flags(parser)
    args = parser.parse_args(argv)
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, but is {args.plot}")
    return args


def split_point(values: np.ndarray, args: argparse.Namespace) -> int:
    """Where the last fifth starts, which is held out."""
    name, split = args.data or "the series", len(values) - max(len(values) // 5, args.horizon)
    if split < args.window + args.horizon:
        raise SystemExit(
            f"{name} has {len(values)} steps, too few for --window {args.window} and "
            f"--horizon {args.horizon}"
        )
    for part, own in ("training", values[args.window : split]), ("validation", values[split:]):
        if np.isnan(own).all():
            raise SystemExit(f"{name} has only gaps in the part that is for {part}")
    return split


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    data = series.read(args) if args.data else series.made_up()
    split = split_point(data.values, args)
    training.show(f"{data.name}: {len(data.values)} steps, {np.isnan(data.values).sum()} in gaps")
    centre, scale = np.nanmean(data.values[:split]), np.nanstd(data.values[:split]) or 1.0
    values = ((data.values - centre) / scale).astype(np.float32)

    template, optimizer = Member(args, nnx.Rngs(0)), training.adam(args.learning_rate)
    training.print_implementation(
        template.lstm, args.batch, args.window, implementation=args.implementation
    )
    graph = nnx.graphdef(template)

    # These three functions are written for one member. Each carries its own key for its batches.
    def initial_state(key: jax.Array) -> training.State:
        rngs = nnx.Rngs(key)
        params = nnx.state(Member(args, rngs))
        return training.State(params, optimizer.init(params), rngs())

    def loss_of(params: nnx.State, key: jax.Array, seen: jax.Array, index: jax.Array) -> tuple:
        limits = args.window, len(seen) - args.horizon + 1
        origins = jax.random.randint(jax.random.fold_in(key, index), (args.batch,), *limits)
        past, future = cut(seen, origins, args)
        loss = squared_error(nnx.merge(graph, params)(past), future)
        return loss, (key, {"loss": loss})

    def predict(params: nnx.State, past: jax.Array) -> jax.Array:
        return nnx.merge(graph, params)(past)

    state = jax.jit(jax.vmap(initial_state))(
        jax.random.split(jax.random.key(args.seed), args.members)
    )
    step = jax.vmap(training.make_step(loss_of, optimizer), in_axes=(0, None, None))
    last = len(values) - args.horizon
    origins = np.unique(np.linspace(split, last, VALIDATION_WINDOWS, dtype=int))
    past, future = cut(values, origins, args)
    with training.open_log(args.logdir) as log:
        windows = args.members * args.batch
        trainer = training.Trainer(
            step, state, jnp.asarray(values[:split]), log, windows, "windows"
        )
        trainer.train(0, args.steps)
        trainer.print_speed()
        # One more window, the last, gives the forecast of what follows the file.
        pasts = jnp.concatenate([past, values[None, -args.window :]])
        forecasts = np.asarray(jax.jit(jax.vmap(predict, (0, None)))(trainer.state.params, pasts))

        def error(forecast: np.ndarray) -> float:
            return float(scale * np.sqrt(squared_error(forecast, future)))

        errors = {
            "ensemble": error(forecasts[:, :-1].mean(0)),
            "members": float(np.mean([error(own) for own in forecasts[:, :-1]])),
            "last_value": error(last_known(values)[origins - 1, None]),
        }
        jaxlstm.tensorboard.ValidationLogger(log)(args.steps, errors)
    print("validation RMSE", ", ".join(f"{name} {value:.4g}" for name, value in errors.items()))
    ahead = centre + scale * forecasts[:, -1].astype(np.float64)
    print("forecast", *(f"{value:.8g}" for value in ahead.mean(0)))
    plot(data, ahead, args)
    training.show(f"plot {args.plot}")


if __name__ == "__main__":
    main()
