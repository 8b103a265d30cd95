"""Cross-entropy, its fused projection and the output layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from oracle import assert_close, assert_equal, log_softmax, wide

import jaxlstm

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def with_gradient(backend, logits, labels, dloss=None, **options):
    def function(logits):
        loss, pull_back = jax.vjp(
            lambda x: jaxlstm.cross_entropy(x, labels, **options, implementation=backend.name),
            logits,
        )
        return loss, *pull_back(jnp.ones_like(loss) if dloss is None else dloss)

    return backend.run(function, logits, loops=False)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("shape", "smoothing"),
    [((3, 7, 37), 0), ((3, 4099), 0.1), ((5,), 1), ((83, 6), 0.1), ((4, 40_001), 0)],
    ids=str,
)
@pytest.mark.every_combination
def test_values_and_gradients(exact_backend, dtype, shape, smoothing):
    logits, dloss = (3 * normal(*shape)).astype(dtype), normal(*shape[:-1])
    labels = RNG.integers(0, shape[-1], shape[:-1])
    loss, dlogits = with_gradient(exact_backend, logits, labels, dloss, label_smoothing=smoothing)
    target = (np.arange(shape[-1]) == labels[..., None]) * (1 - smoothing) + smoothing / shape[-1]
    log_p = log_softmax(wide(logits))
    assert (loss.dtype, dlogits.dtype) == (jnp.float32, dtype)
    assert_close(loss, -(target * log_p).sum(-1))
    assert_close(dlogits, (np.exp(log_p) - target) * dloss[..., None], dtype)


@pytest.mark.parametrize("classes", [2, 99])
def test_confident_infinite_and_huge_logits(exact_backend, classes):
    loss, _ = with_gradient(exact_backend, np.array([20, 14, 14], jnp.bfloat16), 0)
    assert float(loss) == pytest.approx(0.004945, rel=1e-3)
    logits = np.float32([[0, -30], [1, -np.inf], [1, -np.inf], [1e30, 1e30]])
    logits = np.pad(logits, [(0, 0), (0, classes - 2)], constant_values=-np.inf)
    loss, dlogits = with_gradient(exact_backend, logits, np.array([0, 0, 1, 1]))
    dlogits = dlogits[:, :2]
    tiny = np.exp(-30)
    np.testing.assert_allclose(loss, [tiny, 0, np.inf, np.log(2)], rtol=1e-5)
    np.testing.assert_allclose(dlogits, [[-tiny, tiny], [0, 0], [1, -1], [0.5, -0.5]], rtol=1e-5)


@pytest.mark.parametrize("classes", [4, 400])
def test_smoothing_with_logits_masked_by_the_lowest_float(exact_backend, classes):
    logits = np.full(classes, np.finfo(np.float32).min)
    logits[:2] = 0, 1
    loss, dlogits = with_gradient(exact_backend, logits, 1, label_smoothing=0.1)
    target, log_p = 0.9 * (np.arange(classes) == 1) + 0.1 / classes, log_softmax(wide(logits))
    assert_close((loss, dlogits), (-target @ log_p, np.exp(log_p) - target))


@pytest.mark.parametrize(("ignore_index", "classes"), [(-100, 200), (7, 200), (2, 6)])
def test_ignored_and_invalid_labels(exact_backend, ignore_index, classes):
    logits, labels = normal(6, classes), np.array([ignore_index, -101, -1, classes, 2**32 + 3, 5])
    logits[0] = np.nan
    loss, dlogits = with_gradient(exact_backend, logits, labels, ignore_index=ignore_index)
    for result in np.asarray(loss), np.asarray(dlogits):
        assert not result[0].any()
        assert np.isnan(result[1:5]).all()
        assert np.isfinite(result[5]).all()


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.uint32])
def test_labels_of_any_integer_type(dtype):
    logits, labels = normal(2, 300), np.array([100, 127])
    actual = jaxlstm.cross_entropy(logits, jnp.asarray(labels, dtype), ignore_index=-156)
    assert_equal(actual, jaxlstm.cross_entropy(logits, labels))


def test_empty():
    assert jaxlstm.cross_entropy(normal(0, 3), np.zeros(0, int)).shape == (0,)
    assert np.isnan(jaxlstm.cross_entropy(normal(2, 0), np.zeros(2, int))).all()
    assert jaxlstm.linear_cross_entropy(normal(0, 3), normal(3, 4), np.zeros(0, int)).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": np.zeros(2)}, "`labels` must be integer"),
        ({"labels": np.zeros(3, int)}, r"`labels` must have shape \(2,\).*`logits`"),
        ({"label_smoothing": 1.5}, "`label_smoothing`"),
        ({"ignore_index": 0.5}, "`ignore_index`"),
        ({"implementation": "onednn"}, "'onednn'` cannot run"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxlstm.cross_entropy(**{"logits": normal(2, 3), "labels": np.zeros(2, int)} | options)


@pytest.mark.parametrize(
    ("batch", "chunk_size", "dtype"),
    [((3, 4), 5, jnp.float32), ((13,), 4, jnp.bfloat16), ((), 9, jnp.float32)],
)
def test_linear(exact_backend, batch, chunk_size, dtype):
    x, kernel, bias = (normal(*shape).astype(dtype) for shape in ((*batch, 6), (6, 19), (19,)))
    labels, options = RNG.integers(0, 4, batch), {"ignore_index": 0, "label_smoothing": 0.2}

    def fused(x, kernel, bias):
        chunks = {"chunk_size": chunk_size, "implementation": exact_backend.name}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options, **chunks)

    def unfused(x, kernel, bias):
        logits = x @ kernel + jnp.broadcast_to(bias, (*batch, 19))
        return jaxlstm.cross_entropy(logits, labels, **options, implementation="xla")

    dloss = normal(*batch)
    expected, expected_back = jax.vjp(unfused, *(a.astype(np.float32) for a in (x, kernel, bias)))
    x[labels == 0] = np.nan
    actual, pull_back = jax.vjp(fused, x, kernel, bias)
    assert_close(actual, expected)
    assert_close(pull_back(dloss), expected_back(dloss), dtype)


def test_linear_holds_under_a_quarter_of_the_logits():
    def total(x, kernel, bias, labels):
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias).sum()

    args = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((4096, 256), (256, 33278), (33278,))]
    lowered = jax.jit(jax.value_and_grad(total, (0, 1, 2))).lower(*args, np.zeros(4096, np.int32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4096 * 33278 * 4 / 4


X, LABELS = normal(2, 3, 5), RNG.integers(0, 7, (2, 3))


def test_output_layers():
    layer = jaxlstm.nnx.SoftmaxOutput(5, 7, bias_init=nn.initializers.normal(1), rngs=nnx.Rngs(0))
    params = nnx.to_pure_dict(nnx.state(layer))
    module = jaxlstm.linen.SoftmaxOutput(7)
    for tree in params, module.init(jax.random.key(0), X)["params"]:
        assert jax.tree.map(np.shape, tree) == {"kernel": (5, 7), "bias": (7,)}
    log_p = log_softmax(wide(X) @ wide(params["kernel"]) + wide(params["bias"]))
    loss = -np.take_along_axis(log_p, LABELS[..., None], -1)[..., 0]
    for bound in layer, module.bind({"params": params}):
        assert_close((bound(X), bound.loss(X, LABELS)), (log_p, loss))
        assert not bound.loss(X, LABELS, ignore_index=LABELS[0, 0])[0, 0]
        with pytest.raises(ValueError, match="`x` must have size 5"):
            bound(X[..., :4])


def test_tied_output_layers():
    class Linen(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(7, 5, name="embed")
            output = jaxlstm.linen.SoftmaxOutput(7, embedding=embed, use_bias=False)
            return output.loss(embed(tokens), LABELS).sum()

    class NNX(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 5, rngs=rngs)
            self.out = jaxlstm.nnx.SoftmaxOutput(
                5, 7, embedding=self.embed, use_bias=False, rngs=rngs
            )

    model, tokens = NNX(nnx.Rngs(0)), jnp.asarray(LABELS[::-1])
    table = model.embed.embedding[...]
    expected = jax.grad(lambda t: jaxlstm.cross_entropy(t[tokens] @ t.T, LABELS).sum())(table)
    assert_close(nnx.grad(lambda m: m.out.loss(m.embed(tokens), LABELS).sum())(model), [expected])
    variables = {"params": {"embed": {"embedding": table}}}
    assert jax.tree.structure(Linen().init(jax.random.key(0), tokens)) == jax.tree.structure(
        variables
    )
    assert_close(jax.grad(Linen().apply)(variables, tokens), [expected])
    with pytest.raises(ValueError, match=r"`embedding` must have shape \(8, 5\)"):
        jaxlstm.nnx.SoftmaxOutput(5, 8, embedding=model.embed, rngs=nnx.Rngs(0))
