"""What a transformed program computes and holds. None of these runs it: they read the compiler."""

import functools
import re

import backends
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jaxlstm

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU and the emulator")

B, T, D, H, V = 64, 8, 96, 128, 1000


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


X, WEIGHTS = array(B, T, D), jaxlstm.LSTMWeights(array(D, 4 * H), array(H, 4 * H), array(4 * H))


def temporaries(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes, backends.targets(compiled.as_text())


def of_module(module):
    return module.apply, jax.eval_shape(module.init, jax.random.key(0), X)


def fused_loss(kernel, x):
    return jaxlstm.linear_cross_entropy(x, kernel, x.argmax(-1), chunk_size=32)


MODELS = {
    "lstm": lambda: (lambda w, x: jaxlstm.lstm(x, w)[1], WEIGHTS),
    "segments": lambda: of_module(jaxlstm.linen.LSTM(H, checkpoint_every=4)),
    "both directions": lambda: of_module(jaxlstm.linen.LSTM(H, bidirectional=True)),
    "drop-in": lambda: of_module(jaxlstm.linen.RNN(nn.OptimizedLSTMCell(H))),
    "fused loss": lambda: (fused_loss, array(D, V)),
}


@pytest.mark.parametrize("name", MODELS)
def test_grad_of_vmap_holds_what_a_batch_axis_does(name):
    model, params = MODELS[name]()

    def cost(batched):
        return temporaries(jax.grad(lambda w, x: (batched(w, x) ** 2).sum()), params, X)

    (mapped, mapped_calls), (batched, calls) = cost(jax.vmap(model, (None, 0))), cost(model)
    assert mapped <= 1.1 * batched
    assert sorted(mapped_calls) == sorted(calls)
    if name == "fused loss":  # whose second pass forms the logits again, and their gradients
        assert calls == 2 * ["simd_linear_cross_entropy_forward"]
    else:
        assert calls[-2:] == ["simd_lstm_forward", "simd_lstm_backward"]


def loss(w, x, implementation):
    return (jaxlstm.lstm(x, w, implementation=implementation)[1] ** 2).sum()


def in_while_loop(function):
    """JAX removes no dead code inside one."""
    return lambda w, x: jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: function(w, x), x)


# Each gives the sizes of the gradients that it asks for: of x, of the kernel, of the recurrent one.
SOME_GRADIENTS = {
    "all": (lambda f: jax.grad(f, (0, 1)), {D, (D, 4 * H), (H, 4 * H)}),
    "frozen weights": (lambda f: jax.grad(f, 1), {D}),
    "frozen weights, in a loop": (lambda f: in_while_loop(jax.grad(f, 1)), {D}),
    "discarded": (lambda f: lambda *args: jax.grad(f, (0, 1))(*args)[1], {D}),
    "jacobian": (lambda f: jax.jacrev(lambda *args: f(*args) * jnp.arange(3.0), 1), {D}),
    "one kernel": (
        lambda f: lambda w, x: jax.grad(lambda k: f(w._replace(kernel=k), x))(w.kernel),
        {(D, 4 * H)},
    ),
}


@pytest.mark.parametrize("name", SOME_GRADIENTS)
@pytest.mark.parametrize("label", ["simd", "cuda-planned"])
def test_only_the_wanted_gradients_are_formed(label, name):
    transform, expected = SOME_GRADIENTS[name]
    with backends.use(label) as backend:
        text = jax.jit(transform(lambda *a: loss(*a, backend.name))).lower(WEIGHTS, X).as_text()
    # simd's backward call returns them. On CUDA, products of its result do.
    after = text[text.index("lstm_backward") :]
    lines = after.splitlines()[:1] if label == "simd" else re.findall(".*dot_general.*", after)
    results = " ".join(line.split("->")[-1] for line in lines)
    shapes = {D: f"{T}x{D}xf32", **{(n, 4 * H): f"<{n}x{4 * H}xf32" for n in (D, H)}}
    assert {sizes for sizes, written in shapes.items() if written in results} == expected


def test_a_bias_for_each_sequence_does_not_copy_the_gradients_of_the_kernels():
    def cost(implementation):
        def conditioned(w, x):
            return loss(w._replace(bias=w.bias * x[0, 0]), x, implementation)

        total = jax.grad(lambda w, x: jax.vmap(conditioned, (None, 0))(w, x).sum())
        return temporaries(total, WEIGHTS, array(B, 32, D))

    (ours, calls), (plain, _) = cost("auto"), cost("xla")
    assert sorted(calls) == ["simd_lstm_backward", "simd_lstm_forward"]
    assert ours <= plain


def test_the_first_pass_of_jax_checkpoint_saves_nothing():
    function = jax.value_and_grad(jax.checkpoint(lambda w, x: loss(w, x, "simd")))
    calls = backends.targets(jax.jit(function).lower(WEIGHTS, X).as_text())
    assert sorted(calls) == [f"simd_lstm_{name}" for name in ("backward", "forward", "inference")]


@pytest.mark.parametrize("every", [None, 16])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f, 1),
        lambda f: jax.jacrev(lambda *args: f(*args) * jnp.arange(9.0), 1),
        lambda f: lambda *args: jax.jvp(f, args, args),
    ],
    ids=["frozen weights", "jacrev", "jvp"],
)
def test_auto_holds_little_more_than_xla(transform, every):
    def cost(implementation):
        options = {"checkpoint_every": every, "implementation": implementation}
        function = transform(lambda w, x: (jaxlstm.lstm(x, w, **options)[1] ** 2).sum())
        return temporaries(function, WEIGHTS, array(8, 256, D))

    (ours, calls), (plain, _) = cost("auto"), cost("xla")
    assert calls
    assert ours <= 1.2 * plain


@pytest.mark.parametrize("shape", [(256, 500), (4, 1, 500), (16, 50, 32)], ids=str)
@pytest.mark.parametrize("axis", [1, -1])
def test_a_bfloat16_softmax_is_not_copied(shape, axis):
    x = array(*shape, dtype=jnp.bfloat16)
    function = functools.partial(jaxlstm.softmax, axis=axis, implementation="simd")
    assert temporaries(function, x)[0] < x.size
