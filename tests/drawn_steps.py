"""Draws loops: a step of random operations, inside random transforms.

Every value has the loop's rows as its first axes. Most operations stay within a row and have native
instructions. A few make the rows interact, or have no instructions. Sizes come from a short list,
so axes are often equal. The draws depend only on the seed and on shapes, so a loop is the same
in float32 and in float64.
"""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import jaxlstm

SIZES = 1, 2, 3, 3, 3, 4, 4, 5, 17
SQUASHED = [  # each keeps its digits, and has second derivatives of a moderate size
    *(jnp.tanh, jnp.sin, jnp.cos, jnp.negative, jnp.abs, jax.scipy.special.erf, lax.erfc),
    *(nn.sigmoid, nn.relu, nn.relu6, nn.gelu, nn.silu, nn.softplus, nn.log_sigmoid, nn.elu),
    *(nn.selu, nn.celu, nn.mish, nn.hard_tanh, nn.hard_sigmoid, nn.leaky_relu, nn.soft_sign),
    *(nn.squareplus, nn.sparse_plus, nn.hard_silu, lax.stop_gradient),
    functools.partial(nn.gelu, approximate=False),
    lambda x: jnp.exp(-jnp.square(x)),
    lambda x: jnp.expm1(jnp.tanh(x)),
    lambda x: jnp.exp2(jnp.tanh(x)),
    lambda x: jnp.log1p(x**2),
    lambda x: jnp.log(2 + jnp.sin(x)),
    lambda x: jnp.sqrt(1 + x * x),
    lambda x: lax.rsqrt(1 + x**4),
    lambda x: (1 + x * x) ** -2,
    lambda x: (1 + x * x) ** 0.3,
    lambda x: jnp.clip(x, -0.3, 0.4),
    lambda x: lax.clamp(-0.3, x, 0.4),
    lambda x: jnp.where(jnp.isfinite(x), x, 0),
    jax.checkpoint(jnp.tanh),
    jax.jit(lambda x: 0.5 * x),
]
PAIRWISE = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.maximum, jnp.minimum, jnp.logaddexp),
    lambda a, b: jnp.tanh(a) * b,
    lambda a, b: a * nn.sigmoid(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where((a > 0.11) & ~(b <= -0.23), a, b),
    lambda a, b: jnp.where((a < 0.13) | (b >= 0.21), 0.5, b),
    lambda a, b: a + (b > 0.17),
    lambda a, b: a + 0.1 * jnp.floor(b + 0.37) - 0.1 * jnp.ceil(b + 0.41),
    lambda a, b: a + 0.1 * jnp.round(b + 0.03) + 0.1 * jnp.sign(b + 0.07),
    lambda a, b: a + 0.1 * jnp.abs(1 - 2 * jnp.clip((2 * b + 0.19).astype(jnp.int32), -2, 2)),
]
FOREIGN = [jnp.arctan, lambda x: jnp.sinh(jnp.tanh(x)), lambda x: jnp.cumsum(x, -1) / x.shape[-1]]
REDUCTIONS = [jnp.mean, jnp.mean, jnp.max, jnp.min, nn.logsumexp, jnp.var]


class Step:
    """One trace of a drawn step. `weight(shape)` gives it a new parameter."""

    def __init__(self, loop, weight, values, inputs):
        self.rng, self.loop = random.Random(loop.seed), loop
        self.weight, self.values, self.inputs, self.rows = weight, values, inputs, len(loop.rows)

    def grow(self, count):
        """Adds values, each from a recent one."""
        operations = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        operations += [self.draw_dense, self.draw_pairwise, self.draw_elementwise] * 2
        for _ in range(count):
            x, roll = self.rng.choice(self.values[-4:]), self.rng.random()
            if roll < self.loop.odds:
                y = self.rng.choice([self.across_rows, self.foreign])(x)
            else:
                y = self.rng.choice(operations)(x if x.ndim > self.rows else x[..., None])
            fits = y.ndim <= self.rows + 3 and math.prod(y.shape[self.rows :]) <= 200
            self.values.append(y if fits else self.fit(y, self.loop.draw_shape(self.rng)))

    def axis(self, x):
        return self.rng.randrange(self.rows, x.ndim)

    def fit(self, x, shape):
        """Makes a value of the given shape in each row."""
        if x.shape[self.rows :] == shape:
            return x
        flat, size = x.reshape(*self.loop.rows, -1), math.prod(shape)
        if self.rng.random() < 0.5:
            flat = flat @ self.weight((flat.shape[-1], size)) * flat.shape[-1] ** -0.5
        else:
            copies = [flat] * -(-size // flat.shape[-1])
            flat = jnp.concatenate(copies, -1)[..., :size]
        return flat.reshape(self.loop.rows + shape)

    def other(self, shape):
        return self.fit(self.rng.choice(self.values), shape[self.rows :])

    def draw_elementwise(self, x):
        return self.rng.choice(SQUASHED)(x)

    def draw_pairwise(self, x):
        thinned = tuple(1 if self.rng.random() < 0.2 else size for size in x.shape)
        is_weight = self.rng.random() < 0.3
        y = (
            self.weight(thinned[self.axis(x) if self.rng.random() < 0.8 else 0 :])
            if is_weight
            else self.other(thinned)
        )
        return self.rng.choice(PAIRWISE)(*self.rng.sample([x, y], 2))

    def draw_dense(self, x):
        axis, size = self.axis(x), self.rng.choice(SIZES)
        scale = x.shape[axis] ** -0.5
        if self.rng.random() < 0.5:
            return jnp.tensordot(x, self.weight((x.shape[axis], size)), (axis, 0)) * scale
        product = jnp.tensordot(self.weight((size, x.shape[axis])), x, (1, axis))
        return jnp.moveaxis(product, 0, axis) * scale

    def draw_blocks(self, x):
        heads, size = self.rng.choice([2, 3]), self.rng.choice(SIZES)
        x = self.fit(x, (heads, size))
        weights = self.weight((heads, size, self.rng.choice(SIZES)))
        return jnp.einsum("...hd,hdn->...hn", x, weights) * size**-0.5

    def draw_own_matrix(self, x):
        x, size = jnp.tanh(x.reshape(*self.loop.rows, -1)[..., :5]), self.rng.choice(SIZES)
        shape = (*self.loop.rows, size, x.shape[-1])
        matrix = self.weight(shape) if self.rng.random() < 0.5 else self.other(shape)
        scores = jnp.einsum("...sh,...h->...s", matrix, x)
        if self.rng.random() < 0.3:
            return jnp.einsum("...s,...h->...sh", scores, x)
        return jnp.einsum("...s,...sh->...h", nn.softmax(scores), matrix)

    def draw_reduction(self, x):
        axes = tuple({self.axis(x), self.axis(x)})
        return self.rng.choice(REDUCTIONS)(x, axes, keepdims=self.rng.random() < 0.5)

    def draw_any_or_all(self, x):
        return x + self.rng.choice([jnp.any, jnp.all])(x > 0.09, self.axis(x), keepdims=True)

    def draw_norm(self, x):
        norms = [nn.softmax, nn.log_softmax, functools.partial(nn.standardize, epsilon=0.5)]
        return self.rng.choice(norms)(x, axis=self.axis(x))

    def draw_one_hot(self, x):
        axis = self.axis(x)
        chosen = self.rng.choice([jnp.argmax, jnp.argmin])(self.untied(x), axis)
        return x + nn.one_hot(chosen, x.shape[axis], axis=axis, dtype=x.dtype)

    def untied(self, x):
        return x + self.weight(x.shape[self.rows :])

    def draw_slice(self, x):
        axis = self.axis(x)
        start = self.rng.randrange(x.shape[axis])
        return lax.slice_in_dim(x, start, None, self.rng.choice([1, 1, 2]), axis)

    def draw_pieces(self, x):
        axis = self.axis(x)
        if x.shape[axis] > 5:
            return jnp.concatenate(jnp.split(x, [2, 3], axis)[::-1], axis)
        return jnp.stack(jnp.unstack(x, axis=axis)[::-1], self.axis(x))

    def draw_join(self, x):
        return jnp.concatenate([x, self.other(x.shape)], self.axis(x))

    def draw_pad(self, x):
        widths = [(0, 0, 0)] * x.ndim
        widths[self.axis(x)] = self.rng.choice([(1, 0, 0), (0, 2, 0), (1, 1, 1), (-1, 2, 0)])
        return lax.pad(x, jnp.asarray(0.25, x.dtype), widths)

    def draw_arrangement(self, x):
        first, second = self.axis(x), self.axis(x)
        return self.rng.choice(
            [
                lambda: jnp.swapaxes(x, first, second),
                lambda: jnp.flip(x, first),
                lambda: jnp.roll(x, 1, first),
                lambda: jnp.repeat(x, 2, first),
                lambda: x.reshape(*self.loop.rows, *x.shape[self.rows :][::-1]),
            ]
        )()

    def draw_look_up(self, x):
        """Some tokens are negative, and some are past the table's end."""
        tokens, size = self.inputs["token"], self.rng.choice(SIZES)
        # A gradient would scatter, for which there is no instruction.
        fixed = lax.stop_gradient if self.rng.random() < 0.7 else lambda x: x
        table, flat = fixed(self.weight((4, size))), fixed(x.reshape(*self.loop.rows, -1))
        chosen = jnp.argmax(self.untied(flat), -1, keepdims=True).astype(jnp.int32)
        found = self.rng.choice(
            [
                lambda: table[tokens],
                lambda: jnp.take(table, tokens, 0, mode="fill", fill_value=0.5),
                lambda: table[jnp.minimum(chosen[..., 0], 3)],
                lambda: jnp.take_along_axis(flat, chosen, -1),
                lambda: lax.dynamic_index_in_dim(flat, self.inputs["count"], flat.ndim - 1),
            ]
        )()
        return found + self.fit(x, found.shape[self.rows :])

    def draw_mask(self, x):
        flag = self.inputs["flag"].reshape(self.loop.rows + (1,) * (x.ndim - self.rows))
        return jnp.where(flag, x, self.other(x.shape) if self.rng.random() < 0.5 else 0)

    def draw_window(self, x):
        """A convolution or a pooling along one axis."""
        pick, groups = self.rng.choice, self.rng.choice([1, 1, 2, 4])
        x = self.fit(x, (pick([5, 9]), groups * pick([1, 2])))
        taps, stride, gap, padding = (
            pick([1, 2, 3]),
            pick([1, 2]),
            pick([1, 2]),
            pick(["SAME", "VALID"]),
        )
        if self.rng.random() < 0.3:
            ones = (1,) * self.rows
            return lax.reduce_window(x, 0.0, lax.add, (*ones, taps, 1), (*ones, stride, 1), padding)
        kernel = self.weight((taps, x.shape[-1] // groups, groups * pick([1, 3])))

        def convolve(x):
            layout = "NWC", "WIO", "NWC"
            return lax.conv_general_dilated(
                x, kernel, [stride], padding, None, [gap], layout, groups
            )

        for _ in range(self.rows - 1):
            convolve = jax.vmap(convolve)
        return (convolve(x) if self.rows else convolve(x[None])[0]) / 2

    def draw_update(self, x):
        axis = self.axis(x)
        new, start = (
            lax.slice_in_dim(jnp.cos(x), 0, 1 + x.shape[axis] // 3, 1, axis),
            self.inputs["count"],
        )
        before = (slice(None),) * axis
        return self.rng.choice(
            [
                lambda: lax.dynamic_update_slice_in_dim(x, new, start, axis),
                lambda: x.at[(*before, slice(-new.shape[axis], None))].set(new),
                lambda: x.at[(*before, start)].add(new.sum(axis)),
            ]
        )()

    def draw_integers(self, x):
        dtype = self.rng.choice([np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
        token = self.inputs["token"].reshape(self.loop.rows + (1,) * (x.ndim - self.rows))
        a = (token * 77 + jnp.where(x > 0.29, 40_001, -3)).astype(dtype)
        b = jnp.broadcast_to(token.astype(dtype), a.shape)
        pairwise = (
            jnp.add,
            jnp.multiply,
            jnp.maximum,
            lax.div,
            lax.rem,
            jnp.floor_divide,
            jnp.bitwise_xor,
        )
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        a = self.rng.choice(pairwise + shifts)(a, b)
        a -= self.rng.choice([jnp.max, jnp.min, jnp.sum])(~a, self.axis(x), keepdims=True).astype(
            dtype
        )
        return x + (a % 7).astype(x.dtype) / 7

    def draw_inner_loop(self, x):
        matrices = self.weight((2, x.shape[-1], x.shape[-1])) * x.shape[-1] ** -0.5
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, matrices, reverse=True)[0]

    def draw_our_softmax(self, x):
        return (jaxlstm.softmax if x.dtype == jnp.float32 else nn.softmax)(x, axis=self.axis(x))

    def across_rows(self, x):
        if not self.rows:
            return x
        flat = jnp.tanh(x.reshape(-1, math.prod(x.shape[self.rows :])))
        return self.rng.choice(
            [
                lambda: x - x.mean(0),
                lambda: jnp.flip(x, 0),
                lambda: jnp.roll(x, 1, 0) + x[0],
                lambda: (flat @ flat.T @ flat).reshape(x.shape) / flat.size,
                lambda: jnp.swapaxes(x, 0, -1) if x.shape[0] == x.shape[-1] else x * x.max(),
                lambda: x.T.reshape(x.shape),
            ]
        )()

    def foreign(self, x):
        return self.rng.choice(FOREIGN if x.ndim else FOREIGN[:2])(x)

    def draw_noise(self, x):
        draws = [
            lambda key: jax.random.normal(key, x.shape, jnp.float32),
            lambda key: jax.random.uniform(key, x.shape[self.rows :], jnp.float32),
            lambda key: jax.random.bernoulli(key, np.float32(0.3), x.shape),
            lambda key: jax.random.gumbel(key, x.shape, jnp.float32),
            lambda key: jax.random.randint(key, x.shape, -1, 2, jnp.int32),
        ]
        key = jax.random.fold_in(self.inputs["key"], self.rng.randrange(9))
        return x + self.rng.choice(draws)(key).astype(x.dtype)


class Loop:
    """`run(scan, *args)` runs the loop of a seed, and `args` are float32."""

    def __init__(self, seed, is_native=False):
        rng = random.Random(f"loop {seed}")
        self.seed, self.odds = seed, rng.choice([0, 0, 0.1, 0.2]) * (not is_native)
        self.rows = tuple(rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 1, 1, 2])))
        self.steps, self.reverse = rng.choice([1, 2, 3, 3, 4, 7]), rng.random() < 0.3
        if rng.random() < 0.1:  # enough for several tiles, chunks and blocks of rows
            self.rows, self.steps, self.odds = (rng.choice([70, 150]),), 5, 0
        self.operations, self.has_sum = rng.randint(2, 9), rng.random() < 0.3
        self.is_transposed = rng.random() < 0.15  # which puts the first carry's rows last
        numbers = np.random.default_rng(seed)

        def normal(*shape):
            return np.asarray(numbers.normal(size=shape) * 0.7, np.float32)

        self.shapes = [self.draw_shape(rng) for _ in range(rng.randint(1, 3))]
        carry = [normal(*self.rows, *shape) for shape in self.shapes]
        xs = [
            normal(self.steps, *self.rows, *self.draw_shape(rng)) for _ in range(rng.randint(0, 2))
        ]
        self.fixed = {
            "token": numbers.integers(-2, 6, (self.steps, *self.rows), np.int32),
            "flag": numbers.random((self.steps, *self.rows)) < 0.7,
        }
        shapes = []
        jax.eval_shape(lambda: self.run(lax.scan, None, carry, xs, shapes))
        self.args = [normal(*shape) for shape in shapes], carry, xs

    @staticmethod
    def draw_shape(rng):
        return tuple(rng.choice(SIZES) for _ in range(rng.choice([0, 1, 1, 1, 1, 2])))

    def run(self, scan, weights, carry, xs, wanted_shapes=None):
        """Without `weights`, it lists their shapes."""

        def step(state, inputs):
            rest = iter(weights or ())
            if weights is None:
                wanted_shapes.clear()

            def weight(shape):
                if weights is not None:
                    return jnp.asarray(next(rest))
                wanted_shapes.append(shape)
                return jnp.zeros(shape, jnp.float32)

            key, drawn = jax.random.split(state["key"])
            old = self.turned(state["carry"])
            others = inputs[1] | {"count": state["count"], "key": drawn}
            body = Step(self, weight, [*inputs[0], *old], others)
            body.grow(self.operations)
            picks = [body.values[-1], *(body.rng.choice(body.values) for _ in old[1:])]
            new = [body.fit(x, shape) for x, shape in zip(picks, self.shapes, strict=True)]
            new[0] = jnp.tanh(new[0] + 0.5 * old[0])
            body.grow(body.rng.randint(0, 2))
            ys = body.rng.sample(body.values, 2)
            total = state["total"]
            if self.has_sum:
                total += body.rng.choice([jnp.sum, jnp.mean])(body.rng.choice(body.values))
            following = {"carry": self.turned(new), "count": state["count"] + 1, "key": key}
            return following | {"total": total}, ys

        first = {
            "carry": self.turned(carry),
            "count": np.int32(0),
            "key": jax.random.key(self.seed),
        }
        first["total"] = jnp.zeros((), carry[0].dtype)
        last, ys = scan(step, first, (xs, self.fixed), reverse=self.reverse)
        # A total may be in the hundreds, where the loss's sine would magnify its last bit.
        return last["carry"], last["total"] / 16, last["count"].astype(ys[0].dtype), ys

    def turned(self, carry):
        return [carry[0].T, *carry[1:]] if self.is_transposed else carry


def _total(results):
    """Weighs each element differently, so that none can stand in for another."""
    leaves = jax.tree.leaves(results)
    return sum(
        (a * np.cos(np.arange(a.size, dtype=np.float32)).reshape(a.shape)).sum() for a in leaves
    )


def _gradient(rng, f, args):
    wanted = rng.choice([(0, 1, 2), (0, 1, 2), (0,), (1,)])

    def gradient(*args):
        return jax.value_and_grad(lambda *args: _total(jax.tree.map(jnp.sin, f(*args))), wanted)(
            *args
        )

    return gradient, args


def _tangent(rng, f, args):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args)), args


def _mapped(rng, f, args):
    """Over some of the arguments, along any of their axes."""
    leaves, structure = jax.tree.flatten(args)
    size, odds = rng.choice([2, 3, 4]), rng.choice([0, 0, 0.3, 1])
    is_mapped = [rng.random() < (odds if i < len(args[0]) else 0.8) for i in range(len(leaves))]
    axes = [rng.randint(0, a.ndim) if m else None for a, m in zip(leaves, is_mapped, strict=True)]
    leaves = [
        a if axis is None else np.stack([a * (1 - 0.37 * i) for i in range(size)], axis)
        for a, axis in zip(leaves, axes, strict=True)
    ]
    return jax.vmap(f, structure.unflatten(axes), axis_size=size), structure.unflatten(leaves)


def _checkpointed(rng, f, args):
    return jax.checkpoint(f), args


TRANSFORMS = {"grad": _gradient, "jvp": _tangent, "vmap": _mapped, "checkpoint": _checkpointed}
ORDERS = [
    *[["grad"]] * 5,
    *([], ["jvp"], ["vmap"], ["vmap", "grad"], ["vmap", "grad"], ["grad", "vmap"]),
    *(["checkpoint", "grad"], ["grad", "jvp"], ["grad", "grad"], ["vmap", "vmap", "grad"]),
]


def transformed(loop, fuse):
    """The loop inside its drawn transforms, with `fuse` somewhere among them, and its arguments."""
    rng = random.Random(f"transforms {loop.seed}")
    order = list(rng.choice(ORDERS))
    order.insert(rng.choice([0, rng.randint(0, len(order))]), "fuse")
    function, args = functools.partial(loop.run, lax.scan), loop.args
    for name in order:
        function, args = (
            (fuse(function), args) if name == "fuse" else TRANSFORMS[name](rng, function, args)
        )
    return function, args, order
