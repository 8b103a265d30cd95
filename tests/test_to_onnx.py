"""`to_onnx`, against ONNX Runtime."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from onnx_models import X, draw, one_node, run_runtime, side_by_side
from oracle import assert_close, assert_equal

import jaxlstm
from jaxlstm import convert
from jaxlstm._layers.structure import Structure
from jaxlstm.convert._converted import structure_of

LENGTHS = np.array([6, 0, 3, 1], np.int32)  # an idle row must keep its state
ROWS = np.ascontiguousarray(X.swapaxes(0, 1))


def random_layer(cell, **settings):
    def init(key, shape, dtype):
        return draw(*shape, int(jax.random.key_data(key)[0]) % 7 + 1)[..., 0]

    names = ["kernel_init", "recurrent_kernel_init", "bias_init"]
    inits = dict.fromkeys(names + ["peephole_init"] * (cell == "LSTM"), init)
    return getattr(jaxlstm.nnx, cell)(3, 5, **inits, **settings, rngs=nnx.Rngs(0))


def checked(model):
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "use_peepholes": True}),
        ("LSTM", {"reverse": True, "activations": ("hard_sigmoid", "leaky_relu", ("elu", 0.5))}),
        ("LSTM", {"bidirectional": True, "merge": "separate", "time_major": True}),
        ("GRU", {"num_layers": 2, "bidirectional": True, "merge": "sum"}),
        ("GRU", {"reset_after": False, "use_bias": False}),
    ],
    ids=str,
)
def test_the_runtime_computes_what_the_layer_does(cell, settings):
    layer, x = random_layer(cell, **settings), X if settings.get("time_major") else ROWS
    count = settings.get("num_layers", 1) * (1 + settings.get("bidirectional", False))
    names = ["initial_h", "initial_c"][: 1 + (cell == "LSTM")]
    state = dict(zip(names, draw(2, count, 4, 5), strict=False))
    model = checked(convert.to_onnx(layer, seq_lengths=True, carry=True))

    @jax.jit
    def run(x, *state):
        carry, y = layer(x, convert.to_carry(layer, *state), LENGTHS, return_carry=True)
        return y, convert.from_carry(layer, carry)

    assert_close(run_runtime(model, x=x, seq_lengths=LENGTHS, **state), run(x, *state.values()))


def test_a_call_in_which_every_row_is_idle():
    model, h = convert.to_onnx(random_layer("GRU"), seq_lengths=True, carry=True), draw(1, 4, 5)
    results = run_runtime(model, x=ROWS, seq_lengths=np.zeros(4, np.int32), initial_h=h)
    assert_equal(results, [np.zeros((4, 6, 5)), h])


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("merge", ["concat", "sum", "separate"])
@pytest.mark.every_combination
def test_a_layer_comes_back_as_it_was(time_major, merge):
    layer = random_layer(
        "GRU", num_layers=2, bidirectional=True, merge=merge, time_major=time_major
    )
    converted = convert.from_onnx(convert.to_onnx(layer, seq_lengths=True, carry=True), [0, 1])
    expected = layer._as_converted()
    assert [*converted.unset] == ["time_major"] * (not time_major)
    assert expected.settings.items() <= ({"time_major": False} | converted.settings).items()
    assert_equal(converted.params, expected.params)


@pytest.mark.parametrize(("merge", "is_flipped"), [("mul", False), ("ave", True), ("concat", True)])
def test_an_irregular_model_comes_back_as_it_was(merge, is_flipped):
    converted = random_layer("GRU", bidirectional=True, time_major=True)._as_converted()
    (layer,), _ = structure_of(converted)
    irregular = Structure((layer._replace(merge=merge),), is_flipped)
    model = convert.to_onnx(dataclasses.replace(converted, settings={"_structure": irregular}))
    assert structure_of(convert.from_onnx(model)) == irregular


@pytest.mark.parametrize(
    ("name", "message"),
    [("seq_lengths", "`seq_lengths=True`"), ("initial_carry", "`carry=True`"), ("mask", "lengths")],
)
def test_the_model_takes_what_the_layer_requires(name, message):
    layer = random_layer("GRU", requires=(name,))
    with pytest.raises(ValueError, match=message):
        convert.to_onnx(layer)
    if name != "mask":
        checked(convert.to_onnx(layer, seq_lengths=True, carry=True))


def test_a_bound_linen_module_comes_back_whole():
    layer = random_layer("GRU", num_layers=2, bidirectional=True, time_major=True)
    params = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    module = jaxlstm.linen.GRU(5, 2, bidirectional=True).bind({"params": params})
    model = checked(convert.to_onnx(module))
    assert [value.name for value in [*model.graph.input, *model.graph.output]] == ["x", "y"]
    assert_close(convert.from_onnx(model, [0, 1]).params, params)


def test_an_imported_model_keeps_its_state_and_attributes():
    state = {"h": np.tile(draw(2, 1, 5), (1, 4, 1))}
    options = {"direction": "bidirectional", "clip": 0.5, "input_forget": 1}
    source = one_node(state, omit=["lengths", "c"], **options)
    model = checked(convert.to_onnx(jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(source))))
    assert_close(run_runtime(model, x=X), side_by_side(run_runtime(source, X=X)[0]))


def test_16_bit_weights_are_widened():
    layer = random_layer("LSTM", param_dtype=jnp.bfloat16)
    assert_close(run_runtime(checked(convert.to_onnx(layer)), x=ROWS), layer(ROWS))


@pytest.mark.parametrize("settings", [{"cell_clip": 1.0}, {"projection_features": 2}], ids=str)
def test_what_onnx_lacks_is_refused(settings):
    with pytest.raises(ValueError, match=f"nothing like `{next(iter(settings))}="):
        convert.to_onnx(random_layer("LSTM", **settings))
