"""Draws whole programs around one op, and runs each on jaxlstm and on a float64 oracle.

A program makes the op's input from a batch, applies the op, takes a loss, and puts a stack of
transforms around all that. It is written once, against a `Library`. The oracle's library is
PyTorch, with the ops written out from their definitions, so it shares neither our code nor XLA.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

import jaxlstm


class Jax:
    xp = jnp
    tree_map, leaves = staticmethod(jax.tree.map), staticmethod(jax.tree.leaves)
    grad, jvp, vmap = staticmethod(jax.grad), staticmethod(jax.jvp), staticmethod(jax.vmap)
    jacfwd, jacrev = staticmethod(jax.jacfwd), staticmethod(jax.jacrev)
    jit, checkpoint = staticmethod(jax.jit), staticmethod(jax.checkpoint)
    scan, map = staticmethod(jax.lax.scan), staticmethod(jax.lax.map)

    def __init__(self, implementation):
        self.on = {"implementation": implementation}

    def linearize(self, function, primals, tangents):
        value, linear = jax.linearize(function, *primals)
        return value, linear(*tangents)

    def layer(self, cell, x, weights, **options):
        if cell == "gru":
            return jaxlstm.gru(x, jaxlstm.GRUWeights(**weights), **options, **self.on)[::-1]
        (c, _), y = jaxlstm.lstm(x, jaxlstm.LSTMWeights(**weights), **options, **self.on)
        return y, c

    def softmax(self, name, x, axis, **options):
        return getattr(jaxlstm, name)(x, axis, **options, **self.on)

    def cross_entropy(self, logits, labels, **options):
        return jaxlstm.cross_entropy(logits, labels, ignore_index=0, **options, **self.on)

    def linear_cross_entropy(self, x, kernel, labels, bias, **options):
        options |= {"ignore_index": 0, **self.on}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options)

    def elementwise(self, name, x):
        return getattr(jaxlstm.vecmath, name)(x, **self.on)


class Torch:
    xp = torch
    tree_map = staticmethod(torch.utils._pytree.tree_map)
    leaves = staticmethod(torch.utils._pytree.tree_leaves)
    grad, jacrev = staticmethod(torch.func.grad), staticmethod(torch.func.jacrev)
    jvp = linearize = staticmethod(torch.func.jvp)
    vmap, jacfwd = staticmethod(torch.func.vmap), staticmethod(torch.func.jacfwd)
    jit = checkpoint = staticmethod(lambda function: function)

    def scan(self, step, carry, inputs):
        for own in inputs:
            carry, _ = step(carry, own)
        return carry, None

    def map(self, function, inputs):
        return torch.stack([function(own) for own in zip(*inputs, strict=True)])

    def lstm_step(self, x, w, c, h):
        i, f, g, o = (x @ w["kernel"] + h @ w["recurrent_kernel"] + w["bias"]).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return c, h @ w["projection"] if "projection" in w else h

    def gru_step(self, x, w, _, h):
        xr, xz, xn = (x @ w["kernel"] + w["bias"]).chunk(3, -1)
        hr, hz, hn = (h @ w["recurrent_kernel"] + w["recurrent_bias"]).chunk(3, -1)
        z = (xz + hz).sigmoid()
        h = (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * h
        return h, h

    def layer(self, cell, x, w, seq_lengths, reverse, time_major, checkpoint_every):
        step = self.gru_step if cell == "gru" else self.lstm_step
        x = x if time_major else x.swapaxes(0, 1)
        c = h = torch.zeros(x.shape[1], len(w["recurrent_kernel"]), dtype=x.dtype)
        y = [None] * len(x)
        for t in reversed(range(len(x))) if reverse else range(len(x)):
            new_c, new_h = step(x[t], w, c, h)
            live = torch.tensor(True) if seq_lengths is None else (t < seq_lengths)[:, None]
            c, h, y[t] = new_c.where(live, c), new_h.where(live, h), new_h * live
        return torch.stack(y, 0 if time_major else 1), c

    def softmax(self, name, x, axis, where=None, temperature=1.0):
        powers = ((-x if name == "softmin" else x) / temperature).exp()
        total = (powers if where is None else powers * where).sum(axis, keepdim=True)
        return (powers / total).log() if name == "log_softmax" else powers / total

    def cross_entropy(self, logits, labels, label_smoothing):
        classes = logits.shape[-1]
        target = (torch.arange(classes) == labels[..., None]).double() * (1 - label_smoothing)
        log_p = self.softmax("log_softmax", logits, -1)
        return -((target + label_smoothing / classes) * log_p).sum(-1) * (labels != 0)

    def linear_cross_entropy(self, x, kernel, labels, bias, label_smoothing, chunk_size):
        return self.cross_entropy(x @ kernel + bias, labels, label_smoothing)

    def elementwise(self, name, x):
        return getattr(torch, name)(x)


# Each makes the op's input from the weights and x, which is [B, T, D], and keeps that shape.
PRODUCERS = {
    "scale": lambda lib, w, x: x * 0.1,
    "learned scale": lambda lib, w, x: x * w["scale"],
    "scale and shift": lambda lib, w, x: x * 1.7 + w["square"][0],
    "matmul": lambda lib, w, x: x @ w["square"] / 3,
    "tanh cap": lambda lib, w, x: 3 * lib.xp.tanh(x / 3),
    "slice and concatenate": lambda lib, w, x: lib.xp.concatenate(
        [x[..., 1:] * 0.3, x[..., :1]], -1
    ),
    "reshape": lambda lib, w, x: (x.reshape(-1, x.shape[-1]) * 0.7).reshape(x.shape),
}

LOSSES = {
    "squares": lambda lib, y: (y**2).mean(),
    "squared error": lambda lib, y: ((y - 1) ** 2).mean(),
    "cosine": lambda lib, y: (2 + lib.xp.cos(3 * y)).mean(),
}


# Each draws an op's options. It returns them, and the op as a function of (library, w, x, counts),
# where `counts` has a small integer for each row of the batch.
def draw_layer(cell, pick, has_masks):
    options = {
        "reverse": pick([False, True]),
        "time_major": pick([False, True]),
        "checkpoint_every": pick([None, None, 2]),
    }
    is_ragged = has_masks and pick([False, True])

    def op(lib, w, x, counts):
        x = x.swapaxes(0, 1) if options["time_major"] else x
        units = len(w["recurrent_kernel"])
        own = {name: w[name] for name in ("kernel", "recurrent_kernel", "bias")}
        if cell == "gru":
            own = {name: weight[..., units:] for name, weight in own.items()}
            own["recurrent_bias"] = w["bias"][: 3 * units]
        if cell == "projected":
            own["projection"] = 2 * w["recurrent_kernel"][:, :units].T
        y, c = lib.layer(cell, x, own, seq_lengths=counts if is_ragged else None, **options)
        return y + (c[None] if options["time_major"] else c[:, None])

    return options | {"ragged": is_ragged}, op


def draw_softmax(name, pick, has_masks):
    axis, temperature = pick([-1, -1, 1]), pick([1.0, 1.0, 0.7, "learned"])
    is_masked = has_masks and pick([False, True])

    def op(lib, w, x, counts):
        own = w["scale"] if temperature == "learned" else temperature
        if not is_masked:
            return lib.softmax(name, x, axis, temperature=own)
        positions = lib.xp.arange(x.shape[axis]).reshape((-1,) if axis == -1 else (-1, 1))
        where = positions <= counts[:, None, None]
        return lib.xp.where(where, lib.softmax(name, x, axis, where=where, temperature=own), 0)

    return {"axis": axis, "temperature": temperature, "masked": is_masked}, op


def draw_loss(is_linear, pick, has_masks):
    options = {"label_smoothing": pick([0.0, 0.0, 0.1])}
    if is_linear:
        options["chunk_size"] = pick([4, 7, 128])

    def op(lib, w, x, counts):
        labels = (counts[:, None] + lib.xp.arange(x.shape[1])) % x.shape[-1]
        if is_linear:
            return lib.linear_cross_entropy(x, w["kernel"], labels % 4, w["bias"], **options)
        return lib.cross_entropy(x, labels, **options)

    return options, op


def draw_elementwise(pick, has_masks):
    name = pick(["exp", "erf", "tanh", "sigmoid", "log"])
    return {"function": name}, lambda lib, w, x, _: lib.elementwise(name, 0.5 + lib.xp.tanh(x) ** 2)


CELLS = "lstm", "gru", "projected"
OPS = {
    **{cell: functools.partial(draw_layer, cell) for cell in CELLS},
    **{n: functools.partial(draw_softmax, n) for n in ("softmax", "log_softmax", "softmin")},
    "cross_entropy": functools.partial(draw_loss, False),
    "linear_cross_entropy": functools.partial(draw_loss, True),
    "vecmath": draw_elementwise,
}


# A transform turns one scalar function of (w, x, counts) into another, so any of them stack. What
# each adds up is positive, so that no result is all cancellation.
def size(lib, tree):
    return sum((leaf**2).sum() for leaf in lib.leaves(tree))


def by_row(lib, f):
    return lambda w, x, n: lib.vmap(f, (None, 0, 0))(w, x[:, None], n[:, None])


def over_rows(lib, f):
    return lambda *args: by_row(lib, f)(*args).mean()


def over_models(lib, f):
    def pair(a):
        return lib.xp.stack([a, 0.8 * a])

    return lambda w, x, n: lib.vmap(f, (0, None, None))(lib.tree_map(pair, w), x, n).mean()


def over_one_weight(lib, f):
    def function(w, x, n):
        biases = lib.xp.stack([w["bias"], -w["bias"], 2 * w["bias"]])
        return lib.vmap(lambda bias: f(w | {"bias": bias}, x, n))(biases).mean()

    return function


def in_scan(lib, f):
    def function(w, x, n):
        def step(total, x):
            return total + f(w, x + lib.xp.tanh(total) / 9, n), None

        return lib.scan(step, 0 * w["scale"], lib.xp.stack([x, -x]))[0]

    return function


def in_halves(lib, f):
    def function(w, x, n):
        parts = 2 - len(x) % 2
        halves = x.reshape(parts, -1, *x.shape[1:]), n.reshape(parts, -1)
        return lib.map(lambda half: f(w, *half), halves).mean()

    return function


def gradient_penalty(argument, lib, f):
    return lambda *args: f(*args) + size(lib, lib.grad(f, argument)(*args))


def per_example_penalty(lib, f):
    return lambda *args: f(*args) + size(lib, by_row(lib, lib.grad(f))(*args)) / 9


def directional(name, lib, f):
    def function(w, x, n):
        direction = lib.tree_map(lambda a: lib.xp.cos(7 * a) / 3, (w, x))
        value, slope = getattr(lib, name)(lambda w, x: f(w, x, n), (w, x), direction)
        return value + slope**2

    return function


def jacobian_penalty(name, lib, f):
    def function(w, x, n):
        def powers(features):
            value = f(w, x * features, n)
            return lib.xp.stack([value, value**2 / 9, lib.xp.log(value)])

        return f(w, x, n) + size(lib, getattr(lib, name)(powers)(1 + w["square"][0] / 9))

    return function


REARRANGEMENTS = {
    "jit": lambda lib, f: lib.jit(f),
    "checkpoint": lambda lib, f: lib.checkpoint(f),
    "vmap over rows": over_rows,
    "vmap over models": over_models,
    "vmap over the bias": over_one_weight,
    "scan": in_scan,
    "map over halves": in_halves,
}
DERIVATIVES = {
    "grad in w": functools.partial(gradient_penalty, 0),
    "grad in x": functools.partial(gradient_penalty, 1),
    "vmap of grad": per_example_penalty,
    **{name: functools.partial(directional, name) for name in ("jvp", "linearize")},
    **{name: functools.partial(jacobian_penalty, name) for name in ("jacfwd", "jacrev")},
}


@dataclasses.dataclass
class Program:
    """`choices` is everything that was drawn, for the report of a failure."""

    choices: dict
    op: object
    args: tuple

    def function(self, lib, constrain=lambda x: x):
        c = self.choices

        def loss(w, x, counts):
            y = self.op(lib, w, PRODUCERS[c["producer"]](lib, w, x), counts)
            return 1 + LOSSES[c["loss"]](lib, y)

        for name in c["transforms"]:
            loss = (REARRANGEMENTS | DERIVATIVES)[name](lib, loss)

        def of_some_rows(w, x, counts):
            return loss(w, constrain(x[: c["rows"]]), counts[: c["rows"]])

        if not c["gradients"]:
            return of_some_rows
        return lambda *args: (of_some_rows(*args), lib.grad(of_some_rows, c["gradients"])(*args))

    def lower(self, implementation):
        """For the drawn number of devices, over which the arguments' rows are sharded."""
        devices = jax.devices()[: self.choices["devices"]]
        rows = NamedSharding(jax.sharding.Mesh(devices, "d"), PartitionSpec("d"))
        w, *batch = self.args

        def constrain(x):
            return jax.lax.with_sharding_constraint(x, rows) if self.choices["constrained"] else x

        args = w, *jax.device_put(batch, rows)
        return jax.jit(self.function(Jax(implementation), constrain)).lower(*args), args

    def expected(self):
        def tensor(a):
            return torch.tensor(a.astype(np.float64 if a.dtype == np.float32 else np.int64))

        results = self.function(Torch())(*jax.tree.map(tensor, self.args))
        return jax.tree.map(lambda t: t.detach().numpy(), results)


def draw(op_name, seed, has_masks):
    rng = np.random.default_rng([seed, *op_name.encode()])

    def pick(items):
        return list(items)[rng.integers(len(items))]

    def normal(*shape, scale=1.0):
        return (rng.normal(size=shape) * scale).astype(np.float32)

    transforms = [pick(REARRANGEMENTS) for _ in range(pick([0, 1, 1, 2]))]
    transforms += [pick(DERIVATIVES) for _ in range(pick([0, 1]))]
    options, op = OPS[op_name](pick, has_masks)
    devices = min(pick([1, 2, 3, 4]), jax.device_count())
    # XLA hands large reductions to a library, and compiles small ones itself.
    is_large = op_name not in CELLS and pick([False, True])
    batch, steps = devices * pick([1, 2, 3]), pick([13, 32] if is_large else [1, 2, 5])
    inputs, units = pick([10, 53, 100] if is_large else [2, 3, 17]), pick([1, 4, 19])
    choices = {
        "options": options,
        "sizes": {"B": batch, "T": steps, "D": inputs, "H": units},
        "producer": pick(PRODUCERS),
        "loss": pick(LOSSES),
        "transforms": [str(name) for name in rng.permutation(transforms)],
        "gradients": pick([(), (0,), (1,), (0, 1), (0, 1)]),
        "devices": devices,
        "rows": max(1, batch - pick([0, 1, 1, 2])),
        "constrained": pick([False, True]),
    }
    weights = {
        "bias": normal(4 * units, scale=0.5),
        "kernel": normal(inputs, 4 * units, scale=inputs**-0.5),
        "recurrent_kernel": normal(units, 4 * units, scale=units**-0.5),
        "scale": np.asarray(1.3, np.float32),
        "square": normal(inputs, inputs, scale=3 * inputs**-0.5),
    }
    counts = rng.integers(0, 6, batch, np.int32)
    return Program(choices, op, (weights, normal(batch, steps, inputs, scale=1.5), counts))
