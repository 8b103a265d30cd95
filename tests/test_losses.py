"""Every option of the three cross-entropies, against PyTorch in float64 and against Optax."""

import re
from functools import partial

import backends
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from backends import sample
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close, assert_equal, wide
from test_transforms import on_mesh

import jaxlstm

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
SIMD = ["simd-avx512", "simd-avx2", "simd-baseline"]
CPU = ["xla", *SIMD]
SOME = sample(CPU, "xla", "simd-avx2")


def on(*labels):
    return pytest.mark.parametrize("backend", labels, indirect=True)


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def draw_options(names, rows, classes):
    """The options that `names` lists, for labels of shape `rows`."""
    rng = np.random.default_rng(1)
    values = {
        "mean": {"reduction": "mean"},
        "sum": {"reduction": "sum"},
        "weights": {"class_weights": rng.uniform(0.2, 3, classes).astype(F32)},
        "where": {"where": np.arange(np.prod(rows, dtype=int)).reshape(rows) % 4 != 1},
        "smooth": {"label_smoothing": 0.2},
        "z": {"z_loss": 0.03},
    }
    return {key: value for name in names.split() for key, value in values[name].items()}


def in_pytorch(logits_of, arrays, labels, dloss, options):
    """The loss and its gradients. Soft targets are the last of `arrays`, and have no `labels`."""
    leaves = [torch.tensor(wide(array), requires_grad=True) for array in arrays]
    logits = logits_of(*leaves).movedim(options.get("axis", -1), -1)
    is_kept = torch.tensor(options.get("where", np.ones(logits.shape[:-1], bool)))
    soft = labels is None
    targets = leaves[-1].movedim(options.get("axis", -1), -1) if soft else torch.tensor(labels)
    weights = torch.tensor(wide(options.get("class_weights", np.ones(logits.shape[-1]))))
    logits, targets, reduction = logits[is_kept], targets[is_kept], options.get("reduction", "none")
    loss = torch.nn.functional.cross_entropy(
        logits,
        targets,
        weights,
        reduction=reduction,
        label_smoothing=options.get("label_smoothing", 0),
    )
    z = options.get("z_loss", 0) * logits.logsumexp(-1) ** 2
    if reduction == "none":
        loss = torch.zeros(is_kept.shape, dtype=z.dtype).masked_scatter(is_kept, loss + z)
    else:
        count = len(logits) if soft else weights[targets].sum()
        loss = loss + z.sum() / (count if reduction == "mean" else 1)
    gradients = torch.autograd.grad(loss, leaves, torch.tensor(wide(dloss)))
    return loss.detach().numpy(), [gradient.numpy() for gradient in gradients]


def check(backend, function, logits_of, arrays, labels, options):
    """Compares `function(*arrays, **options)` with PyTorch, and returns the targets that ran."""
    dloss = normal(*jax.eval_shape(lambda: function(*arrays, **options)).shape) + F32(1.5)
    loss, gradients = in_pytorch(logits_of, arrays, labels, dloss, options)
    arrays = list(arrays)
    if "where" in options:  # what is ignored may hold anything
        is_kept = np.expand_dims(options["where"], options.get("axis", -1))
        arrays[0] = np.where(is_kept, arrays[0], np.nan).astype(arrays[0].dtype)

    def program(dloss, first, *rest):
        def loss_of(first, *rest):
            return function(first * 0.5, *rest, **options, implementation=backend.name)

        loss, pull_back = jax.vjp(loss_of, first, *rest)
        return loss, pull_back(dloss)

    arguments = dloss, (arrays[0] * 2).astype(arrays[0].dtype), *arrays[1:]
    lowered = jax.jit(program).lower(*arguments)
    targets = backends.targets(text := lowered.as_text())
    assert {target.split("_")[0] for target in targets} == {backend.name} - {"xla"}
    if text not in backends.compiled_programs:
        backends.compiled_programs[text] = lowered.compile()
    actual, found = backends.compiled_programs[text](*arguments)
    assert_close(actual, loss)
    gradients[0] = gradients[0] / 2
    for array, one, expected in zip(arrays, found, gradients, strict=True):
        assert one.dtype == array.dtype
        assert_close(one, expected, arrays[0].dtype)
    return targets, text


# The shape, the axis, the type and the options. They reach wide rows, narrow ones and columns.
ROW_CASES = [
    ((3, 7, 37), -1, F32, "mean weights where z"),
    ((83, 6), 1, BF16, "sum where z smooth"),
    ((2, 11, 531), 1, F32, "weights where z"),
    ((140, 3, 7), 0, F16, "mean smooth z"),
]
DENSE_CASES = [
    ((5, 301), -1, BF16, "mean weights smooth where z"),
    ((70, 5), -1, F32, "weights smooth where"),
    ((2, 9, 19), 1, F32, "sum weights smooth"),
]


def check_labels(backend, shape, axis, dtype, names):
    rows = tuple(np.delete(shape, axis))
    options = draw_options(names, rows, shape[axis]) | {"axis": axis}
    labels = np.random.default_rng(0).integers(0, shape[axis], rows)
    spoiled = np.where(options.get("where", True), labels, -7)

    def loss(logits, **options):
        return jaxlstm.cross_entropy(logits, spoiled, **options)

    check(backend, loss, lambda x: x, [3 * normal(*shape, dtype=dtype)], labels, options)


@on(*sample([*CPU, "cuda-planned"], "xla", "simd-avx512", "cuda-planned"))
@pytest.mark.parametrize("case", ROW_CASES, ids=str)
def test_labels(backend, case):
    check_labels(backend, *case)


@on(*SOME)
@pytest.mark.parametrize("case", sample(DENSE_CASES, DENSE_CASES[0]), ids=str)
def test_smoothing_with_class_weights(backend, case):
    check_labels(backend, *case)


@on(*SOME)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "names"),
    [
        ((3, 2100), -1, F16, "where z"),
        ((67, 9), -1, F32, "z"),
        ((3, 5, 21), 1, BF16, "mean where"),
        *sample(DENSE_CASES, DENSE_CASES[0]),
    ],
    ids=str,
)
def test_soft_targets(backend, shape, axis, dtype, names):
    options = draw_options(names, tuple(np.delete(shape, axis)), shape[axis]) | {"axis": axis}
    targets = np.random.default_rng(0).random(shape).astype(dtype)  # which do not sum to 1
    arrays = [3 * normal(*shape, dtype=dtype), targets]
    check(backend, jaxlstm.soft_cross_entropy, lambda x, _: x, arrays, None, options)


@on("xla", "simd")
def test_soft_targets_match_optax_on_masked_logits(backend):
    logits = np.where(np.arange(40)[None] % 3 == 0, -np.inf, normal(4, 40)).astype(F32)
    targets = jax.nn.softmax(2 * logits)

    def both(loss, **options):
        return jax.value_and_grad(lambda x: loss(x, targets, **options).sum())

    actual = both(jaxlstm.soft_cross_entropy, implementation=backend.name)
    expected = both(optax.safe_softmax_cross_entropy)(logits)
    assert_close(backend.run(actual, logits, loops=False), expected)


def check_linear(backend, rows, inputs, classes, dtype, names, **options):
    options |= draw_options(names, rows, classes)
    transposed = options.get("transposed", False)
    kernel = (normal(inputs, classes) * 2 / inputs**0.5).astype(dtype)
    arrays = [normal(*rows, inputs, dtype=dtype), kernel.T if transposed else kernel]
    labels = np.random.default_rng(0).integers(0, classes, rows)

    def loss(x, kernel, bias, **options):
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options)

    def logits_of(x, kernel, bias):
        logits, cap = x @ (kernel.T if transposed else kernel) + bias, options.get("soft_cap")
        return logits if cap is None else cap * (logits / cap).tanh()

    return check(backend, loss, logits_of, [*arrays, normal(classes, dtype=dtype)], labels, options)


# They take several tiles, chunks and blocks of depth, and both divisions among threads.
LINEAR_CASES = {
    "one row": ((), 3, 5, F32, "sum", {}),
    "tiles": ((3, 23), 37, 1301, F32, "mean where weights smooth z", {}),
    "chunks": ((1201,), 67, 1031, BF16, "mean where", {"transposed": True}),
    "by row": ((1100,), 33, 29, F16, "sum weights z", {"transposed": True}),
    "deep": ((41,), 531, 277, F32, "mean", {"transposed": True, "chunk_size": 9}),
    "kept logits": ((5, 31), 45, 791, BF16, "where smooth z", {}),
    "logits formed again": ((603,), 19, 531, F32, "where weights", {"chunk_size": 250}),
    "capped": ((3, 23), 37, 531, F32, "mean where weights smooth z", {"soft_cap": 1.5}),
    "capped, kept logits": ((21,), 45, 277, BF16, "sum where", {"soft_cap": 3}),
    "capped, formed again": ((70,), 9, 29, F32, "smooth", {"soft_cap": 30.0, "chunk_size": 25}),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    sample(
        [(label, name) for name in LINEAR_CASES for label in (*CPU, "simd")],
        *(("simd", name) for name in LINEAR_CASES),  # with bfloat16 products, if the CPU has them
        *(("simd-avx2", name) for name in ("chunks", "by row")),
        ("simd-baseline", "tiles"),
        *(("xla", name) for name in ("deep", "kept logits", "logits formed again", "capped")),
    ),
    indirect=["backend"],
)
def test_linear(backend, name):
    *case, options = LINEAR_CASES[name]
    targets, text = check_linear(backend, *case, **options)
    rows, inputs, *_, names = case
    saves_gradients = ("mean" in names or "sum" in names) and np.prod(rows) > inputs
    forms_logits_again = "chunk_size" in options and not saves_gradients
    if backend.name == "simd":
        second = [] if saves_gradients else ["forward" if forms_logits_again else "backward"]
        expected = [f"simd_linear_cross_entropy_{kind}" for kind in [*second, "forward"]]
        assert sorted(targets) == expected
    products = 0 if backend.name == "simd" else 3 + forms_logits_again
    assert text.count("stablehlo.dot_general") == products


@on("cuda-planned")
@pytest.mark.parametrize("names", ["mean where weights z", "smooth z"])
def test_linear_on_cuda(backend, names):
    check_linear(backend, (13,), 6, 19, F32, names, chunk_size=5, transposed=True, soft_cap=2.0)


@on(*SOME)
def test_linear_with_confident_masked_and_invalid_rows(backend):
    def run(bias, labels):
        def total(x, bias):
            options = {"reduction": "sum", "implementation": backend.name}
            return jaxlstm.linear_cross_entropy(x, jnp.ones((2, 900)), labels, bias, **options)

        return jax.value_and_grad(total, (0, 1))(jnp.zeros((1, 2)), bias)

    bias = np.full(900, -np.inf, F32)  # so that whole tiles are masked
    bias[[300, 899]] = -30, 0
    loss, (_, dbias) = run(bias, np.array([899]))
    np.testing.assert_allclose([loss, dbias[300], -dbias[899]], np.exp(-30), rtol=1e-5)
    assert np.count_nonzero(dbias) == 2
    assert run(bias, np.array([0]))[0] == np.inf
    assert all(np.isnan(a).all() for a in jax.tree.leaves(run(bias, np.array([900]))))


X, KERNEL, LABELS = normal(4, 6, 5), normal(5, 33), np.arange(24).reshape(4, 6) * 5 % 33
WEIGHTS = np.linspace(0.5, 2, 33, dtype=F32)


@on("xla", "simd")
def test_the_mean_of_no_rows_is_zero(backend):
    options = {"reduction": "mean", "where": LABELS < 0, "implementation": backend.name}

    def total(x, kernel):
        fused = jaxlstm.linear_cross_entropy(x, kernel, LABELS, class_weights=WEIGHTS, **options)
        soft = jaxlstm.soft_cross_entropy(x, x, **options)
        return fused + soft + jaxlstm.cross_entropy(x, LABELS, **options)

    found = backend.run(jax.value_and_grad(total, (0, 1)), X * np.nan, KERNEL)
    assert not any(np.any(array) for array in jax.tree.leaves(found))
    assert jaxlstm.cross_entropy(X[:0], LABELS[:0], reduction="mean") == 0


def ours(name, smoothing=0.0, fused=True, soft_cap=None):
    def loss(kernel, weights, x, labels):
        options = {"reduction": "mean", "class_weights": weights, "z_loss": 0.1}
        options |= {"label_smoothing": smoothing, "implementation": name}
        if fused:
            options["soft_cap"] = soft_cap
            return jaxlstm.linear_cross_entropy(jnp.tanh(x), kernel, labels, **options)
        return jaxlstm.cross_entropy(jnp.tanh(x) @ kernel, labels, **options)

    return loss


def by_hand(smoothing=0.0, soft_cap=None):
    def loss(kernel, weights, x, labels):
        logits, one_hot = jnp.tanh(x) @ kernel, jax.nn.one_hot(labels, 33)
        logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
        weights = jnp.broadcast_to(weights, logits.shape)
        targets = optax.smooth_labels(one_hot, smoothing) * weights
        losses = optax.softmax_cross_entropy(logits, targets)
        return (losses + 0.1 * jax.nn.logsumexp(logits, -1) ** 2).sum() / (one_hot * weights).sum()

    return loss


def squares(function):
    return lambda *args: sum((a**2).sum() for a in jax.tree.leaves(function(*args)))


def models(kernel):
    return jnp.stack([kernel, kernel[::-1], -kernel])


BY_ROW, BY_MODEL = (None, None, 0, 0), (0, None, None, None)
TRANSFORMS = {
    "class weights": lambda f: jax.grad(f, (0, 1, 2)),
    "grad of vmap": lambda f: jax.grad(squares(jax.vmap(f, BY_ROW)), (0, 2)),
    "vmap of grad": lambda f: jax.vmap(jax.value_and_grad(f, (0, 2)), BY_ROW),
    "models": lambda f: jax.grad(
        lambda k, *rest: squares(jax.vmap(f, BY_MODEL))(models(k), *rest), (0, 2)
    ),
    "jacrev of vmap": lambda f: jax.jacrev(jax.vmap(f, BY_ROW), (0, 2)),
    "jvp": lambda f: lambda *a: jax.jvp(lambda *moving: f(*moving, a[3]), a[:3], a[:3]),
    "grad of grad": lambda f: jax.grad(squares(jax.grad(f, (0, 1))), (0, 1, 2)),
    "remat": lambda f: jax.value_and_grad(jax.checkpoint(f), (0, 2)),
}
TRANSFORM_CASES = [
    (label, name, smoothing, fused)
    for name in TRANSFORMS
    for label in ("simd", "xla")
    for smoothing in (0.0, 0.2)
    for fused in (True, False)
]


@pytest.mark.parametrize(
    ("backend", "name", "smoothing", "fused"),
    sample(
        TRANSFORM_CASES,
        *(("simd", name, 0.0, True) for name in list(TRANSFORMS)[:4]),
        ("simd", "jvp", 0.0, True),
        ("xla", "class weights", 0.2, False),
    ),
    indirect=["backend"],
)
def test_transform(backend, name, smoothing, fused):
    args = KERNEL, WEIGHTS, X, LABELS
    actual = jax.jit(TRANSFORMS[name](ours(backend.name, smoothing, fused)))(*args)
    assert_close(actual, jax.jit(TRANSFORMS[name](by_hand(smoothing)))(*args))


@on("simd", "xla")
@pytest.mark.parametrize("name", sample(TRANSFORMS, "class weights", "jvp", "grad of grad"))
def test_transform_with_a_soft_cap(backend, name):
    args = KERNEL, WEIGHTS, X, LABELS
    actual = jax.jit(TRANSFORMS[name](ours(backend.name, 0.2, soft_cap=2.0)))(*args)
    assert_close(actual, jax.jit(TRANSFORMS[name](by_hand(0.2, soft_cap=2.0)))(*args))


@on(*SOME)
def test_logits_at_the_cap_have_no_gradient(backend):
    def total(bias):
        options = {"soft_cap": 30.0, "reduction": "sum", "implementation": backend.name}
        return jaxlstm.linear_cross_entropy(X[0], 0 * KERNEL[:, :4], LABELS[0] % 2, bias, **options)

    loss, dbias = jax.value_and_grad(total)(np.array([-np.inf, 1e30, np.inf, 600], F32))
    assert_close(loss, 6 * np.log(3) + 60 * np.sum(LABELS[0] % 2 == 0))
    assert not dbias.any()


@pytest.mark.parametrize("soft_cap", [0, -1.0, np.inf, np.nan, 1e30, True, "30", jnp.ones(2)])
def test_a_bad_soft_cap(soft_cap):
    with pytest.raises(ValueError, match="`soft_cap` must be None or a number from"):
        jaxlstm.linear_cross_entropy(X, KERNEL, LABELS, soft_cap=soft_cap)
    with pytest.raises(ValueError, match="`soft_cap` must be"):
        jaxlstm.nnx.SoftmaxOutput(5, 33, soft_cap=soft_cap, rngs=nnx.Rngs(0))


def test_a_layer_s_soft_cap_is_in_its_call_and_its_loss():
    layer = jaxlstm.nnx.SoftmaxOutput(5, 33, soft_cap=0.5, rngs=nnx.Rngs(0))
    module = jaxlstm.linen.SoftmaxOutput(33, soft_cap=0.5)
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}
    in_int8 = jaxlstm.nnx.quantize(layer), module.bind(jaxlstm.linen.quantize(module, variables, X))
    scales = abs(X).max(-1, keepdims=True) / 127
    rounded = np.round(X / scales) * scales @ wide(in_int8[0].kernel.get_value().dequantize())
    exact = wide(X) @ wide(layer.kernel[...])
    for layers, logits in ((layer, module.bind(variables)), exact), (in_int8, rounded):
        log_p, plain = (
            torch.tensor(a).log_softmax(-1).numpy() for a in (np.tanh(2 * logits) / 2, logits)
        )
        loss, uncapped = (
            -np.take_along_axis(a, LABELS[..., None], -1)[..., 0] for a in (log_p, plain)
        )
        for bound in layers:
            assert_close((bound(X), bound.loss(X, LABELS, chunk_size=7)), (log_p, loss))
            assert_close(bound.loss(X, LABELS, soft_cap=None), uncapped)


# For each of two nested maps, of 3 and of 5 examples, the operands that it maps.
MAPPINGS = {
    "bias": ("x labels", "x labels bias"),
    "class weights": ("x labels weights", "x labels where"),
    "each along its own axis": ("x bias", "x weights where"),
    "within models": ("kernel bias", "x bias labels"),
    "one product": ("bias weights", "x labels where"),
    "labels alone": ("kernel", "labels where"),
}


@pytest.mark.parametrize(
    ("backend", "name", "sizes", "wanted"),
    [
        ("simd", "bias", (7, 531, 16), "x kernel bias"),  # chunks end within groups
        ("simd", "bias", (100, 29, None), "bias"),  # threads divide the rows
        ("simd", "class weights", (1, 300, None), "x kernel bias"),
        ("simd", "each along its own axis", (4, 33, None), "kernel bias"),
        ("simd", "within models", (6, 33, None), "x kernel bias"),
        ("simd", "one product", (3, 33, 8), "x kernel bias"),
        ("xla", "each along its own axis", (7, 33, 40), "x kernel bias weights"),
        ("auto", "one product", (6, 33, None), "x kernel bias"),
        ("auto", "labels alone", (6, 33, 11), "x kernel bias"),
    ],
    indirect=["backend"],
)
@pytest.mark.every_combination
def test_any_operand_may_be_mapped(backend, name, sizes, wanted):
    (rows, classes, chunk_size), rng = sizes, np.random.default_rng(0)
    maps = [names.split() for names in MAPPINGS[name]]

    def shape(operand, *rest):
        return *(size for size, names in zip((3, 5), maps, strict=True) if operand in names), *rest

    given = {
        "x": normal(*shape("x", rows, 40)),
        "kernel": normal(*shape("kernel", 40, classes)) / F32(4),
        "bias": normal(*shape("bias", classes)),
        "weights": rng.uniform(0.2, 3, shape("weights", classes)).astype(F32),
        "labels": rng.integers(0, classes, shape("labels", rows)),
        "where": rng.random(shape("where", rows)) < 0.8,
    }

    def fused(x, kernel, bias, weights, labels, where):
        options = {"class_weights": weights, "where": where, "label_smoothing": 0.1, "soft_cap": 4}
        options |= {"reduction": "sum", "chunk_size": chunk_size, "implementation": backend.name}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, bias, **options)

    def unfused(x, kernel, bias, weights, labels, where):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, classes), 0.1) * weights[None]
        losses = optax.softmax_cross_entropy(4 * jnp.tanh((x @ kernel + bias[None]) / 4), targets)
        return losses.sum(where=where)

    def gradient(loss):
        def total(some):
            function = lambda operands: loss(**operands)  # noqa: E731
            for names in maps[::-1]:
                function = jax.vmap(function, ({n: 0 if n in names else None for n in given},))
            return (function(given | some) * abs(normal(3, 5))).sum()

        return jax.jit(jax.value_and_grad(total))

    some = {operand: given[operand] for operand in wanted.split()}
    lowered = gradient(fused).lower(some)
    assert_close(lowered.compile()(some), gradient(unfused)(some))
    # `auto` leaves these products to XLA, which forms one for the examples that share it.
    targets = backends.targets(text := lowered.as_text())
    assert any("linear" in target for target in targets) == (backend.name == "simd")
    assert bool(targets) == (backend.name != "xla")
    if "kernel" not in maps[0]:  # so no example may get a kernel, or a gradient, of its own
        assert not re.search(rf"[35]x(40x{classes}|{classes}x40)xf32", text)


def with_each_label(loss):
    """The losses of several examples that share their logits, and a total that weighs them."""

    def total(logits, weights, labels):
        losses = jax.vmap(loss, (None, None, 0))(logits, weights, labels)
        return (losses * abs(normal(*losses.shape))).sum()

    return total


@pytest.mark.parametrize("name", ["gradients", "grad of grad", "jvp", "sharded"])
def test_examples_that_share_their_logits(name):
    def ours(logits, weights, labels):
        options = {"class_weights": weights, "z_loss": 0.1, "ignore_index": 5}
        return jaxlstm.cross_entropy(logits * 3, labels, **options)

    def peer(logits, weights, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits * 3, labels)
        losses = losses * (jax.nn.one_hot(labels, 33) @ weights)
        return jnp.where(labels == 5, 0, losses + 0.1 * jax.nn.logsumexp(logits * 3, -1) ** 2)

    transform = {
        "grad of grad": lambda f: jax.grad(squares(jax.grad(f))),
        "jvp": lambda f: lambda *a: jax.jvp(lambda *moving: f(*moving, a[2]), a[:2], a[:2]),
    }.get(name, lambda f: jax.value_and_grad(f, (0, 1)))
    logits = normal(6, 33)
    labels = np.stack([*LABELS[:3], logits.argmax(-1)])
    args, function = (logits, WEIGHTS, labels), transform(with_each_label(ours))
    if name == "sharded":
        actual, text = on_mesh(AxisType.Explicit, function, args, (P(), P(), P("d")))
    else:
        compiled = jax.jit(function).lower(*args).compile()
        actual, text = compiled(*args), compiled.as_text()
        assert "f32[4,6,33]" not in text  # no example has logits of its own
    assert_close(actual, jax.jit(transform(with_each_label(peer)))(*args))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "maps", "options"),
    [
        # Each map, from the outermost, says what differs between its examples.
        ((7, 37), -1, F32, ["labels where"], "smooth z"),
        ((3, 9, 19), 1, BF16, ["labels", "logits where"], "weights"),
        ((7, 37), -1, F32, ["labels where"], "weights smooth"),
        ((7, 37), -1, F32, ["targets where"], "z"),
        ((7, 37), -1, F32, ["logits", "logits targets", "logits"], ""),
        ((7, 5), -1, F32, ["logits targets", "logits where"], ""),
        ((2, 9, 19), 1, F32, ["logits", "targets"], ""),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
@on(*sample(SIMD, "simd-avx2"))
@pytest.mark.every_combination
def test_examples_share_logits_or_targets(backend, order, shape, axis, dtype, maps, options):
    rng, rows, classes = np.random.default_rng(0), tuple(np.delete(shape, axis)), shape[axis]
    options, is_soft = draw_options(options, rows, classes), "labels" not in maps[0]
    maps = [names.split() for names in maps]

    def mapped(name, *rest):
        return *(2 + i for i, names in enumerate(maps) if name in names), *rest

    given = {"logits": 4 * normal(*mapped("logits", *shape), dtype=dtype)}
    given["where"] = rng.random(mapped("where", *rows)) < 0.8
    if is_soft:
        given["targets"] = rng.random(mapped("targets", *shape), F32)
    else:  # half of the labels are the likeliest class
        labels = rng.integers(0, classes, mapped("labels", *rows))
        likeliest = wide(given["logits"]).reshape(-1, *shape)[0].argmax(axis)
        given["labels"] = np.where(labels % 2, labels, likeliest)

    def ours(**operands):
        function = jaxlstm.soft_cross_entropy if is_soft else jaxlstm.cross_entropy
        return function(**operands, **options, axis=axis, implementation=backend.name)

    def peer(logits, where, targets=None, labels=None):
        logits = jnp.moveaxis(logits.astype(F32), axis, -1)
        targets = jnp.moveaxis(targets, axis, -1) if is_soft else jax.nn.one_hot(labels, classes)
        targets = optax.smooth_labels(targets, options.get("label_smoothing", 0))
        targets *= np.broadcast_to(options.get("class_weights", np.float32(1)), targets.shape)
        z_loss = options.get("z_loss", 0) * jax.nn.logsumexp(logits, -1) ** 2
        return jnp.where(where, optax.softmax_cross_entropy(logits, targets) + z_loss, 0)

    def over_examples(function):
        for names in maps[::-1]:
            function = jax.vmap(function, ({n: 0 if n in names else None for n in given},))
        return function

    def with_gradient(function):
        def total(floats, operands):
            return (function(operands | floats) ** 2).sum()

        return lambda operands: jax.value_and_grad(total)(
            {name: operands[name] for name in ("logits", "targets") if name in given}, operands
        )

    def program(loss):
        inner, outer = (over_examples, with_gradient)[:: 1 if order == "grad of vmap" else -1]
        return jax.jit(outer(inner(lambda operands: loss(**operands))))

    lowered = program(ours).lower(given)
    assert "simd_cross_entropy_forward" in backends.targets(lowered.as_text())
    assert_close(lowered.compile()(given), program(peer)(given), dtype)


@pytest.mark.parametrize("implementation", ["auto", "simd"])
def test_shared_logits_that_are_confident_ignored_or_invalid(implementation):
    logits = np.array([[0, -30, -np.inf], [np.nan] * 3, [1, 2, 3]], F32)
    labels = np.array([[0, -1, 3], [0, -1, 1]])

    def losses(logits):
        options = {"ignore_index": -1, "implementation": implementation}
        return jax.vmap(lambda labels: jaxlstm.cross_entropy(logits, labels, **options))(labels)

    found, pull_back = jax.vjp(jax.jit(losses), logits)
    (gradient,), tiny = pull_back(np.ones((2, 3), F32)), np.exp(-30)
    np.testing.assert_allclose(found, [[tiny, 0, np.nan], [tiny, 0, 1.407606]], rtol=1e-5)
    np.testing.assert_allclose(gradient, [[-2 * tiny, 2 * tiny, 0], [0] * 3, [np.nan] * 3], 1e-5)


@pytest.mark.parametrize("implementation", ["xla", "simd"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy", "linear", "tanh"])
@pytest.mark.every_combination
def test_a_derivative_of_a_scan_that_was_already_differentiated(name, implementation):
    """The first derivative, in another argument, drops every `custom_jvp` rule from the scan."""
    kernel, labels = normal(7, 7), np.arange(4)
    loss = optax.softmax_cross_entropy_with_integer_labels
    ours, peer = {
        "softmax": (jaxlstm.softmax, jax.nn.softmax),
        "log_softmax": (jaxlstm.log_softmax, jax.nn.log_softmax),
        "cross_entropy": (partial(jaxlstm.cross_entropy, labels=labels), lambda x: loss(x, labels)),
        "linear": (
            partial(jaxlstm.linear_cross_entropy, kernel=kernel, labels=labels),
            lambda x: loss(x @ kernel, labels),
        ),
        "tanh": (jaxlstm.vecmath.tanh, jnp.tanh),
    }[name]

    def mixed_derivative(function):
        def total(weight, xs):
            def step(total, x):
                return total + weight * jnp.sin(function(x)).sum(), None

            return jax.lax.scan(step, F32(0), xs)[0]

        return jax.jit(jax.grad(jax.grad(total), 1))(F32(1), normal(3, 4, 7))

    found = mixed_derivative(partial(ours, implementation=implementation))
    assert_close(found, mixed_derivative(peer))


def test_shared_logits_under_three_maps():
    x, labels = normal(2, 3, 4, 40), np.arange(20).reshape(5, 4)

    def gradients(loss):
        def of_one(x):
            logits = 2 * x
            return jax.vmap(lambda labels: loss(logits, labels))(labels)

        return jax.jit(jax.vmap(jax.grad(lambda x: jax.vmap(of_one)(x).sum())))(x)

    expected = gradients(optax.softmax_cross_entropy_with_integer_labels)
    assert_close(gradients(jaxlstm.cross_entropy), expected)


def test_no_examples_share_the_logits():
    x, labels = normal(4, 40), np.zeros((0, 4), np.int32)
    assert jax.vmap(jaxlstm.cross_entropy, (None, 0))(x, labels).shape == (0, 4)
    mapped = jax.vmap(jaxlstm.linear_cross_entropy, (None, None, 0))
    assert mapped(x, normal(40, 7), labels).shape == (0, 4)


@pytest.mark.parametrize("wanted", ["class weights", "a kernel for each row"])
def test_confident_rows_whose_passes_use_different_products(wanted):
    """One pass is the fused kernel and the other is not. Each label leads by so much that the
    gradient is 0, but the two products differ by more than 1 in the last places of its logit."""
    x, kernel, weights = 1e7 * normal(16, 600), normal(600, 100), np.ones(100, F32)
    labels = (wide(x) @ wide(kernel)).argmax(-1)

    def total(x, kernel, weights, labels):
        options = {"class_weights": weights, "chunk_size": 8}
        return jaxlstm.linear_cross_entropy(x, kernel, labels, **options).sum()

    if wanted == "class weights":
        function = jax.value_and_grad(total, (0, 2))
    else:
        kernel, mapped = np.stack([kernel] * 16), jax.vmap(total, (0, 0, None, 0))
        function = jax.value_and_grad(lambda *args: mapped(*args).sum(), (0, 1))
    lowered = jax.jit(function).lower(x, kernel, weights, labels)
    found = backends.targets(lowered.as_text())
    assert {"simd_linear_cross_entropy_forward", "simd_cross_entropy_forward"} <= set(found)
    for result in jax.tree.leaves(lowered.compile()(x, kernel, weights, labels)):
        np.testing.assert_array_equal(result, 0)


@on(*sample(["simd", "xla"], "simd"))
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("fused", sample([True, False], True))
def test_sharded_mean(backend, kind, fused):
    args, specs = (KERNEL, WEIGHTS, X, LABELS), (P(), P(), P("d"), P("d"))
    function = jax.value_and_grad(ours(backend.name, fused=fused), (0, 2))
    actual, text = on_mesh(kind, function, args, specs)
    assert_close(actual, jax.jit(jax.value_and_grad(by_hand(), (0, 2)))(*args))
    assert "all-gather" not in text
    assert bool(backends.targets(text)) == (backend.name == "simd")


@on("simd", "xla")
@pytest.mark.parametrize("fused", [True, False])
def test_a_weighted_mean_for_each_example_of_an_explicit_mesh(backend, fused):
    """Inside `vmap`, which maps the only sharded axis, no array looks sharded. The class weights
    were never put on the mesh."""

    def for_each(loss):
        mapped = jax.vmap(jax.value_and_grad(loss, (1, 2)), BY_ROW)
        return lambda kernel, x, labels: mapped(kernel, WEIGHTS, x, labels)

    args, specs = (KERNEL, X, LABELS), (P(), P("d"), P("d"))
    actual, text = on_mesh(AxisType.Explicit, for_each(ours(backend.name, 0, fused)), args, specs)
    assert_close(actual, jax.jit(for_each(by_hand()))(*args))
    assert "all-gather" not in text


def test_a_weighted_mean_where_shard_map_leaves_an_explicit_axis():
    def on_each_half(loss):
        specs = {"in_specs": (P(), P(), P("d"), P("d")), "out_specs": P("d"), "axis_names": {"d"}}
        return jax.shard_map(lambda *args: loss(*args)[None], **specs)

    args, specs = (KERNEL, WEIGHTS, X, LABELS), (P(), P(), P("d", "e"), P("d", "e"))
    actual, _ = on_mesh(AxisType.Explicit, on_each_half(ours("xla", fused=False)), args, specs)
    halves = (array.reshape(2, 2, *array.shape[1:]) for array in (X, LABELS))
    assert_close(actual, jax.jit(jax.vmap(by_hand(), BY_ROW))(KERNEL, WEIGHTS, *halves))


@on("simd", "xla")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_forward_mode_leaves_out_an_ignored_row_s_tangent(backend, reduction):
    is_kept = LABELS % 4 != 1

    def fused(x, kernel):
        options = {"where": is_kept, "reduction": reduction, "implementation": backend.name}
        return jaxlstm.linear_cross_entropy(jnp.tanh(x), kernel, LABELS, **options)

    def unfused(x, kernel):
        logits = jnp.tanh(x) @ kernel
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[is_kept])
        return getattr(losses, reduction)()

    def along_itself(loss):
        return lambda *args: jax.jvp(loss, args, args)

    spoiled = np.where(is_kept[..., None], X, F32(np.nan))
    actual = backend.run(along_itself(fused), spoiled, KERNEL)
    assert_close(actual, jax.jit(along_itself(unfused))(X[is_kept], KERNEL))


@on("simd", "xla")
@pytest.mark.parametrize("fused", [True, False])
def test_export_with_any_number_of_classes(backend, fused):
    function = jax.jit(jax.value_and_grad(ours(backend.name, 0.2, fused), (0, 2)))
    shapes = jax.export.symbolic_args_specs(
        (KERNEL, WEIGHTS, X, LABELS), ("d, v", "v", "b, _, d", "b, _")
    )
    exported = jax.export.export(function, disabled_checks=jaxlstm.export_checks())(*shapes)
    assert bool(backends.targets(exported.mlir_module())) == (backend.name == "simd")
    call, args = jax.jit(exported.call), (KERNEL, WEIGHTS, X, LABELS)
    assert_close(call(*args), jax.jit(jax.value_and_grad(by_hand(0.2), (0, 2)))(*args))
    assert np.isnan(call(KERNEL, WEIGHTS, X, np.where(LABELS == 5, 33, LABELS))[0])


def quantized_layer(inputs, classes, implementation):
    settings = {"bias_init": jax.nn.initializers.normal(1.0), "implementation": implementation}
    layer = jaxlstm.nnx.SoftmaxOutput(inputs, classes, **settings, rngs=nnx.Rngs(0))
    return jaxlstm.nnx.quantize(layer)


@on("simd", "xla")
@pytest.mark.parametrize("names", ["where z", "mean weights smooth where"])
def test_a_quantised_layer_s_loss_in_chunks(backend, names):
    layer, options = quantized_layer(5, 33, backend.name), draw_options(names, (23,), 33)
    x, labels = X.reshape(24, 5)[:23], LABELS.ravel()[:23]  # which leaves a chunk partly filled
    # Log-probabilities would lose the log-sum-exp that the z-loss reads, so this makes the logits.
    scales = abs(x).max(-1, keepdims=True) / 127
    kernel, bias = wide(layer.kernel.get_value().dequantize()), wide(layer.bias[...])
    logits = np.round(x / scales) * scales @ kernel + bias
    dloss = np.ones(() if "mean" in names else 23)
    expected, _ = in_pytorch(lambda logits: logits, [logits], labels, dloss, options)

    spoiled = np.where(options["where"][:, None], x, F32(np.nan))
    lowered = jax.jit(lambda x: layer.loss(x, labels, chunk_size=5, **options)).lower(spoiled)
    assert ("simd_product_int8" in backends.targets(lowered.as_text())) == (backend.name == "simd")
    assert_close(lowered.compile()(spoiled), expected)


@pytest.mark.parametrize(("chunk_size", "most_rows"), [(16, 16), (None, 512)])
@pytest.mark.every_combination
@on("simd")
def test_a_quantised_layer_holds_one_chunk_of_logits(backend, chunk_size, most_rows):
    layer, labels = quantized_layer(4, 32_768, backend.name), np.zeros((64, 64), np.int32)
    function = jax.jit(lambda x: layer.loss(x, labels, chunk_size=chunk_size))
    compiled = function.lower(jax.ShapeDtypeStruct((64, 64, 4), F32)).compile()
    # The product and its sum with the bias may be two arrays.
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * most_rows * 32_768 * 4


@on("simd")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_quantised_layer_s_chunks_stay_sharded(backend, kind):
    graph, state = nnx.split(quantized_layer(5, 33, backend.name))

    def loss(state, weights, x, labels, chunk_size=8):
        options = {"class_weights": weights, "reduction": "mean", "chunk_size": chunk_size}
        return nnx.merge(graph, state).loss(x, labels, **options)

    args = state, WEIGHTS, X, LABELS
    actual, text = on_mesh(kind, loss, args, (P(), P(), P("d"), P("d")))
    assert_close(actual, loss(*args, chunk_size=None))
    assert "all-gather" not in text


@on("simd", "xla")
def test_a_frozen_kernel_needs_only_the_logits(backend):
    """x is not saved then, so `jacrev` cannot form the logits again either."""
    x, kernel, labels = normal(5, 40), normal(40, 33) / F32(4), np.arange(5)

    def ours(x):
        return jaxlstm.linear_cross_entropy(x, kernel, labels, implementation=backend.name)

    def peer(x):
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels)

    assert x.shape not in [saved.shape for saved in jax.tree.leaves(jax.vjp(ours, x)[1])]
    assert_close(jax.jit(jax.jacrev(ours))(x), jax.jit(jax.jacrev(peer))(x))


@on("simd")
def test_every_run_gives_the_same_bits(backend):
    x, kernel, labels = normal(600, 40), normal(40, 2000), np.arange(600) * 3
    function = jax.jit(jax.value_and_grad(ours(backend.name), (0, 2)))
    first, *others = (function(kernel, np.ones(2000, F32), x, labels) for _ in range(5))
    for other in others:
        assert_equal(other, first)


@on("xla", "simd")
def test_a_scaled_float16_loss_keeps_its_small_gradients(backend):
    x, kernel = normal(2000, 4, dtype=F16) / F16(64), normal(4, 3000, dtype=F16)

    def gradient(x, kernel):
        options = {"reduction": "mean", "implementation": backend.name}
        labels = np.zeros(2000, int)
        return jax.grad(lambda k: 2**14 * jaxlstm.linear_cross_entropy(x, k, labels, **options))(
            kernel
        )[:, 1:]

    assert_close(gradient(x, kernel), gradient(x.astype(F32), kernel.astype(F32)), F16)


@on("xla", "simd")
@pytest.mark.parametrize("reduction", sample(["none", "sum"], "sum"))
def test_float32_weights_are_rounded_but_their_gradients_are_not(backend, reduction):
    def total(kernel, x):
        options = {"reduction": reduction, "implementation": backend.name}
        return jaxlstm.linear_cross_entropy(x, kernel, LABELS, **options).sum()

    x, function = X.astype(F16), jax.jit(jax.value_and_grad(total))
    assert_close(function(KERNEL, x), function(KERNEL.astype(F16).astype(F32), x.astype(F32)))


@on("xla", "simd")
def test_temporaries_do_not_grow_with_the_logits(backend):
    def temporaries(rows):
        def total(x, table, labels):
            options = {"reduction": "mean", "transposed": True, "implementation": backend.name}
            return jaxlstm.linear_cross_entropy(x, table, labels, **options)

        arrays = [jax.ShapeDtypeStruct(shape, F32) for shape in ((rows, 64), (32_768, 64))]
        lowered = jax.jit(jax.grad(total, (0, 1))).lower(*arrays, np.zeros(rows, np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(8192) - temporaries(2048) < 0.01 * 6144 * 32_768 * 4
    if backend.name == "simd":  # so there is no transposed copy of the table
        assert temporaries(2048) < 32_768 * 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "average"}, "`reduction` must be one of"),
        ({"class_weights": np.ones(4, F32)}, r"`class_weights` must have shape \(5,\)"),
        ({"where": np.ones((4, 6), F32)}, "`where` must be boolean"),
        ({"where": np.ones(6, bool)}, r"`where` must have shape \(4, 6\)"),
        ({"z_loss": -1.0}, "`z_loss` must be"),
        ({"axis": 3}, "`axis` is 3"),
        ({"axis": (1, 2)}, "`axis` must be an integer"),
    ],
)
def test_bad_options(options, message):
    for function, second in (jaxlstm.cross_entropy, LABELS), (jaxlstm.soft_cross_entropy, X):
        with pytest.raises((TypeError, ValueError), match=message):
            function(X, second, **options)


def test_bad_arrays():
    with pytest.raises(ValueError, match=r"\(4, 5\), that of `logits` without its axis 1"):
        jaxlstm.cross_entropy(X, LABELS, axis=1)
    with pytest.raises(TypeError, match="`targets` must be float"):
        jaxlstm.soft_cross_entropy(X, LABELS)
    with pytest.raises(ValueError, match=r"`targets` must have shape \(4, 6, 5\)"):
        jaxlstm.soft_cross_entropy(X, X[0])
    with pytest.raises(ValueError, match=r"`kernel` \[V, D\]"):
        jaxlstm.linear_cross_entropy(X, KERNEL, LABELS, transposed=True)


@on("cuda-planned")
def test_cuda_refuses_soft_targets(backend):
    with pytest.raises(ValueError, match="'cuda'` cannot run: it has neither soft targets"):
        jaxlstm.soft_cross_entropy(X, X, implementation=backend.name)
