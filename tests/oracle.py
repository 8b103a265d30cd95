"""The ops in float64 NumPy, written from the documented rules, and how to compare with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm import Carry, LSTMWeights


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def wide(tree):
    return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), tree)


def lstm(x, weights, carry, cotangents=None, *, time_major=False, reverse=False, **masking):
    """Returns (carry, y) and, given their cotangents, the gradients of (x, weights, carry)."""
    x, weights, carry, cotangents = wide((x, weights, carry, cotangents))
    kernel, recurrent, bias = weights[:3]

    def rows(a):
        return np.moveaxis(a, 0, x.ndim - 2) if time_major else a

    y = np.zeros((*x.shape[:-1], len(recurrent)))
    final, dcarry = (Carry(*map(np.zeros_like, carry)) for _ in range(2))
    dx, dweights = np.zeros_like(x), jax.tree.map(np.zeros_like, weights)
    steps = rows(x).shape[-2]
    mask = rows(masking.get("mask", np.ones(x.shape[:-1], bool)))
    reset = rows(masking.get("reset", np.zeros(x.shape[:-1], bool)))
    lengths = np.clip(masking.get("seq_lengths", np.full(mask.shape[:-1], steps)), 0, steps)

    for row in np.ndindex(mask.shape[:-1]):
        c, h, length, tape = carry[0][row], carry[1][row], int(lengths[row]), []
        for t in reversed(range(length)) if reverse else range(length):
            boundary = t + 1 if reverse else t
            if boundary < length and reset[row][boundary]:
                c, h = np.zeros_like(c), np.zeros_like(h)
                tape.append(None)
            if mask[row][t]:
                i, f, g, o = np.split(rows(x)[row][t] @ kernel + h @ recurrent + bias, 4)
                i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
                tape.append((t, c, h, i, f, g, o))
                c = f * c + i * g
                rows(y)[row][t] = h = o * np.tanh(c)
        final.c[row], final.h[row] = c, h
        if cotangents is None:
            continue

        dc, dh, read, all_dz = cotangents[0][0][row], cotangents[0][1][row], [], []
        for entry in reversed(tape):
            if entry is None:
                dc, dh = np.zeros_like(dc), np.zeros_like(dh)
                continue
            t, c, h, i, f, g, o = entry
            squashed = np.tanh(f * c + i * g)
            dh = dh + rows(cotangents[1])[row][t]
            dc = dc + dh * o * (1 - squashed**2)
            di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
            dz = np.concatenate([di, df, dg, dh * squashed * o * (1 - o)])
            rows(dx)[row][t] = kernel @ dz
            read.append(np.concatenate([rows(x)[row][t], h, [1]]))
            all_dz.append(dz)
            dc, dh = dc * f, recurrent @ dz
        dcarry.c[row], dcarry.h[row] = dc, dh
        if read:
            total = np.array(read).T @ np.array(all_dz)
            dweights.kernel[...] += total[: len(kernel)]
            dweights.recurrent_kernel[...] += total[len(kernel) : -1]
            dweights.bias[...] += total[-1]
    return (final, y) if cotangents is None else ((final, y), (dx, dweights, dcarry))


def log_softmax(x, axis=-1, keep=True):
    x = np.where(keep, x, -np.inf)
    with np.errstate(invalid="ignore"):
        return np.where(keep, x - np.logaddexp.reduce(x, axis, keepdims=True), -np.inf)


@dataclasses.dataclass
class Problem:
    x: np.ndarray
    weights: LSTMWeights
    carry: Carry
    cotangents: tuple
    options: dict

    @property
    def args(self):
        return self.x, self.weights, self.carry

    def expected(self):
        options = {k: v for k, v in self.options.items() if k != "precision"}
        return lstm(*self.args, self.cotangents, **options)

    def solve(self, backend):
        """What `expected` returns, from a backend. Inference must give the same as training."""

        def function(args, cotangents, masking):
            def call(*args):
                return backend.lstm(*args, **self.options | masking)

            outputs, pull_back = jax.vjp(call, *args)
            return call(*args), outputs, pull_back(cotangents)

        masking = {k: v for k, v in self.options.items() if isinstance(v, np.ndarray)}
        inference, outputs, gradients = backend.run(function, self.args, self.cotangents, masking)
        assert_close(inference, outputs, self.x.dtype)
        return outputs, gradients


def problem(steps, batch, inputs, units, dtype=jnp.float32, masking=(), seed=0, **options):
    """Random arrays of the given sizes. `masking` names the options to draw as well."""
    rng = np.random.default_rng(seed)
    batch = (batch,) if isinstance(batch, int) else batch
    sequence = (steps, *batch) if options.get("time_major") else (*batch, steps)

    def normal(*shape, scale=1.0, dtype=dtype):
        return (rng.normal(size=shape) * scale).astype(dtype)

    def carry():
        wide_type = np.float64 if dtype == jnp.float64 else np.float32
        return Carry(normal(*batch, units, dtype=wide_type), normal(*batch, units, scale=0.5))

    drawn = {
        "seq_lengths": rng.integers(0, steps + 1, batch),
        "mask": rng.random(sequence) < 0.75,
        "reset": rng.random(sequence) < 0.2,
    }
    weights = LSTMWeights(
        normal(inputs, 4 * units, scale=max(inputs, 1) ** -0.5),
        normal(units, 4 * units, scale=max(units, 1) ** -0.5),
        normal(4 * units, scale=0.5),
    )
    options |= {name: drawn[name] for name in masking}
    cotangents = carry(), normal(*sequence, units)
    return Problem(normal(*sequence, inputs), weights, carry(), cotangents, options)


def check(backend, p):
    """The backend's values and gradients must be right, and of the right types."""
    backend.require(p.x, p.weights, **p.options)
    actual = p.solve(backend)
    assert_close(actual, p.expected(), p.x.dtype)
    types = jax.tree.map(lambda a: a.dtype, (actual, (p.cotangents, p.args)))
    assert types[0] == types[1]


def assert_close(actual, expected, dtype=jnp.float32):
    """Each array must be within a few ulps of its largest entry. NaN never passes.

    Float32 gets more, because its sums round at every term and those of 16-bit types do not.
    """
    ulps = 4 if jnp.dtype(dtype).itemsize == 2 else 32
    leaves = jax.tree.leaves_with_path(wide(actual))
    for (path, a), e in zip(leaves, jax.tree.leaves(wide(expected)), strict=True):
        bound = ulps * float(jnp.finfo(dtype).eps) * np.abs(e).max(initial=0, where=np.isfinite(e))
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, e, 0, bound, equal_nan=False, err_msg=name, strict=True)


def assert_equal(actual, expected):
    for a, e in zip(*map(jax.tree.leaves, wide((actual, expected))), strict=True):
        np.testing.assert_allclose(a, e, 0, 0, equal_nan=False, strict=True)
