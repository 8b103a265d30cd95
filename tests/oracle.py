"""The ops in float64 NumPy, written from the documented rules, and how to compare with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm import Carry, GRUWeights, LSTMWeights


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def wide(tree):
    return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), tree)


def hard_sigmoid(x, a=0.2, b=0.5):
    return np.clip(a * x + b, 0, 1), a * (np.abs(a * x + b - 0.5) < 0.5)


# Each gives a value and a slope.
ACTIVATIONS = {
    "sigmoid": lambda x: (sigmoid(x), sigmoid(x) * sigmoid(-x)),
    "tanh": lambda x: (np.tanh(x), 1 - np.tanh(x) ** 2),
    "relu": lambda x: (np.maximum(x, 0), x > 0),
    "affine": lambda x, a, b: (a * x + b, a),
    "leaky_relu": lambda x, a=0.01: (np.where(x < 0, a * x, x), np.where(x < 0, a, 1)),
    "thresholded_relu": lambda x, a=1: (x * (x > a), x > a),
    "scaled_tanh": lambda x, a, b: (a * np.tanh(b * x), a * b * (1 - np.tanh(b * x) ** 2)),
    "hard_sigmoid": hard_sigmoid,
    "elu": lambda x, a=1: (
        np.where(x > 0, x, a * np.expm1(-abs(x))),
        np.where(x > 0, 1, a * np.exp(-abs(x))),
    ),
    "softsign": lambda x: (x / (1 + abs(x)), (1 + abs(x)) ** -2),
    "softplus": lambda x: (np.logaddexp(x, 0), sigmoid(x)),
}


def functions(activations):
    specs = ((a,) if isinstance(a, str) else a for a in activations)
    return (lambda x, s=s: ACTIVATIONS[s[0]](x, *s[1:]) for s in specs)


def lstm_step(x, w, old_c, old_h, activations=("sigmoid", "tanh", "tanh"), cell_clip=None):
    """Returns the new state, and a function from its cotangents to those of x and the old state.

    That function also appends the factors of the weights' gradients to the lists in `factors`.
    """
    gate, candidate, output = functions(activations)
    peep = np.zeros((3, 1)) if w.peephole is None else w.peephole
    z = np.split(x @ w.kernel + old_h @ w.recurrent_kernel + w.bias, 4)
    (i, di), (f, df) = gate(z[0] + peep[0] * old_c), gate(z[1] + peep[1] * old_c)
    g, dg = candidate(z[2])
    raw = f * old_c + i * g
    c = raw if cell_clip is None else np.clip(raw, -cell_clip, cell_clip)
    (o, do), (s, ds) = gate(z[3] + peep[2] * c), output(c)

    def pull_back(factors, dc, dh):
        if w.projection is not None:
            factors.projection.append((o * s, dh))
            dh = w.projection @ dh
        dz_o = dh * s * do
        dc = (dc + dh * o * ds + dz_o * peep[2]) * (c == raw)
        dz_i, dz_f = dc * g * di, dc * old_c * df
        dz = np.concatenate([dz_i, dz_f, dc * i * dg, dz_o])
        factors.kernel.append((x, dz))
        factors.recurrent_kernel.append((old_h, dz))
        factors.bias.append(([1], dz))
        factors.peephole.append(([1], np.concatenate([dz_i * old_c, dz_f * old_c, dz_o * c])))
        return w.kernel @ dz, dc * f + dz_i * peep[0] + dz_f * peep[1], w.recurrent_kernel @ dz

    return [c, o * s if w.projection is None else o * s @ w.projection], pull_back


def gru_step(x, w, h, activations=("sigmoid", "tanh"), reset_after=True):
    gate, candidate = functions(activations)
    (xr, xz, xn), (ur, uz, un) = (
        np.split(x @ w.kernel + w.bias, 3),
        np.split(w.recurrent_kernel, 3, 1),
    )
    br, bz, bn = np.split(w.recurrent_bias, 3)
    (r, r_slope), (z, z_slope) = gate(xr + h @ ur + br), gate(xz + h @ uz + bz)
    n, n_slope = candidate(xn + (r * (h @ un + bn) if reset_after else (r * h) @ un + bn))

    def pull_back(factors, dh):
        dn, dz = dh * (1 - z) * n_slope, dh * (h - n) * z_slope
        if reset_after:
            dr, d_product, read = dn * (h @ un + bn) * r_slope, dn * r, h
            through_n = un @ d_product
        else:
            dr, d_product, read = (un @ dn) * h * r_slope, dn, r * h
            through_n = (un @ dn) * r
        factors.kernel.append((x, np.concatenate([dr, dz, dn])))
        factors.bias.append(([1], np.concatenate([dr, dz, dn])))
        factors.recurrent_kernel.append((h, np.concatenate([dr, dz, 0 * dn])))
        factors.recurrent_kernel.append((read, np.concatenate([0 * dr, 0 * dz, d_product])))
        factors.recurrent_bias.append(([1], np.concatenate([dr, dz, d_product])))
        return w.kernel @ np.concatenate([dr, dz, dn]), dh * z + ur @ dr + uz @ dz + through_n

    return [(1 - z) * n + z * h], pull_back


def layer(x, weights, carry, cotangents=None, *, time_major=False, reverse=False, **options):
    """Returns (carry, y) and, given their cotangents, the gradients of (x, weights, carry)."""
    x, weights, carry, cotangents = wide((x, weights, carry, cotangents))
    step = gru_step if isinstance(weights, GRUWeights) else lstm_step
    own = {k: options[k] for k in ("activations", "cell_clip", "reset_after") if k in options}

    def rows(a):
        return np.moveaxis(a, 0, x.ndim - 2) if time_major else a

    def state_of(tree, row):
        return [array[row] for array in jax.tree.leaves(tree)]

    def store(tree, row, state):
        for array, value in zip(jax.tree.leaves(tree), state, strict=True):
            array[row] = value

    y = np.zeros((*x.shape[:-1], len(weights.recurrent_kernel)))
    final, dcarry = (jax.tree.map(np.zeros_like, carry) for _ in range(2))
    dx, factors = np.zeros_like(x), weights._make([] for _ in weights)
    steps = rows(x).shape[-2]
    mask = rows(options.get("mask", np.ones(x.shape[:-1], bool)))
    reset = rows(options.get("reset", np.zeros(x.shape[:-1], bool)))
    lengths = np.clip(options.get("seq_lengths", np.full(mask.shape[:-1], steps)), 0, steps)

    for row in np.ndindex(mask.shape[:-1]):
        state, length, tape = state_of(carry, row), int(lengths[row]), []
        for t in reversed(range(length)) if reverse else range(length):
            boundary = t + 1 if reverse else t
            if boundary < length and reset[row][boundary]:
                state = [*map(np.zeros_like, state)]
                tape.append((t, None))
            if mask[row][t]:
                state, pull_back = step(rows(x)[row][t], weights, *state, **own)
                rows(y)[row][t] = state[-1]
                tape.append((t, pull_back))
        store(final, row, state)
        if cotangents is None:
            continue

        d = state_of(cotangents[0], row)
        for t, pull_back in reversed(tape):
            if pull_back is None:
                d = [*map(np.zeros_like, d)]
            else:
                dh = d[-1] + rows(cotangents[1])[row][t]
                rows(dx)[row][t], *d = pull_back(factors, *d[:-1], dh)
        store(dcarry, row, d)
    if cotangents is None:
        return final, y

    def gradient(weight, pairs):
        if not pairs:
            return np.zeros_like(weight)
        left, right = map(np.array, zip(*pairs, strict=True))
        return (left.T @ right).reshape(weight.shape)

    dweights = (
        None if w is None else gradient(w, f) for w, f in zip(weights, factors, strict=True)
    )
    return (final, y), (dx, weights._make(dweights), dcarry)


def log_softmax(x, axis=-1, keep=True):
    x = np.where(keep, x, -np.inf)
    with np.errstate(invalid="ignore"):
        return np.where(keep, x - np.logaddexp.reduce(x, axis, keepdims=True), -np.inf)


@dataclasses.dataclass
class Problem:
    x: np.ndarray
    weights: LSTMWeights | GRUWeights
    carry: Carry | np.ndarray
    cotangents: tuple
    options: dict

    @property
    def args(self):
        return self.x, self.weights, self.carry

    def expected(self):
        return layer(*self.args, self.cotangents, **self.options)

    def solve(self, backend, compares_passes=True):
        """What `expected` returns, from a backend. Inference must give the same as training."""

        def function(args, cotangents, masking):
            def call(*args):
                return backend.layer(*args, **self.options | masking)

            outputs, pull_back = jax.vjp(call, *args)
            return call(*args), outputs, pull_back(cotangents)

        masking = {k: v for k, v in self.options.items() if isinstance(v, np.ndarray)}
        inference, outputs, gradients = backend.run(function, self.args, self.cotangents, masking)
        if compares_passes:  # which NaN would fail
            assert_close(inference, outputs, self.x.dtype)
        return outputs, gradients


def problem(
    steps,
    batch,
    inputs,
    units,
    dtype=jnp.float32,
    masking=(),
    seed=0,
    peepholes=False,
    outputs=None,
    cell="lstm",
    **options,
):
    """Random arrays of the given sizes. `masking` names the options to draw as well.

    `outputs` is P, if there is to be a projection. `cell` is "lstm", "gru" or "projected", which is
    an LSTM with a P of its own choosing.
    """
    if cell == "projected":
        outputs = outputs or units // 2 + 1
    gates = (3 if cell == "gru" else 4) * units
    projected, outputs = outputs is not None, outputs or units
    rng = np.random.default_rng(seed)
    batch = (batch,) if isinstance(batch, int) else batch
    sequence = (steps, *batch) if options.get("time_major") else (*batch, steps)

    def normal(*shape, scale=1.0, dtype=dtype):
        return (rng.normal(size=shape) * scale).astype(dtype)

    def carry():
        wide_type = np.float64 if dtype == jnp.float64 else np.float32
        memory = normal(*batch, units, dtype=wide_type)
        return memory if cell == "gru" else Carry(memory, normal(*batch, outputs, scale=0.5))

    drawn = {
        "seq_lengths": rng.integers(0, steps + 1, batch),
        "mask": rng.random(sequence) < 0.75,
        "reset": rng.random(sequence) < 0.2,
    }
    weights = LSTMWeights(
        normal(inputs, gates, scale=max(inputs, 1) ** -0.5),
        normal(outputs, gates, scale=max(units, 1) ** -0.5),
        normal(gates, scale=0.5),
        normal(3, units, scale=0.5) if peepholes else None,
        normal(units, outputs, scale=max(units, 1) ** -0.5) if projected else None,
    )
    if cell == "gru":
        weights = GRUWeights(*weights[:3], normal(gates, scale=0.5))
    options |= {name: drawn[name] for name in masking}
    cotangents = carry(), normal(*sequence, outputs)
    return Problem(normal(*sequence, inputs), weights, carry(), cotangents, options)


def check(backend, p):
    """The backend's values and gradients must be right, and of the right types."""
    backend.require(p.x, p.weights, **p.options)
    actual = p.solve(backend)
    assert_close(actual, p.expected(), p.x.dtype)
    types = jax.tree.map(lambda a: a.dtype, (actual, (p.cotangents, p.args)))
    assert types[0] == types[1]


def check_against_finite_differences(p):
    """For the oracle's own gradients."""
    leaves, structure = jax.tree.flatten(p.args)
    for k, gradient in enumerate(jax.tree.leaves(p.expected()[1])):
        direction = np.random.default_rng(k).normal(size=gradient.shape)
        ends = []
        for step in (1e-6, -1e-6):
            moved = [a + step * direction if i == k else a for i, a in enumerate(leaves)]
            outputs = layer(*structure.unflatten(moved), **p.options)
            ends.append(sum(jax.tree.leaves(jax.tree.map(np.vdot, outputs, p.cotangents))))
        np.testing.assert_allclose((ends[0] - ends[1]) / 2e-6, np.vdot(gradient, direction), 1e-6)


def assert_close(actual, expected, dtype=jnp.float32, floor=0):
    """Each array must be within a few ulps of its largest entry. NaN never passes.

    Float32 gets more, because its sums round at every term and those of 16-bit types do not.
    `floor` is for results that may be all cancellation, as the slope of a saturated gate is: they
    are measured against the size of their terms.
    """
    if dtype == jnp.float32 and jax.config.jax_default_matmul_precision == "default":
        dtype = jnp.float16  # which has as many digits as TF32
    ulps = 4 if jnp.dtype(dtype).itemsize == 2 else 32
    leaves = jax.tree.leaves_with_path(wide(actual))
    for (path, a), e in zip(leaves, jax.tree.leaves(wide(expected)), strict=True):
        bound = (
            ulps * float(jnp.finfo(dtype).eps) * np.abs(e).max(initial=floor, where=np.isfinite(e))
        )
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, e, 0, bound, equal_nan=False, err_msg=name, strict=True)


def assert_equal(actual, expected):
    for a, e in zip(*map(jax.tree.leaves, wide((actual, expected))), strict=True):
        np.testing.assert_allclose(a, e, 0, 0, equal_nan=False, strict=True)
