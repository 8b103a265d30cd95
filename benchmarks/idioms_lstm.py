"""The LSTM's idioms. Sizes are T, B, D, H."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from idioms_case import Case, Cases, Program, Shapes, labels, normal

import jaxlstm

Layer = Callable[[jaxlstm.LSTMWeights, jax.Array], jax.Array]
Idiom = Callable[[str], Program]  # from the name of an implementation

WIDE = [(8, 64, 256, 256), (32, 32, 256, 256), (16, 32, 512, 512)]


def arguments(shape: Sequence[int], *models: int) -> tuple[jaxlstm.LSTMWeights, Any]:
    steps, batch, inputs, units = shape
    weights = jaxlstm.LSTMWeights(
        normal(*models, inputs, 4 * units, scale=inputs**-0.5),
        normal(*models, units, 4 * units, scale=units**-0.5),
        normal(*models, 4 * units, scale=0.1),
    )
    return weights, normal(batch, steps, inputs)


def layer(implementation: str, **options: Any) -> Layer:
    return lambda w, x: jaxlstm.lstm(jnp.tanh(x), w, **options, implementation=implementation)[1]


def loss(implementation: str) -> Layer:
    return lambda w, x: ((layer(implementation)(w, x) - 1) ** 2).sum()


def training(implementation: str) -> Program:
    return jax.grad(loss(implementation))


def by_row(function: Program) -> Program:
    """A loss for one row, summed over a batch as Equinox does it."""
    return lambda params, *batch: jax.vmap(functools.partial(function, params))(*batch).sum()


def against_xla(work: str, idiom: Idiom, shapes: Shapes, *models: int) -> Cases:
    for shape in shapes or ():
        yield Case(work, shape, idiom("auto"), idiom("xla"), arguments(shape, *models))


def grad_of_vmap(shapes: Shapes) -> Cases:
    """Training a model that is written for one sequence, against xla."""
    work = "`grad(vmap(model))` with shared weights"
    yield from against_xla(work, lambda name: jax.grad(by_row(loss(name))), shapes or WIDE)


def batch_axis(shapes: Shapes) -> Cases:
    """grad(vmap) against the same model on auto with a batch axis. The two should be level."""

    def fused(kernel: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        return jaxlstm.linear_cross_entropy(jnp.tanh(x), kernel, labels).sum()

    def unfused(kernel: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        return jaxlstm.cross_entropy(jnp.tanh(x) @ kernel, labels).sum()

    def total(module: nn.Module, params: Any, x: jax.Array) -> jax.Array:
        return ((module.apply(params, jnp.tanh(x)) - 1) ** 2).sum()

    classes = 2000
    for shape in shapes or WIDE[1:2]:
        steps, batch, inputs, units = shape
        weights, x = arguments(shape)
        models = {"`lstm`": (loss("auto"), (weights, x))}
        for work, module in [
            ("Two layers in both directions", jaxlstm.linen.LSTM(units, 2, bidirectional=True)),
            ("A layer with `checkpoint_every=8`", jaxlstm.linen.LSTM(units, checkpoint_every=8)),
            ("The drop-in", jaxlstm.linen.RNN(nn.OptimizedLSTMCell(units))),
        ]:
            shapes_only = jax.eval_shape(module.init, jax.random.key(0), x)
            params = jax.tree.map(lambda a: normal(*a.shape, scale=0.05), shapes_only)
            models[work] = functools.partial(total, module), (params, x)
        args = normal(inputs, classes, scale=0.1), x, labels(classes, batch, steps)
        models |= {"`linear_cross_entropy`": (fused, args), "`cross_entropy`": (unfused, args)}
        for work, (model, args) in models.items():
            yield Case(work, shape, jax.grad(by_row(model)), jax.grad(model), args, "A batch axis")


def mapped_weight(field: str, shapes: Sequence[Sequence[int]]) -> Cases:
    """A model that makes one of its weights from each sequence, and shares the others."""

    def conditioned(function: Layer) -> Layer:
        def one(w: jaxlstm.LSTMWeights, x: jax.Array) -> jax.Array:
            base = w.bias.reshape(4, -1)[:3] if field == "peephole" else getattr(w, field)
            return function(w._replace(**{field: base * jnp.tanh(x[0, 0])}), x)

        return one

    def infer(name: str) -> Program:
        return jax.vmap(conditioned(layer(name)), (None, 0))

    def train(name: str) -> Program:
        return jax.grad(by_row(conditioned(loss(name))))

    yield from against_xla(f"A `{field}` for each sequence, inference", infer, shapes)
    yield from against_xla(f"A `{field}` for each sequence, training", train, shapes)


def mapped_bias(shapes: Shapes) -> Cases:
    """A bias, or peepholes, for each sequence, against xla."""
    yield from mapped_weight("bias", shapes or WIDE)
    yield from mapped_weight("peephole", shapes or WIDE[1:2])


def mapped_matrix(shapes: Shapes) -> Cases:
    """One of the two kernels for each sequence, against xla."""
    yield from mapped_weight("kernel", shapes or [(32, 32, 4, 512), (32, 32, 16, 64)])
    yield from mapped_weight("recurrent_kernel", shapes or [(4, 32, 1024, 32), (32, 32, 64, 64)])


def frozen(shapes: Shapes) -> Cases:
    """The gradient of x alone, against xla."""
    work = "The gradient of x alone, with frozen weights"
    yield from against_xla(work, lambda name: jax.grad(loss(name), 1), shapes or WIDE)


def jacobian(shapes: Shapes) -> Cases:
    """jacrev of the last output in x, against xla."""

    def idiom(name: str) -> Program:
        return jax.jacrev(lambda w, x: layer(name)(w, x)[:, -1].sum(0), 1)

    yield from against_xla(
        "`jacrev` in x", idiom, shapes or [(16, 1, 64, 256), (8, 2, 256, 256), (8, 1, 64, 512)]
    )


def per_example(shapes: Shapes) -> Cases:
    """A gradient for each example, against xla."""

    def idiom(name: str) -> Program:
        return jax.vmap(training(name), (None, 0))

    shapes = shapes or [(32, 32, 32, 64), (2, 32, 128, 128), (8, 16, 256, 256)]
    yield from against_xla("`vmap(grad)`, a gradient for each example", idiom, shapes)


def ensembles(shapes: Shapes) -> Cases:
    """Eight models under vmap, against xla."""
    shapes = shapes or [(32, 16, 32, 64), (32, 1, 64, 64), (4, 1, 256, 256)]
    for mode, one in [("inference", layer), ("training", training)]:
        work = f"Eight models under `vmap`, {mode}"
        yield from against_xla(
            work, lambda name, one=one: jax.vmap(one(name), (0, None)), shapes, 8
        )


def forward_mode(shapes: Shapes) -> Cases:
    """Tangents, against xla."""

    def jvp(name: str, **options: Any) -> Program:
        return lambda args, tangents: jax.jvp(layer(name, **options), args, tangents)

    def linearize(name: str) -> Program:
        def program(args: Any, tangents: Any) -> jax.Array:
            (w, x), (_, dx) = args, tangents
            _, linear = jax.linearize(functools.partial(layer(name), w), x)
            return jax.lax.map(lambda scale: (linear(dx * scale) ** 2).sum(), jnp.arange(4.0))

        return program

    def jacfwd(name: str) -> Program:
        def program(args: Any, _: Any) -> jax.Array:
            w, x = args
            return jax.jacfwd(lambda s: layer(name)(w, x.at[0, 0, :8].mul(s)))(x[0, 0, :8])

        return program

    def hessian_vector(name: str) -> Program:
        return lambda args, tangents: jax.jvp(training(name), args, tangents)[1]

    usual = [(64, 16, 32, 64), (32, 16, 256, 256)]
    for work, idiom, sizes in [
        ("`jvp`", jvp, usual),
        ("`jvp` with very few units", jvp, [(50, 2000, 1, units) for units in (2, 3, 4)]),
        ("`jvp` with `checkpoint_every=8`", functools.partial(jvp, checkpoint_every=8), usual),
        ("`linearize`, used four times", linearize, usual),
        ("`jacfwd`", jacfwd, usual),
        ("`jvp` of `grad`", hessian_vector, usual),
    ]:
        for shape in shapes or sizes:
            args = arguments(shape), arguments(shape)
            yield Case(work, shape, idiom("auto"), idiom("xla"), args)


def steps(shapes: Shapes) -> Cases:
    """lstm_step inside lax.scan, against xla."""

    def stepped(name: str) -> Layer:
        def run(w: jaxlstm.LSTMWeights, x: jax.Array) -> jax.Array:
            def step(carry: Any, x_t: jax.Array) -> Any:
                return jaxlstm.lstm_step(jnp.tanh(x_t), w, carry, implementation=name)

            return jax.lax.scan(step, jaxlstm.zero_carry(w, len(x)), x.swapaxes(0, 1))[1]

        return run

    def trained(name: str) -> Program:
        return jax.grad(lambda w, x: (stepped(name)(w, x) ** 2).sum())

    shapes = shapes or [
        (64, 1, 8, 16),
        *((32, 1, units, units) for units in (64, 128, 256, 512)),
        (32, 1, 400, 512),
        *((32, 16, units, units) for units in (64, 128)),
        (32, 4, 256, 256),
        (16, 64, 256, 256),
    ]
    yield from against_xla("`lstm_step` inside `lax.scan`, inference", stepped, shapes)
    yield from against_xla("`lstm_step` inside `lax.scan`, training", trained, shapes)


def single_steps(shapes: Shapes) -> Cases:
    """One lstm_step for each call from Python, against xla."""

    def step(name: str) -> Program:
        def run(w: jaxlstm.LSTMWeights, x: jax.Array) -> Any:
            state = x[:, 0, :1] * w.recurrent_kernel[None, :, 0]  # XLA would fold a constant one
            return jaxlstm.lstm_step(jnp.tanh(x[:, 0]), w, (state, state), implementation=name)

        return run

    shapes = shapes or [
        (1, 1, 64, 64),
        (1, 1, 256, 256),
        (1, 1, 400, 512),
        (1, 4, 256, 256),
        (1, 16, 128, 128),
    ]
    yield from against_xla("One `lstm_step` for each call from Python", step, shapes)


def short_calls(shapes: Shapes) -> Cases:
    """A few steps of a few rows, against xla."""
    shapes = shapes or [
        *((steps, 1, 512, 512) for steps in (2, 4, 16, 64)),
        *((2, batch, 256, 256) for batch in (1, 4, 16)),
        (4, 1, 64, 64),
        (8, 2, 1024, 1024),
    ]
    yield from against_xla("Short calls of a few rows, inference", layer, shapes)
    yield from against_xla("Short calls of a few rows, training", training, shapes)


def tiny(shapes: Shapes) -> Cases:
    """Very few units, against xla."""
    shapes = shapes or [
        *((50, 2000, 1, units) for units in (1, 2, 4, 8)),
        *((500, 1, 2, units) for units in (1, 4, 16)),
        (100, 32, 3, 3),
    ]
    yield from against_xla("16 units or fewer, inference", layer, shapes)
    yield from against_xla("16 units or fewer, training", training, shapes)


# By the table that shows them.
GROUPS = {
    "lstm-transforms": [
        grad_of_vmap,
        frozen,
        jacobian,
        per_example,
        ensembles,
        mapped_bias,
        mapped_matrix,
        forward_mode,
    ],
    "lstm-small-calls": [steps, single_steps, short_calls, tiny],
    "batch-axis": [batch_axis],
}
