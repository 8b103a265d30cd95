"""Recurrent cells that have no kernel of their own, each written as a researcher would write it.

A cell gives the shapes of its weights and of one row's carry and inputs, and a step. The steps use
only the last axes, so each serves a batch and a single sequence alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

Weights = dict[str, jax.Array]
Shapes = dict[str, tuple[int, ...]]

HEADS, CLASSES, SOURCE_STEPS = 4, 16, 24


def layer_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * (1 + scale)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * (1 + scale)


def by_blocks(x: jax.Array, blocks: jax.Array) -> jax.Array:
    """The product with a block-diagonal matrix, [heads, d, n]. The heads stay apart."""
    return jnp.einsum("...hd,hdn->...hn", x.reshape(*x.shape[:-1], HEADS, -1), blocks)


def lstm_gates(sums: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    i, f, g, o = jnp.split(sums, 4, -1)
    return nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g), nn.sigmoid(o)


def gru_update(w: Weights, h: jax.Array, x: jax.Array) -> jax.Array:
    xr, xz, xn = jnp.split(x @ w["x"] + w["bias"], 3, -1)
    hr, hz, hn = jnp.split(h @ w["h"], 3, -1)
    r, z = nn.sigmoid(xr + hr), nn.sigmoid(xz + hz)
    return (1 - z) * jnp.tanh(xn + r * hn) + z * h


def lstm(w: Weights, carry: Any, inputs: Any) -> Any:
    c, o = lstm_gates(inputs["x"] @ w["x"] + carry["h"] @ w["h"] + w["bias"], carry["c"])
    h = o * jnp.tanh(c)
    return {"c": c, "h": h}, h


def layer_norm_lstm(w: Weights, carry: Any, inputs: Any) -> Any:
    sums = layer_norm(inputs["x"] @ w["x"] + carry["h"] @ w["h"], w["scale"]) + w["bias"]
    c, o = lstm_gates(sums, carry["c"])
    h = o * jnp.tanh(layer_norm(c, w["c_scale"]))
    return {"c": c, "h": h}, h


def slstm(w: Weights, carry: Any, inputs: Any) -> Any:
    from_h = by_blocks(carry["h"], w["h"])
    sums = from_h + (inputs["x"] @ w["x"] + w["bias"]).reshape(from_h.shape)
    i, f, z, o = (gate.reshape(carry["h"].shape) for gate in jnp.split(sums, 4, -1))
    log_forget = carry["m"] + nn.log_sigmoid(f)
    m = jnp.maximum(i, log_forget)
    keep, write = jnp.exp(log_forget - m), jnp.exp(i - m)
    c, n = keep * carry["c"] + write * jnp.tanh(z), keep * carry["n"] + write
    h = nn.sigmoid(o) * c / n
    return {"c": c, "n": n, "m": m, "h": h}, h


def min_gru(w: Weights, carry: Any, inputs: Any) -> Any:
    z, candidate = jnp.split(inputs["x"] @ w["x"] + w["bias"], 2, -1)
    h = (1 - nn.sigmoid(z)) * carry["h"] + nn.sigmoid(z) * candidate
    return {"h": h}, h


def rg_lru(w: Weights, carry: Any, inputs: Any) -> Any:
    r, i = jnp.split(nn.sigmoid(inputs["x"] @ w["x"] + w["bias"]), 2, -1)
    log_a = -8 * r * nn.softplus(w["decay"])
    h = jnp.exp(log_a) * carry["h"] + jnp.sqrt(-jnp.expm1(2 * log_a)) * i * inputs["x"]
    return {"h": h}, h


def dreamer(w: Weights, carry: Any, inputs: Any) -> Any:
    given = {"h": carry["h"], "z": carry["z"], "x": inputs["x"]}
    x = sum(nn.silu(rms_norm(v @ w[name], w[f"{name}_scale"])) for name, v in given.items())
    x = by_blocks(x + carry["h"], w["hidden"]).reshape(x.shape)
    sums = by_blocks(nn.silu(rms_norm(x, w["scale"])), w["gates"])
    reset, candidate, update = (gate.reshape(x.shape) for gate in jnp.split(sums, 3, -1))
    update = nn.sigmoid(update - 1)
    h = update * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - update) * carry["h"]
    logits = (nn.silu(h @ w["prior"]) @ w["logits"]).reshape(*h.shape[:-1], -1, CLASSES)
    noise = jax.random.gumbel(inputs["key"], logits.shape, jnp.float32)
    sample = nn.one_hot(jnp.argmax(logits + noise, -1), CLASSES, dtype=h.dtype)
    probabilities = nn.softmax(logits)
    z = (sample + probabilities - jax.lax.stop_gradient(probabilities)).reshape(carry["z"].shape)
    return {"h": h, "z": z}, h


def attention(w: Weights, carry: Any, inputs: Any) -> Any:
    h = gru_update(w, carry["h"], jnp.concatenate([inputs["x"], carry["context"]], -1))
    scores = jnp.einsum("...sh,...h->...s", inputs["source"], h @ w["query"]) * h.shape[-1] ** -0.5
    weights = nn.softmax(jnp.where(inputs["is_source"], scores, -1e4))
    context = jnp.einsum("...s,...sh->...h", weights, inputs["source"])
    return {"h": h, "context": context}, h + context


def gru_with_resets(w: Weights, carry: Any, inputs: Any) -> Any:
    h = gru_update(w, jnp.where(inputs["reset"][..., None], 0, carry["h"]), inputs["x"])
    return {"h": h}, h


def zoneout_lstm(w: Weights, carry: Any, inputs: Any) -> Any:
    new, _ = lstm(w, carry, inputs)
    keys = dict(zip("ch", jax.random.split(inputs["key"]), strict=True))
    kept = {
        name: jax.random.bernoulli(keys[name], np.float32(0.1), new[name].shape) for name in new
    }
    new = {name: jnp.where(kept[name], carry[name], new[name]) for name in new}
    return new, new["h"]


def ea_lstm(w: Weights, carry: Any, inputs: Any) -> Any:
    i = nn.sigmoid(inputs["static"] @ w["static"])
    f, g, o = jnp.split(inputs["x"] @ w["x"] + carry["h"] @ w["h"] + w["bias"], 3, -1)
    c = nn.sigmoid(f) * carry["c"] + i * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return {"c": c, "h": h}, h


def leaky_rnn(w: Weights, carry: Any, inputs: Any) -> Any:
    h = carry["h"]
    noise = 0.05 * jax.random.normal(inputs["key"], h.shape, jnp.float32).astype(h.dtype)
    h = 0.8 * h + 0.2 * (jnp.tanh(h) @ w["h"] + inputs["x"] @ w["x"] + w["bias"] + noise)
    return {"h": h}, h


class Cell(NamedTuple):
    """`weights` and `carry` take H. `inputs` names what the step reads besides x."""

    step: Callable[[Weights, Any, Any], Any]
    weights: Callable[[int], Shapes]
    carry: tuple[str, ...] = ("h",)
    inputs: tuple[str, ...] = ()


def _dense(gates: int, units: int) -> Shapes:
    return {"x": (units, gates * units), "h": (units, gates * units), "bias": (gates * units,)}


def _without_h(units: int) -> Shapes:
    return {"x": (units, 2 * units), "bias": (2 * units,)}


def _dreamer(units: int) -> Shapes:
    d = units // HEADS
    return {
        **dict.fromkeys(["h", "z", "x", "prior", "logits"], (units, units)),
        **dict.fromkeys(["h_scale", "z_scale", "x_scale", "scale"], (units,)),
        **{"hidden": (HEADS, d, d), "gates": (HEADS, d, 3 * d)},
    }


CELLS = {
    "layer_norm_lstm": Cell(
        layer_norm_lstm, lambda n: _dense(4, n) | {"scale": (4 * n,), "c_scale": (n,)}, ("c", "h")
    ),
    "slstm": Cell(
        slstm, lambda n: _dense(4, n) | {"h": (HEADS, n // HEADS, 4 * n // HEADS)}, tuple("cnmh")
    ),
    "min_gru": Cell(min_gru, _without_h),
    "rg_lru": Cell(rg_lru, lambda n: _without_h(n) | {"decay": (n,)}),
    "dreamer": Cell(dreamer, _dreamer, ("h", "z"), ("key",)),
    "attention": Cell(
        attention,
        lambda n: _dense(3, n) | {"x": (2 * n, 3 * n), "query": (n, n)},
        ("h", "context"),
        ("source", "is_source"),
    ),
    "gru_with_resets": Cell(gru_with_resets, lambda n: _dense(3, n), ("h",), ("reset",)),
    "zoneout_lstm": Cell(zoneout_lstm, lambda n: _dense(4, n), ("c", "h"), ("key",)),
    "ea_lstm": Cell(ea_lstm, lambda n: _dense(3, n) | {"static": (n, n)}, ("c", "h"), ("static",)),
    "leaky_rnn": Cell(leaky_rnn, lambda n: _dense(1, n), ("h",), ("key",)),
}
LSTM = Cell(lstm, lambda n: _dense(4, n), ("c", "h"))

_SAME_AT_EVERY_STEP = "source", "is_source", "static"


def draw(cell: Cell, steps: int, batch: tuple[int, ...], units: int, seed: int = 0) -> Any:
    """The weights, a carry and the inputs, in float32. H must be a multiple of 16."""
    rng = np.random.default_rng(seed)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (rng.normal(size=shape) * scale).astype(np.float32)

    weights = {
        name: normal(*shape, scale=shape[-2] ** -0.5 if len(shape) > 1 else 0.1)
        for name, shape in cell.weights(units).items()
    }
    carry = {name: np.abs(normal(*batch, units, scale=0.5)) for name in cell.carry}
    inputs = {
        "x": normal(steps, *batch, units),
        "reset": rng.random((steps, *batch)) < 0.1,
        "key": jax.random.split(jax.random.key(seed), steps),
        "source": normal(*batch, SOURCE_STEPS, units),
        "is_source": np.arange(SOURCE_STEPS) < rng.integers(1, SOURCE_STEPS + 1, (*batch, 1)),
        "static": normal(*batch, units),
    }
    return weights, carry, {name: inputs[name] for name in ("x", *cell.inputs)}


def run(cell: Cell, scan: Callable[..., Any], weights: Weights, carry: Any, inputs: Any) -> Any:
    """Returns the last carry and the outputs."""
    fixed = {name: inputs[name] for name in inputs if name in _SAME_AT_EVERY_STEP}
    xs = {name: inputs[name] for name in inputs if name not in fixed}
    return scan(lambda carry, x: cell.step(weights, carry, fixed | x), carry, xs)
