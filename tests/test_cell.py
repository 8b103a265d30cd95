"""The LSTM's peepholes, clipping, activations and projection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import Backend, natives, targets, use, with_cells
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracle import assert_close, check, problem
from test_transforms import on_mesh, stack

import jaxlstm

MASKING = ("seq_lengths", "mask", "reset")
XLA = Backend("xla")
SMOOTH = ("sigmoid", ("scaled_tanh", 1.2, 0.7), "softsign")
# Every activation, with its defaults and without, and each in several places.
CELLS = [
    ("hard_sigmoid", "relu", ("affine", 0.6, -0.1)),
    (("hard_sigmoid", 1 / 6, 0.4), "leaky_relu", ("elu", -0.7)),
    ("softsign", "thresholded_relu", ("leaky_relu", -0.3)),
    (("scaled_tanh", 0.8, -1.3), "elu", ("thresholded_relu", -0.2)),
    ("tanh", "softplus", "sigmoid"),
    (("affine", 0.1, 0.4), "sigmoid", "softplus"),
]


def whole(*sizes, **options):
    return problem(*sizes, **{"masking": MASKING, "peepholes": True, "cell_clip": 0.9} | options)


@pytest.mark.parametrize("activations", [("sigmoid", "tanh", "tanh"), *CELLS], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_oracle_against_finite_differences(activations, reverse):
    p = whole(6, 3, 4, 5, np.float64, activations=activations, reverse=reverse, outputs=2)
    oracle.check_against_finite_differences(p)


@pytest.mark.parametrize("activations", CELLS, ids=str)
def test_activations(exact_backend, activations):
    check(exact_backend, whole(5, 7, 6, 19, activations=activations, cell_clip=2))


@pytest.mark.parametrize(
    "one", [{"peepholes": True}, {"cell_clip": 0.5}, {"activations": SMOOTH}], ids=str
)
def test_each_option_alone(exact_backend, one):
    check(exact_backend, problem(5, 3, 4, 21, reverse=True, time_major=True, **one))


def test_many_rows(masking_backend):
    check(masking_backend, whole(9, 27, 21, 70))


def test_many_units(exact_backend):
    check(exact_backend, whole(5, 2, 17, 161))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits(exact_backend, dtype):
    check(exact_backend, whole(7, 5, 11, 19, dtype=dtype, activations=SMOOTH, cell_clip=None))


def test_a_c_that_stays_at_the_bound_keeps_its_gradient(exact_backend):
    weights = jaxlstm.LSTMWeights(*np.zeros((2, 1, 4), np.float32), np.float32([-9, 9, 0, 0]))
    options = {"activations": ("hard_sigmoid", "tanh", "tanh"), "cell_clip": 2}

    def final_c(c):
        return exact_backend.layer(jnp.ones((3, 1)), weights, (c, c), **options)[0][0].sum()

    assert [jax.grad(final_c)(np.float32([c]))[0] for c in (2, -2, 2.5)] == [1, 1, 0]


@pytest.mark.parametrize("activations", CELLS[:3], ids=str)
def test_nan_is_not_lost(exact_backend, activations):
    p = whole(3, 2, 4, 5, masking=(), activations=activations)
    p.x[0, 1, 0] = np.nan
    y = np.asarray(exact_backend.layer(*p.args, **p.options)[1])
    assert np.isnan(y).all(-1).tolist() == [[False, True, True], [False] * 3]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@with_cells(["xla", "simd"], ["projected"])
def test_projection(backend, cell, dtype):
    p = whole(6, (2, 3), 4, 7, dtype=dtype, outputs=5, cell_clip=None)
    check(backend, p)
    assert jaxlstm.explain(p.x, p.weights, platform="cpu").implementation == "simd"
    zero = jaxlstm.zero_carry(p.weights, (2, 3))
    assert jax.tree.map(jax.typeof, zero) == jax.tree.map(jax.typeof, p.carry)
    assert jaxlstm.lstm(p.x[:, :, :0], p.weights)[1].shape == (2, 3, 0, 5)


@pytest.mark.parametrize(
    ("name", "options", "field"),
    [
        ("cuda-planned", {"outputs": 2}, "weights.projection"),
        ("onednn", {"outputs": 2}, "weights.projection"),
        ("onednn", {"peepholes": True}, "weights.peephole"),
        ("onednn", {"cell_clip": 1}, "cell_clip"),
        ("onednn", {"activations": SMOOTH}, "activations"),
    ],
)
def test_what_an_implementation_lacks_is_refused(name, options, field):
    p = problem(2, 3, 4, 5, **options)
    with (
        use(name) as backend,
        pytest.raises(ValueError, match=f"'{backend.name}'.*not support `{field}`"),
    ):
        backend.layer(*p.args, **p.options)


def test_steps_equal_a_sequence():
    p = whole(5, 3, 4, 7, masking=(), outputs=2, activations=SMOOTH)

    def step(carry, x):
        return jaxlstm.lstm_step(x, p.weights, carry, **p.options)

    carry, y = jax.lax.scan(step, p.carry, p.x.swapaxes(0, 1))
    assert_close((carry, y.swapaxes(0, 1)), p.expected()[0])


@functools.cache
def transformed(backend):
    p = whole(5, 4, 2, 3, activations=SMOOTH)
    peepholes = stack([p.weights.peephole, -p.weights.peephole])

    def loss(peephole, x):
        weights = p.weights._replace(peephole=peephole)
        return (backend.layer(x, weights, **p.options)[1] ** 2).sum()

    gradient = jax.grad(loss, (0, 1))
    sharded = [
        on_mesh(kind, gradient, (peepholes[0], p.x), (P(), P("d")))
        for kind in (AxisType.Auto, AxisType.Explicit)
    ]
    assert all(bool(targets(text)) == (backend != XLA) for _, text in sharded)
    mapped = backend.run(jax.vmap(gradient, (0, None)), peepholes, p.x)
    hessian = jax.jit(jax.hessian(loss))(peepholes[0], p.x)
    return [result for result, _ in sharded], mapped, hessian


@natives("simd")
def test_transforms(native):
    if not native.masks:
        pytest.skip("oneDNN has only the standard cell")
    assert_close(transformed(native), transformed(XLA))


@pytest.mark.parametrize("activations", [("sigmoid", "tanh", "tanh"), *CELLS], ids=str)
def test_against_onnx_runtime(activations):
    onnxruntime = pytest.importorskip("onnxruntime")
    from onnx import TensorProto, helper

    p = problem(6, 3, 4, 5, peepholes=True, time_major=True, activations=activations)
    # ONNX Runtime has defaults of its own, so each parameter is spelled out.
    defaults = {
        "hard_sigmoid": (0.2, 0.5),
        "leaky_relu": (0.01,),
        "thresholded_relu": (1,),
        "elu": (1,),
    }
    specs = [(a, *defaults.get(a, ())) if isinstance(a, str) else a for a in activations]

    def gates(w):
        return np.concatenate([np.split(w.T, 4)[k] for k in (0, 3, 1, 2)])[None]

    w = p.weights
    inputs = {
        "X": p.x,
        "W": gates(w.kernel),
        "R": gates(w.recurrent_kernel),
        "B": np.concatenate([gates(w.bias), 0 * gates(w.bias)], 1),
        "": None,
        "H": p.carry.h[None],
        "C": p.carry.c[None],
        "P": w.peephole[[0, 2, 1]].reshape(1, -1),
    }
    node = helper.make_node(
        "LSTM",
        list(inputs),
        ["Y"],
        hidden_size=5,
        activations=[spec[0].title().replace("_", "") for spec in specs],
        activation_alpha=[float(v) for spec in specs for v in spec[1:2]] or None,
        activation_beta=[float(v) for spec in specs for v in spec[2:]] or None,
    )
    del inputs[""]
    types = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in [*inputs, "Y"]
    ]
    graph = helper.make_graph([node], "lstm", types[:-1], types[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_close(jaxlstm.lstm(*p.args, **p.options)[1], expected[:, 0])
