"""The usual recipes, as options of the layers."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import oracle
import pytest
import torch
from backends import Backend
from flax import linen as nn
from flax import nnx
from oracle import assert_close, assert_equal

import jaxlstm
from jaxlstm import convert

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 3)).astype(np.float32)
LENGTHS = np.array([6, 2, 3, 1], np.int32)
KEY = jax.random.key(0, impl="unsafe_rbg")  # whose programs have no loop for `SIMD.run` to refuse
SIMD = Backend("simd")
CONTAINERS = {"LSTM": jaxlstm.LSTMWeights, "GRU": jaxlstm.GRUWeights}
both_frameworks = pytest.mark.parametrize("framework", ["nnx", "linen"])
both_cells = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def model(framework, kind, units=5, **settings):
    """Random parameters, and `apply(params, *args, method=..., key=...)` for the layer."""
    settings = {"implementation": "simd"} | settings
    if framework == "linen":
        module = getattr(jaxlstm.linen, kind)(units, **settings)
        shapes = jax.eval_shape(module.init, KEY, X)["params"]

        def apply(params, *args, method="__call__", key=KEY, **options):
            rngs = {"dropout": key}
            return module.apply({"params": params}, *args, method=method, rngs=rngs, **options)

    else:
        zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], jax.nn.initializers.zeros)
        layer = getattr(jaxlstm.nnx, kind)(3, units, **zeros, **settings, rngs=nnx.Rngs(0))
        shapes = nnx.to_pure_dict(nnx.state(layer, nnx.Param))

        def apply(params, *args, method="__call__", key=KEY, **options):
            own = nnx.clone(layer)
            nnx.update(own, params)
            if method in ("__call__", "step"):
                options["rngs"] = nnx.Rngs(dropout=key)
            return getattr(own, method)(*args, **options)

    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(a.dtype), shapes), apply


def by_hand(kind, fields, x, **options):
    """One direction's (carry, y) from the oracle, starting from its learned state or from zero."""
    weights = CONTAINERS[kind](**{n: a for n, a in fields.items() if not n.startswith("initial")})
    zeros = np.zeros((len(x), len(weights.recurrent_kernel)))
    c, h = (zeros + fields.get(f"initial_{state}", 0) for state in "ch")
    return oracle.layer(x, weights, (c, h) if kind == "LSTM" else h, **options)


@both_frameworks
@both_cells
def test_each_layer_has_its_own_width_directions_and_activations(framework, kind):
    activations = [
        own[: 3 if kind == "LSTM" else 2]
        for own in [["sigmoid", "tanh", "tanh"], ["hard_sigmoid", ["elu", 0.5], "softsign"]] * 2
    ][:3]
    params, apply = model(
        framework,
        kind,
        [7, 4, 5],
        bidirectional=[True, False, False],
        reverse=[False, True, False],
        activations=activations,
    )
    assert {name: own["kernel"].shape[0] for name, own in params.items()} == {
        "layer_0": 3,
        "layer_0_reverse": 3,
        "layer_1": 14,
        "layer_2": 4,
    }
    x, finals, outputs = X, [], []
    for k, reversals in enumerate([(False, True), (True,), (False,)]):
        options = {"activations": activations[k], "seq_lengths": LENGTHS}
        results = [
            by_hand(kind, params[f"layer_{k}{suffix}"], x, reverse=reverse, **options)
            for suffix, reverse in zip(("", "_reverse"), reversals, strict=False)
        ]
        x = np.concatenate([y for _, y in results], -1)
        finals.append([final for final, _ in results])
        outputs.append(x)

    def call(params):
        carry = apply(params, 4, method="initialize_carry")
        return apply(params, X, carry, LENGTHS, return_carry=True, return_layers=True)

    assert_close(SIMD.run(call, params), (finals, outputs))


@both_frameworks
@both_cells
def test_forget_bias_and_an_orthogonal_matrix_for_each_gate(framework, kind):
    settings = {"forget_bias": 1.5, "per_gate_init": True, "bias_init": jax.nn.initializers.ones}
    if framework == "nnx":
        layer = getattr(jaxlstm.nnx, kind)(3, 5, **settings, rngs=nnx.Rngs(0))
        params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))["layer_0"]
    else:
        params = getattr(jaxlstm.linen, kind)(5, **settings).init(KEY, X)["params"]["layer_0"]
    expected = np.ones(20 if kind == "LSTM" else 15)
    assert np.all(params.get("recurrent_bias", 1) == 1)
    expected[5:10] += 1.5
    assert_equal(params["bias"], expected)
    blocks = np.split(np.asarray(params["recurrent_kernel"]), len(expected) // 5, axis=1)
    assert_close([block @ block.T for block in blocks], [np.eye(5)] * len(blocks))
    assert not np.allclose(blocks[0], blocks[1])


@both_frameworks
@both_cells
def test_weight_dropout_has_one_mask_for_a_call(framework, kind):
    params, apply = model(framework, kind, weight_dropout_rate=0.25)
    fields = params["layer_0"]

    def loss(params, key):
        y = apply(params, X, key=key)
        return y.sum(), y

    masks = []
    for key in jax.random.split(KEY):
        gradients, y = SIMD.run(jax.grad(loss, has_aux=True), params, key)
        is_kept = np.asarray(gradients["layer_0"]["recurrent_kernel"] != 0)
        assert 0.55 < is_kept.mean() < 0.9
        dropped = fields | {"recurrent_kernel": fields["recurrent_kernel"] * is_kept / 0.75}
        assert_close(y, by_hand(kind, dropped, X)[1])
        masks.append(is_kept)
    assert (masks[0] != masks[1]).any()
    assert_close(apply(params, X, deterministic=True), by_hand(kind, fields, X)[1])


def test_eval_and_quantising_turn_weight_dropout_off():
    layer = jaxlstm.nnx.LSTM(3, 5, weight_dropout_rate=0.5, rngs=nnx.Rngs(0))
    plain = layer(X, deterministic=True)
    assert not np.allclose(layer(X), plain)
    np.testing.assert_allclose(jaxlstm.nnx.quantize(layer)(X), plain, atol=0.02)
    layer.eval()
    assert_equal(layer(X), plain)


@both_frameworks
@pytest.mark.parametrize("time_major", [False, True])
def test_locked_dropout_has_one_mask_for_all_steps(framework, time_major):
    """The top layer is made to copy its input, which shows what was dropped."""
    identity = ("affine", 1, 0)
    params, apply = model(
        framework,
        "GRU",
        16,
        activations=[("sigmoid", "tanh"), (identity, identity)],
        dropout_rate=0.5,
        locked_dropout=True,
        time_major=time_major,
    )
    params["layer_1"] = jax.tree.map(np.zeros_like, params["layer_1"])
    params["layer_1"]["kernel"][:, 32:] = np.eye(16)
    below, above = SIMD.run(lambda params: apply(params, X, return_layers=True), params)
    is_kept = np.asarray(above != 0)
    assert_close(above, np.asarray(below) * is_kept * 2)
    steps, rows = (0, 1) if time_major else (1, 0)
    assert (is_kept.all(steps) == is_kept.any(steps)).all()
    assert (is_kept.all(rows) != is_kept.any(rows)).any()
    carry = apply(params, 4, method="initialize_carry")
    is_kept = np.asarray(apply(params, carry, X[:, 0], method="step")[1] != 0)
    assert (is_kept.all(0) != is_kept.any(0)).any()


@both_frameworks
@both_cells
def test_a_learned_state_is_the_default_and_gets_its_gradient(framework, kind):
    params, apply = model(framework, kind, bidirectional=True, learn_initial_state=True)
    dy = RNG.normal(size=(4, 6, 10)).astype(np.float32)

    def loss(params):
        y = apply(params, X, seq_lengths=LENGTHS)
        return (y * dy).sum(), y

    gradients, y = SIMD.run(jax.grad(loss, has_aux=True), params)
    (carry,) = apply(params, 4, method="initialize_carry")
    for k, name in enumerate(["layer_0", "layer_0_reverse"]):
        fields, half = params[name], np.s_[..., 5 * k : 5 * k + 5]
        states = [field for field in ("initial_c", "initial_h") if field in fields]
        assert_equal(carry[k], [np.tile(fields[field], (4, 1)) for field in states])
        weights = CONTAINERS[kind](**{n: a for n, a in fields.items() if n not in states})
        cotangents = jax.tree.map(np.zeros_like, carry[k]), dy[half]
        (_, expected), (_, _, dcarry) = oracle.layer(
            X, weights, carry[k], cotangents, reverse=bool(k), seq_lengths=LENGTHS
        )
        assert_close(y[half], expected)
        summed = [rows.sum(0) for rows in jax.tree.leaves(dcarry)]
        assert_close([gradients[name][field] for field in states], summed)


@both_frameworks
def test_a_step_resets_to_the_learned_state(framework):
    params, apply = model(framework, "LSTM", learn_initial_state=True)
    carry, _ = apply(params, X, return_carry=True)
    reset = np.array([True, False, True, False])
    _, y = apply(params, carry, X[:, 0], reset, method="step")
    fresh = by_hand("LSTM", params["layer_0"], X[:, :1])[1][:, 0]
    continued = by_hand("LSTM", params["layer_0"], np.concatenate([X, X[:, :1]], 1))[1][:, -1]
    assert_close(y, np.where(reset[:, None], fresh, continued))
    with pytest.raises(ValueError, match="`step` resets to that state"):
        apply(params, X, reset=np.zeros((4, 6), bool))


def test_a_linen_model_asks_for_the_learned_state_before_it_exists():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = jaxlstm.linen.GRU(5, learn_initial_state=True, name="gru")
            return layer.step(layer.initialize_carry(4), x)[1]

    variables = Model().init(KEY, X[:, 0])
    fields = variables["params"]["gru"]["layer_0"]
    assert not fields["initial_h"].any()
    fields["initial_h"] = np.arange(5, dtype=np.float32)
    assert_close(Model().apply(variables, X[:, 0]), by_hand("GRU", fields, X[:, :1])[1][:, 0])


@both_cells
@pytest.mark.parametrize("bidirectional", [False, True])
def test_one_layer_takes_a_bare_carry_of_one_row(kind, bidirectional):
    params, apply = model("nnx", kind, bidirectional=bidirectional)
    (zeros,) = apply(params, (), method="initialize_carry")
    row = jax.tree.map(lambda a: RNG.normal(size=a.shape).astype(a.dtype), zeros)
    if bidirectional:  # only one of the two has batch axes
        row = row[0], jax.tree.map(lambda a: np.tile(a, (4, 1)), row[1])
    final, y = apply(params, X, row, return_carry=True)
    whole = (jax.tree.map(lambda a: np.broadcast_to(a, (4, 5)), row),)
    assert jax.tree.structure(final) == jax.tree.structure(row)
    assert_close((final, y), apply(params, X, whole, return_carry=True))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("time_major", [False, True])
def test_a_carry_a_mask_and_resets_for_all_rows(cell, time_major):
    p = oracle.problem(6, (2, 3), 4, 5, cell=cell, time_major=time_major)
    row = jax.tree.map(lambda a: a[0, 0], p.carry)
    masking = {"mask": np.arange(6) != 2, "reset": np.arange(6) == 4}

    def call(row):
        results, pull_back = jax.vjp(
            lambda row: SIMD.layer(p.x, p.weights, row, **p.options, **masking), row
        )
        return results, pull_back(p.cotangents)

    carry = jax.tree.map(lambda a: np.broadcast_to(a, (2, 3, 5)), row)
    whole = {
        name: np.broadcast_to(flags[:, None, None] if time_major else flags, p.x.shape[:-1])
        for name, flags in masking.items()
    }
    results, (_, _, dcarry) = oracle.layer(
        p.x, p.weights, carry, p.cotangents, **p.options, **whole
    )
    assert_close(SIMD.run(call, row), (results, jax.tree.map(lambda a: a.sum((0, 1)), dcarry)))


def test_such_a_model_is_written_read_and_quantised():
    settings = {"bidirectional": (True, False), "learn_initial_state": True}
    layer = jaxlstm.nnx.LSTM(3, (7, 5), **settings, rngs=nnx.Rngs(0))
    nnx.update(layer, model("nnx", "LSTM", (7, 5), **settings)[0])
    written = convert.to_onnx(layer)
    (y,) = onnxruntime.InferenceSession(written.SerializeToString()).run(["y"], {"x": X})
    assert_close(layer(X), y)
    converted = convert.from_onnx(written, [0, 1])
    assert converted.hidden_features == (7, 5)
    assert settings.items() <= converted.settings.items()
    assert_close(jaxlstm.nnx.LSTM.from_converted(converted, time_major=False)(X), y)
    np.testing.assert_allclose(jaxlstm.nnx.quantize(layer)(X), y, atol=0.03)
    module, variables = jaxlstm.linen.LSTM.from_converted(converted, time_major=False)
    quantised = jaxlstm.linen.quantize(module, variables, X)
    np.testing.assert_allclose(module.apply(quantised, X), y, atol=0.03)
    with pytest.raises(ValueError, match="PyTorch cannot express"):
        convert.to_torch(layer)


def test_an_imported_model_can_start_to_learn_its_state():
    theirs = torch.nn.GRU(3, 5, batch_first=True)
    layer = jaxlstm.nnx.GRU.from_torch(theirs, learn_initial_state=True)
    assert layer.layer_0.initial_h.shape == (5,)
    assert_close(layer(X), theirs(torch.from_numpy(X))[0].detach().numpy())


@pytest.mark.every_combination
@pytest.mark.parametrize(
    ("units", "settings", "message"),
    [
        ([], {}, "features` must have an entry for each layer, but is empty"),
        ([4, 0], {}, "features` must be at least 1"),
        ([4, 4], {"num_layers": 3}, "each of the 3 layers that `num_layers` gives"),
        ([4, 4], {"reverse": [True]}, "`reverse` must have an entry for each of the 2 layers"),
        (4, {"activations": [("relu", "tanh")] * 2}, "`activations` must have three"),
        (4, {"bidirectional": [True, False], "merge": "separate"}, "in the last layer"),
        (4, {"bidirectional": [False, True], "reverse": True}, "`reverse=True` needs"),
        (4, {"forget_bias": jnp.nan}, "`forget_bias` must be a finite"),
        (4, {"forget_bias": 1, "use_bias": False}, "`forget_bias` needs `use_bias=True`"),
        (4, {"weight_dropout_rate": 1}, r"`weight_dropout_rate` must be in \[0, 1\)"),
    ],
)
@both_frameworks
def test_bad_options_are_named(framework, units, settings, message):
    with pytest.raises(ValueError, match=message):
        model(framework, "LSTM", units, **settings)


@both_frameworks
@both_cells
@pytest.mark.parametrize("required", ["initial_carry", "seq_lengths", "mask"])
def test_a_layer_demands_what_its_source_supplied(framework, kind, required):
    source = getattr(jaxlstm.nnx, kind)(3, 5, requires=[required], rngs=nnx.Rngs(0))
    converted = source._as_converted()
    assert converted.settings["requires"] == (required,)

    def build(**settings):
        built = getattr(getattr(jaxlstm, framework), kind).from_converted(converted, **settings)
        return built if framework == "nnx" else built[0].bind(built[1])

    layer, free = build(), build(requires=())
    assert layer._as_converted().settings == converted.settings
    for method in (layer, layer.gates_and_states):
        with pytest.raises(ValueError, match=rf"always supplied.*`{required}`.*`requires=\(\)`"):
            method(X)
    carry, mask = layer.initialize_carry(4), np.arange(6) < LENGTHS[:, None]
    calls = [{"seq_lengths": LENGTHS}, {"mask": mask}]
    for given in [{"initial_carry": carry}] if required == "initial_carry" else calls:
        assert_equal(layer(X, **given), free(X, **given))
    if required == "seq_lengths":  # whoever calls `step` decides when to stop
        assert_equal(layer.step(None, X[:, 0]), free.step(None, X[:, 0]))
    else:
        with pytest.raises(ValueError, match="always supplied"):
            layer.step(None, X[:, 0])
        assert_equal(layer.step(carry, X[:, 0], mask=mask[:, 0]), free.step(carry, X[:, 0]))


@pytest.mark.parametrize(("requires", "error"), [("mask", TypeError), (("reset",), ValueError)])
def test_requires_takes_only_known_names(requires, error):
    with pytest.raises(error, match=r"`requires`.*seq_lengths"):
        jaxlstm.linen.GRU(5, requires=requires)
