"""`jax.export` with symbolic batch and time axes, and with our containers as arguments."""

import functools

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from oracle import assert_close, problem
from processes import python

import jaxlstm

W = problem(1, 1, 3, 4).weights
GRU = problem(1, 1, 3, 4, cell="gru").weights
WHOLE = problem(1, 1, 3, 4, peepholes=True).weights


def lstm(on, x, n, weights=W, **options):
    return jaxlstm.lstm(x, weights, **options, **on)


def masked(on, x, n, **options):
    masking = {"seq_lengths": n, "mask": x[..., 0] > -1, "reset": x[..., 1] > 1}
    return lstm(on, x, n, WHOLE, reverse=True, **masking, **options)


def step(on, x, n):
    return jaxlstm.lstm_step(x[:, 0], W, jaxlstm.zero_carry(W, x.shape[0]), reset=n > 2, **on)


def softmaxes(on, x, n):
    over_time = jaxlstm.softmax(x, 1, lengths=jnp.repeat(n[:, None], 3, 1), **on)
    return over_time, jaxlstm.log_softmax(x, 0, **on), jaxlstm.softmin(x, temperature=2, **on)


def losses(on, x, n):
    labels = jnp.broadcast_to(n[:, None] % 3, x.shape[:2])
    fused = jaxlstm.linear_cross_entropy(x, W.kernel, labels, chunk_size=4, **on)
    mean = jaxlstm.linear_cross_entropy(x, W.kernel, labels, reduction="mean", **on)
    return fused, mean, jaxlstm.cross_entropy(x, labels, ignore_index=1, **on)


def linen_layers(on, x, n):
    layer = jaxlstm.linen.LSTM(4, bidirectional=True, **on)
    drop_in = jaxlstm.linen.RNN(nn.LSTMCell(4), reverse=True, **on)
    output = jaxlstm.linen.SoftmaxOutput(5, **on)
    carry = layer.initialize_carry(x.shape[0])
    return (
        layer.apply(filled(layer), x, carry, n, return_carry=True),
        drop_in.apply(filled(drop_in), x, seq_lengths=n),
        output.apply(filled(output), x),
    )


def filled(module):
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 1, 3), np.float32))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), shapes)


def nnx_layers(on, x, n):
    init, rngs = {"recurrent_kernel_init": nn.initializers.normal(0.5)}, nnx.Rngs(0)
    layer = jaxlstm.nnx.LSTM(3, 4, **init, **on, rngs=rngs)
    drop_in = jaxlstm.nnx.RNN(nnx.OptimizedLSTMCell(3, 4, **init, rngs=rngs), **on)
    return layer.step(layer.initialize_carry(x.shape[:1]), x[:, 0]), drop_in(x, seq_lengths=n)


FUNCTIONS = {
    "lstm": lambda on, x, n: lstm(on, x.swapaxes(0, 1), n, time_major=True),
    "masks": masked,
    "segments": lambda on, x, n: masked(on, x, n, checkpoint_every=3),
    "mapped rows": lambda on, x, n: jax.vmap(lambda x: lstm(on, x, n))(x),
    "gru": lambda on, x, n: jaxlstm.gru(x, GRU, seq_lengths=n, checkpoint_every=3, **on),
    "step": step,
    "softmaxes": softmaxes,
    "losses": losses,
    "linen": linen_layers,
    "nnx": nnx_layers,
}


@functools.cache
def with_gradient(function, implementation):
    def run(x, n):
        results, pull_back = jax.vjp(
            lambda x: function({"implementation": implementation}, x, n), x
        )
        return jax.tree.leaves((results, pull_back(results)))

    return jax.jit(run)


def export(function, **options):
    batch, steps = jax.export.symbolic_shape("b, t")
    x = jax.ShapeDtypeStruct((batch, steps, 3), np.float32)
    n = jax.ShapeDtypeStruct((batch,), np.int32)
    return jax.export.export(function, disabled_checks=jaxlstm.export_checks(), **options)(x, n)


def check(function, implementation):
    """Returns the implementations that the exported program calls."""
    exported = export(with_gradient(function, implementation))
    rng = np.random.default_rng(0)
    x, n = rng.normal(size=(5, 7, 3)).astype(np.float32), np.int32([7, 1, 3, 9, 2])
    assert_close(exported.call(x, n), with_gradient(function, "xla")(x, n), floor=1)
    return {target.split("_")[0] for target in backends.targets(exported.mlir_module())}


ON_XLA = backends.sample(FUNCTIONS, "segments", "softmaxes", "losses")


@pytest.mark.parametrize(
    ("label", "name"),
    [*(("simd", name) for name in FUNCTIONS), *(("xla", name) for name in ON_XLA)],
)
def test_symbolic_sizes(label, name):
    with backends.use(label):
        assert check(FUNCTIONS[name], label) == {label} - {"xla"}


@pytest.mark.parametrize(
    ("label", "name"),
    [("cuda-planned", "masks"), ("cuda-planned", "softmaxes"), ("onednn", "lstm")],
)
def test_symbolic_sizes_on_the_other_implementations(label, name):
    with backends.use(label) as backend:
        assert check(FUNCTIONS[name], backend.name) == {backend.name}


def test_auto_with_symbolic_sizes_for_several_platforms():
    weights = problem(1, 1, 3, 64).weights

    def loss(weights, x, n):
        y = jaxlstm.lstm(x, weights, seq_lengths=n)[1]
        y = jaxlstm.crelu(jaxlstm.vecmath.exp(jaxlstm.softmax(y).astype(jnp.bfloat16)))
        return jaxlstm.cross_entropy(y, jnp.zeros(y.shape[:2], int)).sum()

    function = jax.jit(lambda x, n: jax.grad(loss)(weights, x, n))
    targets = backends.targets(export(function, platforms=["cpu", "tpu"]).mlir_module())
    ops = {target.removesuffix("_forward").removesuffix("_backward") for target in targets}
    losses = {"simd_cross_entropy", "simd_cross_entropy_logits"}
    assert ops == {"simd_lstm", "simd_softmax", "simd_exp", *losses}


def test_our_containers_are_serialised_and_load_in_another_process(tmp_path):
    p, path = problem(5, 3, 4, 6), tmp_path / "program"
    x, c, h = jax.export.symbolic_args_specs((p.x, *p.carry), ("b, t, _", "b, _", "b, _"))
    function = jax.jit(lambda *args: jaxlstm.lstm(*args, implementation="simd"))
    exporter = jax.export.export(
        function, platforms=["cpu"], disabled_checks=jaxlstm.export_checks()
    )
    path.write_bytes(exporter(x, p.weights, jaxlstm.Carry(c, h)).serialize())
    code = """
import pathlib, sys, jax, jaxlstm, oracle
program = jax.export.deserialize(pathlib.Path(sys.argv[1]).read_bytes())
for steps, batch in (5, 3), (2, 9):
    p = oracle.problem(steps, batch, 4, 6)
    carry, y = program.call(*p.args)
    assert type(carry) is jaxlstm.Carry
    oracle.assert_close((carry, y), p.expected()[0])
"""
    python("-c", code, path)
