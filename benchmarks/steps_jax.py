"""The training steps in JAX. jaxlstm and Flax differ only in their layers and their losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import steps_work
from flax import nnx

import jaxlstm

Tree = dict[str, Any]


class Ours:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def lstm(self, weights: Tree, x: jax.Array, **masking: jax.Array) -> jax.Array:
        directions = 1 + ("layer_0_reverse" in weights)
        layer = jaxlstm.linen.LSTM(
            len(weights["layer_0"]["recurrent_kernel"]),
            num_layers=len(weights) // directions,
            bidirectional=directions == 2,
            dtype=self.dtype,
        )
        y: Any = layer.apply({"params": weights}, x, **masking)
        return y

    def mean_loss(self, output: Tree, y: jax.Array, labels: jax.Array) -> jax.Array:
        options: Tree = {"ignore_index": steps_work.PADDING, "reduction": "mean"}
        return jaxlstm.linear_cross_entropy(y, output["kernel"], labels, output["bias"], **options)

    def log_softmax(self, logits: jax.Array) -> jax.Array:
        return jaxlstm.log_softmax(logits)


class Flax:
    def lstm(self, weights: Tree, x: jax.Array, **masking: jax.Array) -> jax.Array:
        cells = [self._cell(weights[name]) for name in sorted(weights)]
        if "reset" in masking:
            return self._with_resets(cells[0], x, masking["reset"])
        layers: list[Any] = [nnx.RNN(cell, rngs=False) for cell in cells]
        if "layer_0_reverse" in weights:
            layers = [nnx.Bidirectional(*layers, rngs=False)]
        zeros = jnp.zeros((len(x), cells[0].hidden_features))
        carry = ((zeros, zeros),) * 2 if "layer_0_reverse" in weights else (zeros, zeros)
        for layer in layers:
            x = layer(x, initial_carry=carry, **masking)
        return x

    def mean_loss(self, output: Tree, y: jax.Array, labels: jax.Array) -> jax.Array:
        logits = y @ output["kernel"] + output["bias"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=labels != steps_work.PADDING)

    def log_softmax(self, logits: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(logits)

    def _cell(self, layer: Tree) -> nnx.OptimizedLSTMCell:
        sizes = len(layer["kernel"]), len(layer["recurrent_kernel"])
        cell = nnx.eval_shape(lambda: nnx.OptimizedLSTMCell(*sizes, rngs=nnx.Rngs(0)))
        cell.dense_i.kernel = nnx.Param(layer["kernel"])
        cell.dense_h.kernel = nnx.Param(layer["recurrent_kernel"])
        cell.dense_h.bias = nnx.Param(layer["bias"])
        return cell

    def _with_resets(self, cell: nnx.OptimizedLSTMCell, x: jax.Array, reset: jax.Array) -> Any:
        def step(carry: Any, now: tuple[jax.Array, jax.Array]) -> Any:
            return cell(jax.tree.map(lambda a: jnp.where(now[1][:, None], 0, a), carry), now[0])

        zeros = jnp.zeros((len(x), cell.hidden_features))
        return jax.lax.scan(step, (zeros, zeros), (x.swapaxes(0, 1), reset.T))[1].swapaxes(0, 1)


def words(library: Ours | Flax, weights: Tree, batch: Tree) -> jax.Array:
    y = library.lstm(weights["lstm"], weights["embedding"][batch["words"]])
    return library.mean_loss(weights["output"], y, batch["labels"])


def tagger(library: Ours | Flax, weights: Tree, batch: Tree) -> jax.Array:
    x = weights["embedding"][batch["words"]]
    y = library.lstm(weights["lstm"], x, seq_lengths=batch["lengths"])
    return library.mean_loss(weights["output"], y, batch["labels"])


def ppo(library: Ours | Flax, weights: Tree, batch: Tree) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[name]["kernel"] + weights[name]["bias"]

    x = jnp.tanh(dense("encoder", batch["observations"]))
    y = library.lstm(weights["lstm"], x, reset=batch["resets"])
    log_p = library.log_softmax(dense("output", y))
    taken = jnp.take_along_axis(log_p, batch["actions"][..., None], -1)[..., 0]
    ratio, advantages = jnp.exp(taken - batch["old_log_p"]), batch["advantages"]
    clipped = jnp.clip(ratio, 1 - steps_work.PPO_CLIP, 1 + steps_work.PPO_CLIP)
    gain = jnp.minimum(ratio * advantages, clipped * advantages)
    error = (dense("critic", y)[..., 0] - batch["returns"]) ** 2
    entropy = -(jnp.exp(log_p) * log_p).sum(-1)
    return (steps_work.VALUE_WEIGHT * error - gain - steps_work.ENTROPY_WEIGHT * entropy).mean()


def trainer(library: Ours | Flax, work: steps_work.Work) -> Callable[[], float]:
    """Each call takes a step, and returns the loss from before it."""
    loss_of = {"words": words, "tagger": tagger, "ppo": ppo}[work.model]
    optimizer = optax.chain(
        optax.clip_by_global_norm(steps_work.LARGEST_NORM),
        getattr(optax, work.optimizer)(work.learning_rate),
    )

    def step(state: tuple[Tree, Any], batch: Tree) -> tuple[tuple[Any, Any], jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of, 1)(library, weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    # Donation lets XLA update the weights in place, as PyTorch does.
    compiled, batch = jax.jit(step, donate_argnums=0), jax.device_put(work.batch)
    weights = jax.tree.map(jnp.array, work.weights)
    state = weights, optimizer.init(weights)

    def run() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, batch))
        return float(loss)

    return run
