"""The idioms of softmax and the losses, against jax.nn and Optax.

Sizes are the rows and the classes, V, and then the columns if the classes are not the last axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from idioms_case import Case, Cases, Program, Shapes, labels, normal

import jaxlstm

LOSSES = jaxlstm.cross_entropy, optax.softmax_cross_entropy_with_integer_labels


def softmaxes(shape: Sequence[int], axis: int) -> Cases:
    def value(function: Callable[..., jax.Array]) -> Program:
        return lambda x, weights: function(x * 0.7, axis)

    def gradient(function: Callable[..., jax.Array]) -> Program:
        return jax.value_and_grad(lambda x, weights: (function(x * 0.7, axis) * weights).sum())

    args = normal(*shape), abs(normal(*shape))
    sizes, place = (shape, "narrow rows") if axis == -1 else ((1, *shape)[-3:], "an inner axis")
    for name in ("softmax", "log_softmax"):
        ours, peer, work = getattr(jaxlstm, name), getattr(jax.nn, name), f"`{name}` of {place}"
        yield Case(work, sizes, value(ours), value(peer), args)
        yield Case(f"{work}, with its gradient", sizes, gradient(ours), gradient(peer), args)


def losses(shape: Sequence[int]) -> Cases:
    def mean(loss: Callable[..., jax.Array]) -> Program:
        return lambda x, labels: loss(x * 0.7, labels).mean()

    args = normal(*shape), labels(shape[-1], *shape[:-1])
    work = "`cross_entropy` of narrow rows"
    yield Case(work, shape, *map(mean, LOSSES), args)
    gradients = (jax.value_and_grad(mean(loss)) for loss in LOSSES)
    yield Case(f"{work}, with its gradient", shape, *gradients, args)


def narrow_rows(shapes: Shapes) -> Cases:
    """Rows of few classes."""
    for shape in shapes or [
        (65536, 2),
        (65536, 4),
        (32768, 10),
        (256, 10),
        (8192, 32),
        (4096, 100),
    ]:
        yield from softmaxes(shape, -1)
        yield from losses(shape)


def inner_axes(shapes: Shapes) -> Cases:
    """The axis before the last."""
    for shape in shapes or [(4096, 1024), (10, 32768), (64, 100, 64), (512, 100, 4)]:
        yield from softmaxes(shape, len(shape) - 2)


def rows_in_a_loop(shapes: Shapes) -> Cases:
    """100 small calls inside lax.scan, as when decoding or acting."""

    def looped(function: Callable[..., jax.Array], x: jax.Array) -> Any:
        def step(previous: jax.Array, x_t: jax.Array) -> tuple[jax.Array, None]:
            return function(x_t + 0.5 * previous), None

        return jax.lax.scan(step, jnp.zeros_like(x[0]), x)[0]

    for shape in shapes or [(1, 4), (16, 4), (1, 100), (32, 100), (1, 10_000)]:
        for name in ("softmax", "log_softmax"):
            programs = (functools.partial(looped, getattr(m, name)) for m in (jaxlstm, jax.nn))
            work = f"100 calls of `{name}` inside `lax.scan`"
            yield Case(work, shape, *programs, (normal(100, *shape),))


def output_layer(shapes: Shapes) -> Cases:
    """linear_cross_entropy with its gradients and D = 128, against xla."""
    for rows, classes in shapes or [(4096, 4), (4096, 100), (4, 10_000), (512, 10_000)]:

        def idiom(name: str, wanted: tuple[int, ...]) -> Program:
            def total(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
                return jaxlstm.linear_cross_entropy(
                    jnp.tanh(x), kernel, labels, implementation=name
                ).sum()

            return jax.value_and_grad(total, wanted)

        args = normal(rows, 128), normal(128, classes, scale=0.1), labels(classes, rows)
        for work, wanted in [("Training", (0, 1)), ("Training with a frozen kernel", (0,))]:
            yield Case(work, (rows, classes), idiom("auto", wanted), idiom("xla", wanted), args)


def dense_loss(x: jax.Array, kernel: jax.Array, labels: jax.Array, bias: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(x @ kernel + bias, labels).mean()


MEAN_LOSSES = functools.partial(jaxlstm.linear_cross_entropy, reduction="mean"), dense_loss


def output_layer_in_a_loop(shapes: Shapes) -> Cases:
    """The gradients of a mean loss at each of 20 steps of lax.scan, with D = 256."""

    def idiom(loss: Program) -> Program:
        def total(x: jax.Array, kernel: jax.Array, bias: jax.Array, labels: jax.Array) -> jax.Array:
            def step(total: jax.Array, inputs: Sequence[jax.Array]) -> tuple[jax.Array, None]:
                return total + loss(jnp.tanh(inputs[0]), kernel, inputs[1], bias), None

            return jax.lax.scan(step, jnp.float32(0), (x, labels))[0]

        return jax.value_and_grad(total, (0, 1, 2))

    for rows, classes in shapes or [(1, 10_000), (16, 10_000), (16, 100), (128, 2000), (512, 1000)]:
        weights = normal(256, classes, scale=0.1), normal(classes)
        args = normal(20, rows, 256), *weights, labels(classes, 20, rows)
        work = "Training with a mean loss at each of 20 steps of `lax.scan`"
        yield Case(work, (rows, classes), *map(idiom, MEAN_LOSSES), args)


def mapped_weights(shapes: Shapes) -> Cases:
    """A mean loss under vmap, for 64 examples that share their kernel, with D = 256."""

    def with_bias(loss: Program, x: jax.Array, kernel: jax.Array, *mapped: jax.Array) -> jax.Array:
        bias, labels = mapped
        return jax.vmap(loss, (0, None, 0, 0))(jnp.tanh(x), kernel, labels, bias).mean()

    def weighted_ours(x: jax.Array, kernel: jax.Array, *mapped: jax.Array) -> jax.Array:
        weights, labels = mapped
        options: dict[str, Any] = {"class_weights": weights, "reduction": "sum"}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, **options)

    def weighted_peer(x: jax.Array, kernel: jax.Array, *mapped: jax.Array) -> jax.Array:
        weights, labels = mapped
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels) @ weights[labels]

    def with_weights(loss: Program, x: jax.Array, *rest: jax.Array) -> jax.Array:
        return jax.vmap(loss, (0, None, 0, 0))(jnp.tanh(x), *rest).mean()

    for rows, classes in shapes or [(1, 10_000), (16, 10_000), (16, 100)]:
        shared = normal(64, rows, 256), normal(256, classes, scale=0.1)
        args = *shared, abs(normal(64, classes)), labels(classes, 64, rows)
        for work, idiom, losses, wanted in [
            ("A bias for each of 64 examples", with_bias, MEAN_LOSSES, (0, 1, 2)),
            (
                "Class weights for each of 64 examples",
                with_weights,
                (weighted_ours, weighted_peer),
                (0, 1),
            ),
        ]:
            ours, peer = (functools.partial(idiom, loss) for loss in losses)
            yield Case(work, (rows, classes), ours, peer, args)
            gradients = (jax.value_and_grad(program, wanted) for program in (ours, peer))
            yield Case(f"{work}, training", (rows, classes), *gradients, args)


def mapped_temperature(shapes: Shapes) -> Cases:
    """softmax under vmap, with a temperature for each row."""

    def ours(x: jax.Array, temperature: jax.Array) -> jax.Array:
        return jaxlstm.softmax(x * 0.7, temperature=temperature)

    def peer(x: jax.Array, temperature: jax.Array) -> jax.Array:
        return jax.nn.softmax(x * 0.7 / temperature)

    def value(function: Program) -> Program:
        return lambda x, temperatures, _: jax.vmap(function)(x, temperatures)

    def gradient(function: Program, wanted: tuple[int, ...]) -> Program:
        return jax.value_and_grad(lambda *args: (value(function)(*args) * args[2]).sum(), wanted)

    for shape in shapes or [(50_000, 10), (4096, 100), (64, 10_000)]:
        args = normal(*shape), 0.5 + abs(normal(shape[0])), abs(normal(*shape))
        work = "`softmax` with a temperature for each row"
        yield Case(work, shape, value(ours), value(peer), args)
        for name, wanted in [("x", (0,)), ("the temperatures", (1,)), ("both", (0, 1))]:
            programs = gradient(ours, wanted), gradient(peer, wanted)
            yield Case(f"{work}, and the gradient of {name}", shape, *programs, args)


def on_shared_input(
    work: str, sizes: Sequence[int], losses: Sequence[Program], shared: Any, mapped: Any
) -> Cases:
    """Each loss takes the tree `shared`, and one example's slice of `mapped`."""

    def mean(loss: Program) -> Program:
        return lambda shared, mapped: jax.vmap(loss, (None, 0))(shared, mapped).mean()

    yield Case(work, sizes, *map(mean, losses), (shared, mapped))
    gradients = (jax.value_and_grad(mean(loss)) for loss in losses)
    yield Case(f"{work}, with the gradient", sizes, *gradients, (shared, mapped))


def shared_logits(shapes: Shapes) -> Cases:
    """Examples under vmap that share their logits, and have their own labels or targets."""

    def scaled(loss: Program) -> Program:
        return lambda x, targets: loss(x * 0.7, targets)

    soft_losses = jaxlstm.soft_cross_entropy, optax.softmax_cross_entropy
    for rows, classes in shapes or [(16, 10_000), (512, 100)]:
        targets = abs(normal(16, rows, classes))
        for kind, losses, mapped in [
            ("labels", LOSSES, labels(classes, 16, rows)),
            ("soft targets", soft_losses, targets / targets.sum(-1, keepdims=True)),
        ]:
            work, x = f"16 sets of {kind} on shared logits", normal(rows, classes)
            yield from on_shared_input(work, (rows, classes), [*map(scaled, losses)], x, mapped)


def shared_product(shapes: Shapes) -> Cases:
    """Examples under vmap that share x and the weights, and have their own labels, with D = 256."""

    def unpacked(loss: Program) -> Program:
        return lambda shared, labels: loss(jnp.tanh(shared[0]), shared[1], labels, shared[2])

    work, losses = "16 sets of labels for one x", [*map(unpacked, MEAN_LOSSES)]
    for rows, classes in shapes or [(16, 10_000), (512, 100)]:
        shared = normal(rows, 256), normal(256, classes, scale=0.1), normal(classes)
        yield from on_shared_input(work, (rows, classes), losses, shared, labels(classes, 16, rows))


def row_tangents(shapes: Shapes) -> Cases:
    """jvp, against xla, with D = 128 for the output layer."""

    def softmax(name: str, labels: jax.Array, x: jax.Array) -> jax.Array:
        return jaxlstm.softmax(x * 0.7, implementation=name)

    def loss(name: str, labels: jax.Array, x: jax.Array) -> jax.Array:
        return jaxlstm.cross_entropy(x * 0.7, labels, implementation=name)

    def fused(name: str, labels: jax.Array, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jaxlstm.linear_cross_entropy(jnp.tanh(x), kernel, labels, implementation=name)

    def jvp(function: Program, name: str) -> Program:
        return lambda labels, *args: jax.jvp(functools.partial(function, name, labels), *args)

    for rows, classes in shapes or [(4096, 100), (512, 10_000)]:
        for work, function, sizes in [
            ("`jvp` of `softmax`", softmax, [(rows, classes)]),
            ("`jvp` of `cross_entropy`", loss, [(rows, classes)]),
            ("`jvp` of `linear_cross_entropy`", fused, [(rows, 128), (128, classes)]),
        ]:
            primals, tangents = ([normal(*s, scale=0.3) for s in sizes] for _ in range(2))
            args = labels(classes, rows), primals, tangents
            yield Case(work, (rows, classes), jvp(function, "auto"), jvp(function, "xla"), args)


# By the table that shows them.
GROUPS = {
    "softmax-programs": [
        narrow_rows,
        inner_axes,
        rows_in_a_loop,
        mapped_temperature,
        shared_logits,
        row_tangents,
    ],
    "output-layer-programs": [output_layer, output_layer_in_a_loop, mapped_weights, shared_product],
}
