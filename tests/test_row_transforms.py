"""The softmax family and vecmath under the transforms of test_transforms.py."""

import functools

import jax
import jax.numpy as jnp
import pytest
from backends import Backend, matrix, sample, targets
from jax import grad
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close
from test_transforms import MAPS, ROWS, SHARDED, USES, N, W, X, on_mesh

import jaxlstm


def loss_on(backend, linear=False):
    """One loss through every op that the backend has, with the arguments of the LSTM's."""
    on = {"implementation": backend.name}

    def loss(w, x, n, *_):
        logits = x @ w.kernel + jnp.expand_dims(w.bias, range(x.ndim - 1))
        lengths = jnp.broadcast_to(jnp.expand_dims(n, -1), x.shape[:-1]) + 1
        temperature = 1 + w.recurrent_kernel[0, 0] ** 2
        masked = {"lengths": lengths} if backend.masks else {}
        total = (jaxlstm.softmax(logits, temperature=temperature, **masked, **on) ** 2).sum()
        total += (jaxlstm.log_softmax(logits, -2, **on) ** 2).sum() / 50
        if backend.masks:
            total += jaxlstm.cross_entropy(logits, lengths, ignore_index=1, **on).sum()
        if backend.masks and linear:
            total += jaxlstm.linear_cross_entropy(x, w.kernel, lengths, chunk_size=4, **on).sum()
        if backend.has_vecmath:
            total += (jaxlstm.vecmath.tanh(logits, **on) ** 2).sum()
        return total

    return loss


@functools.cache
def plain(like, linear=False):
    return loss_on(Backend("xla", like), linear)


# These ops and the LSTM share the code that meets each transform, so CI takes a sample.
@matrix(
    sample(USES, "eager grad", "remat", "empty map", "hessian", "jvp of vjp", "pmap"),
    others=["jvp of vjp"],
)
def test_transform(native, name):
    assert_close(USES[name](loss_on(native)), USES[name](plain(native.name)))


@matrix(
    sample([name for name in MAPS if name != "directions"], "rows", "inner axis", "nested"),
    others=["nested"],
)
def test_vmap(native, name):
    def use(loss):
        return lambda: MAPS[name](jax.value_and_grad(loss, (0, 1)))

    actual = native.run(use(loss_on(native)), loops=False)
    assert_close(actual, jax.jit(use(plain(native.name)))())


@functools.cache
def on_one_device(name, like, linear=False):
    transform, args, _ = SHARDED[name]
    return jax.jit(transform(plain(like, linear)))(*args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(
    sample(
        ["grad", "both batch axes", "mapped, by row", "mapped, by model"],
        "both batch axes",
        "mapped, by model",
    ),
    others=[],
)
def test_sharded_without_gathering(native, name, kind):
    transform, args, specs = SHARDED[name]
    actual, text = on_mesh(kind, transform(loss_on(native)), args, specs)
    assert_close(actual, on_one_device(name, native.name))
    assert "all-gather" not in text
    assert targets(text)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(["jit", "shard_map"], others=[])
def test_sharded_with_the_fused_projection(native, kind, name):
    for loss in loss_on(native, linear=True), plain(native.name, linear=True):
        if name == "shard_map":
            loss = jax.shard_map(
                lambda *a, f=loss: jax.lax.psum(f(*a), "d"), in_specs=ROWS, out_specs=P()
            )
        actual, text = on_mesh(kind, grad(loss, (0, 1)), (W, X, N), ROWS)
        assert_close(actual, on_one_device("grad", native.name, linear=True))
        assert "all-gather" not in text
