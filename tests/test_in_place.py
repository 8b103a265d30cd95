"""The CPU kernels write over an operand that the program made, and never over one that it needs."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, assert_equal

import jaxlstm
from jaxlstm._runtime.temporaries import is_temporary

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU")


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.grad, lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum())],
    ids=["jit", "grad", "grad of vmap"],
)
def test_what_counts_as_a_temporary(transform):
    seen = {}

    def function(x):
        arrays = {"argument": x, "view": x.reshape(-1), "scaled": x * 2, "chosen": jax.nn.relu(x)}
        seen.update({name: is_temporary(array) for name, array in arrays.items()})
        return x.sum()

    jax.jit(transform(function)).trace(np.ones((2, 3, 4), np.float32))
    assert seen == {"argument": False, "view": False, "scaled": True, "chosen": True}
    transform(function)(jnp.ones((2, 3, 4)))
    assert not any(seen.values())


def pairs(name, axis, labels, targets):
    """An op on `simd` and its peer, as functions of the logits."""
    on = {"axis": axis, "implementation": "simd"}
    if name == "cross_entropy":
        return (
            lambda x: jaxlstm.cross_entropy(x, labels, **on),
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, labels, axis),
        )
    if name == "soft_cross_entropy":
        return (
            lambda x: jaxlstm.soft_cross_entropy(x, targets, **on),
            lambda x: optax.softmax_cross_entropy(x, targets, axis),
        )
    return lambda x: getattr(jaxlstm, name)(x, **on), lambda x: getattr(jax.nn, name)(x, axis)


@pytest.mark.parametrize("backend", ["simd-avx512", "simd-avx2", "simd-baseline"], indirect=True)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "soft_cross_entropy"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((14_001, 10), -1), ((1401, 101), -1), ((3, 50, 1001), 1)], ids=str
)
def test_values_in_place(backend, name, shape, axis):
    """The arrays are large enough for two threads. The logits are needed again after the op."""
    rng = np.random.default_rng(0)
    x, targets = rng.normal(size=shape).astype(np.float32), rng.random(shape, np.float32)
    labels = rng.integers(0, shape[axis], np.delete(shape, axis))

    def program(op):
        def function(x):
            def with_logits(x):
                logits = 2 * x
                return op(logits), logits

            y, pull_back, logits = jax.vjp(with_logits, x, has_aux=True)
            return (
                y,
                *pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)),
                logits,
            )

        return jax.jit(function)

    ours, peer = map(program, pairs(name, axis, labels, targets))
    lowered = ours.lower(x)
    assert lowered.as_text().count("#stablehlo.output_operand_alias") == 2
    *actual, logits = lowered.compile()(x)
    assert_close(actual, peer(x)[:2])
    assert_equal(logits, 2 * x)


def test_an_argument_is_not_copied_to_be_overwritten():
    def total(x):
        on = {"implementation": "simd"}
        losses = jaxlstm.cross_entropy(x, np.zeros(3, int), **on)
        return losses.sum() + jaxlstm.softmax(x, **on)[0, 0]

    text = jax.jit(jax.grad(total)).lower(np.ones((3, 5), np.float32)).as_text()
    assert len(backends.targets(text)) == 4
    assert "output_operand_alias" not in text
