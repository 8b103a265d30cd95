"""`quantize`, and the layers that run its result."""

import dataclasses
import functools
import itertools
import pathlib
import pickle

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization, traverse_util
from oracle import assert_close, assert_equal, sigmoid

import jaxlstm
import jaxlstm.linen  # which tells `flax.serialization` of QuantizedMatrix
from jaxlstm._layers import output

SETS = [f"simd-{name}" for name in ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "baseline")]
PINNED = pathlib.Path(__file__).with_name("pinned")
on_every_set = pytest.mark.parametrize("backend", ["xla", *SETS], indirect=True)
on_both = pytest.mark.parametrize("backend", ["xla", "simd"], indirect=True)
both_formats = pytest.mark.parametrize("int8_input", [False, True])


def rounded(array, axis):
    """What int8 makes of each line along an axis, by the documented rule."""
    array = np.asarray(array, np.float32)
    largest = np.maximum(np.abs(array).max(axis, keepdims=True), np.float32(2.0**-100))
    return np.rint(array * (np.float32(127) / largest)).astype(np.float64) * largest / 127


def int8_product(rows, matrix):
    return rounded(rows, -1) @ rounded(matrix, 0)


def int8_step(x, weights, carry, int8_input=True):
    w, carry = oracle.wide((weights, carry))
    from_x = (int8_product(x, w.kernel) if int8_input else oracle.wide(x) @ w.kernel) + w.bias
    if isinstance(w, jaxlstm.GRUWeights):
        from_h = int8_product(carry.astype(x.dtype), w.recurrent_kernel) + w.recurrent_bias
        (xr, xz, xn), (hr, hz, hn) = np.split(from_x, 3, -1), np.split(from_h, 3, -1)
        z = sigmoid(xz + hz)
        h = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * carry
        return h, h
    i, f, g, o = np.split(from_x + int8_product(carry.h, w.recurrent_kernel), 4, -1)
    c = sigmoid(f) * carry.c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    h = h if w.projection is None else int8_product(h, w.projection)
    return (c, h), h


def assert_near(actual, expected):
    """Within int8's error of the float result: about 1/127 of its size for each product."""
    for a, e in zip(*map(jax.tree.leaves, oracle.wide((actual, expected))), strict=True):
        assert a.shape == e.shape
        assert np.linalg.norm(a - e) < 3 / 127 * np.linalg.norm(e)


@functools.cache
def quantized_problem(*args, int8_input=False, **kwargs):
    p = oracle.problem(*args, **kwargs)
    return p, jaxlstm.quantize(p.weights, int8_input=int8_input)


def one_step(backend, x, weights, carry):
    final, y = backend.run(lambda x, *rest: backend.layer(x[:, None], *rest), x, weights, carry)
    return final, y[:, 0]


@on_every_set
@pytest.mark.parametrize(
    ("cell", "dtype", "sizes"),
    [
        ("lstm", jnp.float32, (135, 261, 70)),  # two blocks of rows
        ("gru", jnp.bfloat16, (7, 3, 133)),
        ("projected", jnp.float32, (2, 18, 35)),
    ],
)
@both_formats
def test_a_step_follows_the_definition(backend, cell, dtype, sizes, int8_input):
    p, weights = quantized_problem(1, *sizes, dtype, cell=cell, int8_input=int8_input)
    actual = one_step(backend, p.x[:, 0], weights, p.carry)
    assert_close(actual, int8_step(p.x[:, 0], p.weights, p.carry, int8_input), dtype)


def raw_features(kind, x, kernel):
    """Inputs such as a model is really given, and a kernel that has been trained on them."""
    if kind == "sizes":
        sizes = np.geomspace(1e-3, 10, len(kernel), dtype=np.float32)
        return x * sizes, kernel / sizes[:, None]
    # Pairs of readings far from zero, of which only the difference counts
    return np.concatenate([300 + x, np.full_like(x, 300)], -1), np.concatenate([kernel, -kernel])


@on_both
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("kind", ["sizes", "offsets"])
def test_the_default_keeps_raw_features(backend, cell, kind):
    p = oracle.problem(20, 3, 40, 32, cell=cell)
    x, kernel = raw_features(kind, p.x, p.weights.kernel)
    floats = p.weights._replace(kernel=kernel)
    actual = backend.run(backend.layer, x, jaxlstm.quantize(floats), p.carry)
    assert_near(actual, oracle.layer(x, floats, p.carry))


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@both_formats
def test_only_the_first_layer_of_each_stack_keeps_floats(framework, int8_input):
    """Either stack may read the model's input, as an encoder and a decoder both do."""
    settings, x = {"num_layers": 2, "bidirectional": True}, np.ones((2, 5, 3), np.float32)

    def in_nnx():
        rngs = nnx.Rngs(0)
        first, second = (jaxlstm.nnx.GRU(d, 4, **settings, rngs=rngs) for d in (3, 8))
        served = jaxlstm.nnx.quantize(
            nnx.Dict(layers_0=first, layers_1=second), int8_input=int8_input
        )
        return {name: layer._params() for name, layer in served.items()}

    def in_linen():
        module = nn.Sequential([jaxlstm.linen.GRU(4, **settings) for _ in range(2)])
        variables = module.init(jax.random.key(0), x)
        return jaxlstm.linen.quantize(module, variables, x, int8_input=int8_input)["params"]

    params = traverse_util.flatten_dict(
        jax.eval_shape({"nnx": in_nnx, "linen": in_linen}[framework])
    )
    kernels = {path: matrix for path, matrix in params.items() if path[-1].endswith("kernel")}
    first = itertools.product(["layers_0", "layers_1"], ["layer_0", "layer_0_reverse"], ["kernel"])
    assert len(kernels) == 16
    assert {path for path, m in kernels.items() if not m.is_int8} == set(
        () if int8_input else first
    )


@on_every_set
def test_integer_sums_are_exact(backend):
    """With 127 in every line, the scales are 1. Pairs of 127s would saturate `vpmaddubsw`."""
    rng = np.random.default_rng(0)
    x, kernel = rng.integers(-127, 128, (13, 1001)), rng.integers(-127, 128, (1001, 75))
    x[0], x[1], x[:, 0], kernel[:, 0], kernel[:, 1], kernel[0] = 127, -127, 127, 127, -127, 127
    module = jaxlstm.linen.SoftmaxOutput(75, use_bias=False, implementation=backend.name)
    x, variables = x.astype(np.float32), {"params": {"kernel": kernel.astype(np.float32)}}
    matrix = jaxlstm.linen.quantize(module, variables, x)["params"]["kernel"]
    weights = output.Weights(matrix, bias=None, is_tied=False)

    def logits(x, matrix):
        return module._settings()._logits(x, weights._replace(kernel=matrix))

    assert_equal(backend.run(logits, x, matrix, loops=False), x.astype(int) @ kernel)


@on_both
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("lstm", {"peepholes": True, "cell_clip": 1.0, "time_major": True}),
        ("gru", {"reverse": True}),
        ("projected", {"reverse": True}),
    ],
)
@both_formats
def test_sequences_with_every_option(backend, cell, options, int8_input):
    masking = "seq_lengths", "mask", "reset"
    p, weights = quantized_problem(
        9, 6, 21, 40, masking=masking, cell=cell, int8_input=int8_input, **options
    )

    def run(x, *rest):
        return backend.layer(x * 1, *rest, **p.options)

    actual = backend.run(run, p.x, weights, p.carry)
    expected = oracle.layer(*p.args, **p.options)
    assert_near(actual, expected)
    assert_equal(np.asarray(actual[1]).any(-1), expected[1].any(-1))


def test_the_older_gru_runs_on_xla():
    p, weights = quantized_problem(5, 3, 21, 40, cell="gru", reset_after=False)
    actual = jaxlstm.gru(p.x, weights, p.carry, **p.options)
    assert_near(actual, oracle.layer(*p.args, **p.options))


@pytest.mark.parametrize("backend", SETS, indirect=True)
@both_formats
def test_chunks_and_single_rows_give_the_bits_of_the_whole(backend, int8_input):
    # Threads divide this in various ways, and it is long enough for a float kernel to be packed.
    p, weights = quantized_problem(18, 9, 150, 330, int8_input=int8_input)
    final, y = jax.device_get(backend.run(backend.layer, p.x, weights, p.carry))
    carry = jax.tree.map(lambda state: state[4:5], p.carry)
    for t in range(18):
        carry, y_t = one_step(backend, p.x[4:5, t], weights, carry)
        assert_equal(y_t, y[4:5, t])
    assert_equal(carry, (final.c[4:5], final.h[4:5]))


@pytest.mark.parametrize("steps", [2, 20])
def test_16_bit_weights_under_float32_input(steps):
    p, backend = oracle.problem(steps, 3, 21, 40), backends.Backend("simd")
    narrow = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), p.weights)
    weights = jaxlstm.quantize(narrow)
    assert weights.kernel.values.dtype == jnp.bfloat16
    assert_near(
        backend.run(backend.layer, p.x, weights, p.carry), oracle.layer(p.x, narrow, p.carry)
    )


@on_every_set
def test_awkward_values(backend):
    p, _ = quantized_problem(1, 135, 261, 70, jnp.float32, cell="lstm")
    x, kernel = p.x[:, 0].copy(), p.weights.kernel.copy()
    kernel[:, 3], kernel[5, 8], kernel[:, 9] = 0, 1e4, kernel[:, 9] * 1e-35
    x[0], x[1], x[2], x[3, 7] = 0, x[1] * 1e30, x[2] * 1e-36, 1e3
    floats = p.weights._replace(kernel=kernel)
    weights = jaxlstm.quantize(floats, int8_input=True)
    clean = one_step(backend, x, weights, p.carry)
    assert_close(clean, int8_step(x, floats, p.carry))
    error = np.abs(np.asarray(weights.kernel.dequantize()) - kernel).max(0)
    assert (error <= np.maximum(np.abs(kernel).max(0), 2.0**-100) / 253).all()

    x[10, 260], x[11, 0] = np.nan, -np.inf
    is_spoilt = np.isin(np.arange(len(x)), (10, 11))
    _, y = jax.device_get(one_step(backend, x, weights, p.carry))
    assert np.isnan(y[is_spoilt]).all()
    assert_equal(y[~is_spoilt], np.asarray(clean[1])[~is_spoilt])


def test_the_documented_layout():
    p, weights = quantized_problem(1, 7, 3, 133, jnp.bfloat16, cell="gru")
    values, scales = jax.device_get(jax.tree.leaves(weights.recurrent_kernel))
    assert (values.dtype, values.shape, scales.dtype) == ("int8", (3, 9, 34, 16, 4), "float32")
    row, group, column = np.indices((133, 3, 133))
    integers = values[group, column // 16, row // 4, column % 16, row % 4].reshape(133, -1)
    assert_close(integers * scales, rounded(p.weights.recurrent_kernel, 0))
    assert np.count_nonzero(values) == np.count_nonzero(integers)
    assert jaxlstm.zero_carry(weights).dtype == jnp.float32


def test_a_quarter_of_the_bytes():
    floats = oracle.problem(1, 1, 512, 512).weights
    trees = jax.eval_shape(lambda w: jaxlstm.quantize(w, int8_input=True), floats), floats
    ours, theirs = (sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(t)) for t in trees)
    assert ours < 0.253 * theirs


@on_both
def test_mapped_over_models_and_sharded_over_rows(backend):
    problems = [oracle.problem(3, 8, 5, 20, seed=seed) for seed in range(2)]
    x, floats, carry = jax.tree.map(lambda *a: np.stack(a), *(p.args for p in problems))
    if not backends.ON_GPU:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "rows")))

    def run(x, floats, carry):
        return backend.layer(x, jaxlstm.quantize(floats), carry, return_sequences=False)[1]

    program = jax.jit(jax.vmap(run)).lower(x, floats, carry).compile()
    assert backends.targets(program.as_text()) == ["simd_lstm_int8"] * (backend.name == "simd")
    expected = np.stack([oracle.layer(*p.args)[1][:, -1] for p in problems])
    assert_near(program(x, floats, carry), expected)


@both_formats
def test_export_and_pickle(int8_input):
    p, weights = quantized_problem(9, 6, 21, 40, int8_input=int8_input)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 21"), jnp.float32)
    export = jax.export.export(jax.jit(jaxlstm.lstm), disabled_checks=jaxlstm.export_checks())
    loaded = jax.export.deserialize(export(x, weights).serialize())
    actual = loaded.call(p.x, pickle.loads(pickle.dumps(weights)))
    assert_near(actual, oracle.layer(p.x, p.weights, jax.tree.map(np.zeros_like, p.carry)))


def pinned_problem():
    return oracle.problem(4, 2, 3, 18, peepholes=True, outputs=5)


def restore(name, int8_input):
    quantize = functools.partial(jaxlstm.quantize, int8_input=int8_input)
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    target = jax.eval_shape(quantize, pinned_problem().weights)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(name, jax.tree.map(lambda a: a.update(sharding=device), target))


@pytest.mark.parametrize(
    ("name", "int8_input"), [("int8_orbax", True), ("int8_float_input_orbax", False)]
)
def test_orbax_restores_the_pinned_checkpoints(tmp_path, name, int8_input):
    p, stored = pinned_problem(), restore(PINNED / name, int8_input)
    assert_close(stored, jaxlstm.quantize(p.weights, int8_input))
    assert_near(jaxlstm.lstm(p.x, stored, p.carry), oracle.layer(*p.args))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "again", stored)
    assert_equal(restore(tmp_path / "again", int8_input), stored)
    with pytest.raises(ValueError, match=r"(?s)kernel.*floats"):
        restore(PINNED / name, not int8_input)


@pytest.mark.parametrize(("name", "int8_input"), [("int8", True), ("int8_float_input", False)])
def test_flax_and_pickle_restore_the_pinned_checkpoints(name, int8_input):
    p = pinned_problem()
    expected, other = (jaxlstm.quantize(p.weights, flag) for flag in (int8_input, not int8_input))
    assert_close(pickle.loads((PINNED / f"{name}.pickle").read_bytes()), expected)
    saved = (PINNED / f"{name}.msgpack").read_bytes()
    assert_close(serialization.from_bytes(expected, saved), expected)
    with pytest.raises(ValueError, match=f"kernel.*`int8_input={int8_input}`"):
        serialization.from_bytes(other, saved)
    with pytest.raises(ValueError, match=r"quantised at .*kernel, and the checkpoint is not"):
        serialization.from_bytes(expected, serialization.to_bytes(p.weights))
    with pytest.raises(TypeError, match="restored with no target"):
        jaxlstm.lstm(p.x, serialization.from_bytes(p.weights, saved))


def test_quantising_again_rounds_only_what_is_asked():
    floats = pinned_problem().weights
    kept, rounded = jaxlstm.quantize(floats), jaxlstm.quantize(floats, int8_input=True)
    assert_equal(kept.kernel.dequantize(), floats.kernel)
    assert_equal(jaxlstm.quantize(kept), kept)
    assert_equal(jaxlstm.quantize(kept, int8_input=True), rounded)
    assert_equal(jaxlstm.quantize(rounded), rounded)


def test_refusals():
    p, weights = quantized_problem(9, 6, 21, 40)
    for field, value in ("kernel", np.nan), ("recurrent_kernel", np.inf), ("bias", -np.inf):
        spoilt = getattr(p.weights, field).copy()
        spoilt.flat[7] = value
        with pytest.raises(ValueError, match=f"`weights.{field}` must be finite"):
            jaxlstm.quantize(p.weights._replace(**{field: spoilt}))
    infinite = p.weights._replace(kernel=p.weights.kernel * np.inf)
    for int8_input in (False, True):
        traced = jax.jit(jaxlstm.quantize, static_argnums=1)(infinite, int8_input)
        assert np.isnan(traced.kernel.dequantize()).all()
    with pytest.raises(TypeError, match="`int8_input` must be True or False"):
        jaxlstm.quantize(p.weights, "no")
    with pytest.raises(ValueError, match="must have from 1 to 131072 rows"):
        jaxlstm.quantize(jaxlstm.GRUWeights(np.ones((2**17 + 1, 3)), np.ones((1, 3))), True)
    with pytest.raises(TypeError, match=r"cannot be differentiated"):
        jax.grad(lambda x: jaxlstm.lstm(x, weights)[1].sum())(p.x)
    with pytest.raises(TypeError, match="but only recurrent_kernel went through"):
        jaxlstm.lstm(p.x, weights._replace(kernel=p.weights.kernel))
    with pytest.raises(ValueError, match="last axis of `x` must have size 21"):
        jaxlstm.lstm(np.ones((1, 2, 22)), weights)
    for field, message in [
        ("kernel", r"must have shape \(21, 160\), but they are float32\(21, 159\)"),
        ("recurrent_kernel", r"must be int8\(4, 3, 10, 16, 4\) and float32\(160,\)"),
    ]:
        matrix = getattr(weights, field)
        cut = dataclasses.replace(matrix, values=matrix.values[:, 1:])
        with pytest.raises(ValueError, match=message):
            jaxlstm.lstm(p.x, weights._replace(**{field: cut}))
    with pytest.raises(ValueError, match=r"`weights\.recurrent_kernel` must be in int8"):
        jaxlstm.lstm(p.x, weights._replace(recurrent_kernel=weights.kernel))
    if "onednn" in jaxlstm.features().implementations:
        with pytest.raises(ValueError, match="it has no int8"):
            jaxlstm.lstm(p.x, weights, implementation="onednn")
    assert jaxlstm.explain(p.x, weights, platform="cuda").implementation == "xla"


TOKENS = np.random.default_rng(0).integers(0, 30, (3, 7))
BOTH_WAYS = {"bidirectional": True, "merge": "sum"}


class NnxModel(nnx.Module):
    def __init__(self, tied, rngs):
        self.embed = nnx.Embed(30, 20, rngs=rngs)
        self.layers = nnx.List([jaxlstm.nnx.GRU(20, 20, **BOTH_WAYS, rngs=rngs)])
        self.dense = nnx.Linear(20, 20, rngs=rngs)
        embedding = self.embed if tied else None
        self.output = jaxlstm.nnx.SoftmaxOutput(20, 30, embedding=embedding, rngs=rngs)

    def __call__(self, tokens):
        y = self.dense(self.layers[0](self.embed(tokens)))
        return self.output(y), self.output.loss(y, tokens, label_smoothing=0.1, chunk_size=8)


class LinenModel(nn.Module):
    tied: bool

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(30, 20)
        y = nn.Dense(20)(jaxlstm.linen.LSTM(24, projection_features=10)(embed(tokens)))
        output = jaxlstm.linen.SoftmaxOutput(30, embedding=embed if self.tied else None)
        return output(y), output.loss(y, tokens)


def check_model(apply, floats, quantized, cell):
    program = jax.jit(apply).lower(quantized)
    if not backends.ON_GPU:
        assert {f"simd_{cell}_int8", "simd_product_int8"} <= {*backends.targets(program.as_text())}
    # Less their means, since an untrained model's are all near the same number.
    results = jax.device_get((program.compile()(quantized), jax.jit(apply)(floats)))
    assert_near(*jax.tree.map(lambda array: array - array.mean(), results))


@pytest.mark.parametrize("tied", backends.sample([False, True], True))
def test_an_nnx_model(tied):
    model = NnxModel(tied, nnx.Rngs(0))
    served = jaxlstm.nnx.quantize(model)
    assert model.layers[0].layer_0.kernel[...].dtype == served.dense.kernel[...].dtype == "float32"
    check_model(lambda model: model(TOKENS), model, served, "gru")
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda y: served.output(y).sum())(jnp.ones(20))
    with pytest.raises(ValueError, match="This layer is quantised"):
        jaxlstm.convert.to_torch(served.layers[0])
    with pytest.raises(ValueError, match="This Linear has no jaxlstm LSTM"):
        jaxlstm.nnx.quantize(model.dense)
    model.layers[0].layer_0_reverse.kernel[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"`layers\.0\.layer_0_reverse\.kernel` must be finite"):
        jaxlstm.nnx.quantize(model)


@pytest.mark.parametrize("tied", backends.sample([False, True], True))
def test_a_linen_model(tied):
    module = LinenModel(tied)
    variables = jax.jit(module.init)(jax.random.key(0), TOKENS)
    served = jaxlstm.linen.quantize(module, variables, TOKENS)
    assert served["params"]["Dense_0"]["kernel"].dtype == "float32"
    saved = serialization.to_bytes(served)
    restored = serialization.from_bytes(served, saved)
    check_model(lambda variables: module.apply(variables, TOKENS), variables, restored, "lstm")
    with pytest.raises(TypeError, match="restored with no target"):
        module.apply(serialization.msgpack_restore(saved), TOKENS)


def test_linen_finds_a_layer_under_jit_and_leaves_a_drop_in_alone():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            inits = {"recurrent_kernel_init": nn.initializers.normal()}
            x = nn.jit(jaxlstm.linen.GRU)(4, **inits, name="gru")(x)
            return jaxlstm.linen.RNN(nn.GRUCell(4, **inits))(x)

    module, x = Model(), np.ones((2, 5, 3), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    jax.eval_shape(module.apply, variables, x)  # which leaves the layer's trace in the cache
    for _ in range(2):
        params = jaxlstm.linen.quantize(module, variables, x)["params"]
        assert isinstance(params["gru"]["layer_0"]["recurrent_kernel"], jaxlstm.QuantizedMatrix)
        assert_equal(params["GRUCell_0"], variables["params"]["GRUCell_0"])
