"""Drawn programs, with any of an op's operands mapped or scanned, hold little more than plain JAX.

Nothing is run: the compiler says how large a program's temporaries and results are. The peers are
jax.nn, Optax and `implementation="xla"` for the recurrent ops. The draws are the same on every run,
and `make stress` takes many more of them.
"""

import functools
import os

import backends
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlstm

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="a GPU's compiler plans memory otherwise")

COUNT = int(os.environ.get("JAXLSTM_PROGRAMS", 4))
PROMISE = 1.2  # `auto` may hold this many times what plain JAX does
NEGLIGIBLE = 1 << 16  # bytes


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def booleans(*shape):
    return jax.ShapeDtypeStruct(shape, bool)


def some(pick, **optional):
    return {name: array for name, array in optional.items() if pick([False, True])}


# Each returns an op's operands, of which x is the input, and the op from us and from its peer.
def draw_softmax(name, pick):
    shape = pick([(1, 10_000), (64, 1000), (2048, 32), (8, 100, 64)])
    axis = pick([-1, -1, 1])
    operands = {"x": floats(*shape)} | some(pick, temperature=floats(), where=booleans(*shape))

    def peer(x, temperature=1.0, where=None):
        return getattr(jax.nn, name)(x / temperature, axis, where)

    return operands, functools.partial(getattr(jaxlstm, name), axis=axis), peer


def with_optax(logits, labels, reduction, class_weights=None, where=None):
    weights = jnp.ones(labels.shape) if class_weights is None else class_weights[labels]
    weights = weights if where is None else jnp.where(where, weights, 0)
    losses = weights * optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses if reduction == "none" else losses.sum() / weights.sum()


def draw_cross_entropy(pick):
    rows, classes = pick([(1, 10_000), (64, 1000), (1024, 100)])
    operands = {"x": floats(rows, classes), "labels": integers(rows)}
    operands |= some(pick, class_weights=floats(classes), where=booleans(rows))
    options = {"reduction": pick(["none", "mean"])}
    return (
        operands,
        lambda x, **rest: jaxlstm.cross_entropy(x, **rest, **options),
        lambda x, **rest: with_optax(x, **rest, **options),
    )


def draw_soft_cross_entropy(pick):
    shape = pick([(1, 10_000), (64, 1000), (1024, 100)])
    return (
        {"x": floats(*shape), "targets": floats(*shape)},
        lambda x, targets: jaxlstm.soft_cross_entropy(x, targets),
        lambda x, targets: optax.safe_softmax_cross_entropy(x, targets),
    )


def draw_linear_cross_entropy(pick):
    rows, inputs, classes = pick([1, 16, 300]), pick([32, 512]), pick([100, 8000])
    operands = {"x": floats(rows, inputs), "kernel": floats(inputs, classes)}
    operands |= {"labels": integers(rows), "bias": floats(classes)}
    operands |= some(pick, class_weights=floats(classes), where=booleans(rows))
    return operands, *output_layers(pick(["none", "mean", "mean"]))


def output_layers(reduction):
    def peer(x, kernel, bias, **rest):
        return with_optax(x @ kernel + bias[None], reduction=reduction, **rest)

    return functools.partial(jaxlstm.linear_cross_entropy, reduction=reduction), peer


def draw_layer(name, pick):
    rows, steps, inputs, units = pick([1, 16]), pick([4, 32]), pick([16, 256]), pick([32, 256])
    width = (4 if name == "lstm" else 3) * units
    operands = {"x": floats(rows, steps, inputs), "kernel": floats(inputs, width)}
    operands |= {"recurrent_kernel": floats(units, width), "bias": floats(width)}
    operands |= some(pick, h=floats(rows, units), seq_lengths=integers(rows))

    def layer(implementation, x, h=None, seq_lengths=None, **weights):
        options = {"seq_lengths": seq_lengths, "implementation": implementation}
        if name == "gru":
            return jaxlstm.gru(x, jaxlstm.GRUWeights(**weights), h, **options)[1]
        carry = None if h is None else (h, h)
        return jaxlstm.lstm(x, jaxlstm.LSTMWeights(**weights), carry, **options)[1]

    return operands, functools.partial(layer, "auto"), functools.partial(layer, "xla")


OPS = {
    **{name: functools.partial(draw_softmax, name) for name in ("softmax", "log_softmax")},
    "cross_entropy": draw_cross_entropy,
    "soft_cross_entropy": draw_soft_cross_entropy,
    "linear_cross_entropy": draw_linear_cross_entropy,
    **{name: functools.partial(draw_layer, name) for name in ("lstm", "gru")},
}


# Each takes a function of a dict of operands to another, in which the named ones have a new axis.
def mapped(names, function):
    return lambda given: jax.vmap(function, ({n: 0 if n in names else None for n in given},))(given)


def scanned(names, function):
    def loop(given):
        return jax.lax.map(lambda step: function(given | step), {n: given[n] for n in names})

    return loop


def differentiated(names, function):
    def gradient(given):
        def total(wanted):
            return (function(given | wanted) ** 2).sum()

        return jax.value_and_grad(total)({name: given[name] for name in names})

    return gradient


def draw(op, seed):
    """Returns the operands, the transforms from the inside out, and both versions of the op."""
    rng = np.random.default_rng([seed, *op.encode()])

    def pick(items):
        return items[rng.integers(len(items))]

    def subset(names):
        return sorted({pick(names), *(name for name in names if pick([False, False, True]))})

    operands, *versions = OPS[op](pick)
    transforms = []
    for size in pick([[40], [40], [12, 3], [3, 12]]):
        transforms.append((pick([mapped, mapped, scanned]), subset(list(operands))))
        for name in transforms[-1][1]:
            operands[name] = operands[name].update(shape=(size, *operands[name].shape))
    if pick([False, True, True, True]):
        wanted = subset([name for name, array in operands.items() if array.dtype == jnp.float32])
        transforms.insert(pick([0, len(transforms), len(transforms)]), (differentiated, wanted))
    return operands, transforms, versions


def bytes_held(op, transforms, operands):
    def program(given):
        return op(**given | {"x": given["x"] * 0.7})

    for transform, names in transforms:
        program = transform(names, program)
    memory = jax.jit(program).lower(operands).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def check(operands, transforms, versions):
    print({name: array.shape for name, array in operands.items()})
    print([(transform.__name__, names) for transform, names in transforms])
    ours, plain = (bytes_held(version, transforms, operands) for version in versions)
    assert ours <= PROMISE * plain + NEGLIGIBLE


@pytest.mark.parametrize("seed", range(COUNT))
@pytest.mark.parametrize("op", OPS)
@pytest.mark.every_combination
def test_auto_holds_little_more_than_plain_jax(op, seed):
    check(*draw(op, seed))


@pytest.mark.parametrize(
    ("op", "seed"),
    [
        pytest.param("softmax", 54, id="only the temperature's gradient"),
        pytest.param("soft_cross_entropy", 8, id="shared targets"),
        pytest.param("soft_cross_entropy", 10, id="shared logits"),
        pytest.param("linear_cross_entropy", 18, id="kept logits between XLA's products"),
        pytest.param("linear_cross_entropy", 65, id="a frozen kernel in a loop"),
        pytest.param("linear_cross_entropy", 66, id="a shared product"),
    ],
)
@pytest.mark.every_combination
def test_draws_that_could_easily_hold_one_more_array(op, seed):
    check(*draw(op, seed))


@pytest.mark.parametrize(
    ("transform", "count", "rows", "names"),
    [(scanned, 100, 16, ["x", "labels"]), (mapped, 64, 8, ["x", "labels", "bias"])],
    ids=["in a loop", "with a bias for each example"],
)
def test_a_mean_loss_holds_one_gradient_of_its_kernel(transform, count, rows, names):
    operands = {"x": floats(rows, 512), "kernel": floats(512, 32_000)}
    operands |= {"labels": integers(rows), "bias": floats(32_000)}
    operands |= {n: operands[n].update(shape=(count, *operands[n].shape)) for n in names}
    transforms = [(transform, names), (differentiated, ["x", "kernel", "bias"])]
    check(operands, transforms, output_layers("mean"))


def test_a_softmax_with_few_columns_holds_no_transposed_copy():
    versions = [functools.partial(module.softmax, axis=1) for module in (jaxlstm, jax.nn)]
    check({"x": floats(512, 100, 4)}, [], versions)


def test_a_loss_of_two_classes_saves_nothing_without_a_gradient():
    versions = [
        lambda x, labels, loss=loss: loss(x, labels).mean()
        for loss in (jaxlstm.cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    ]
    check({"x": floats(65536, 2), "labels": integers(65536)}, [], versions)


def test_the_tangent_of_a_loss_holds_only_the_logits_and_theirs():
    def tangent(implementation, x, dx, labels):
        loss = functools.partial(jaxlstm.cross_entropy, implementation=implementation)
        return jax.jvp(lambda x: loss(x * 0.5, labels), [x], [dx])

    operands = {"x": floats(512, 1000), "dx": floats(512, 1000), "labels": integers(512)}
    check(operands, [], [functools.partial(tangent, name) for name in ("auto", "xla")])
