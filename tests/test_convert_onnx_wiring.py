"""Whatever lies around ONNX's nodes, an imported layer matches ONNX Runtime or something raises."""

import io

import backends
import numpy as np
import onnx
import pytest
import torch
from onnx_alterations import END, FLOAT, INT32, INT64, PLACES, UNITS, Builder, Source, drawn
from onnx_models import LENGTHS, X, draw, run_runtime
from oracle import assert_close

import jaxlstm
from jaxlstm import convert

ROWS = np.ascontiguousarray(X.swapaxes(0, 1))
TIME_MAJOR = {"x": (FLOAT, ["T", "B", 3])}
exports = pytest.mark.filterwarnings("ignore")  # the exporter's, about itself


def imports_rightly(source):
    """Whether it loads. If so, it must match when called with no more than it demands."""
    model, feeds = source.build(), source.feeds()
    # The runtime's optimiser breaks a few of these odd graphs.
    y, x, state, lengths = run_runtime(model, optimise=False, **feeds)
    try:
        converted = convert.from_onnx(model, [0, 1])
    except ValueError:
        if source.must_load:
            raise
        return False
    layout = {"time_major": not source.is_batch_major} if converted.unset else {}
    layer = jaxlstm.nnx.LSTM.from_converted(converted, **layout)
    requires, given = converted.settings.get("requires", ()), {}
    is_read = source.state == "input" and "times zero" not in source.alterations.get("state", ())
    if "initial_carry" in requires or is_read:
        h = state if "initial_carry" in requires else feeds["h"]
        given["initial_carry"] = convert.to_carry(layer, h, np.zeros_like(h))
    if "seq_lengths" in requires or source.lengths == "input":
        given["seq_lengths"] = lengths if "seq_lengths" in requires else feeds["n"].astype(np.int32)
    if source.must_load:
        assert not requires
    assert_close(layer(x, **given), y)
    return True


@pytest.mark.every_combination
@pytest.mark.parametrize("place", PLACES)
def test_each_alteration_alone(place):
    origins = ["input", "constant"] if place in ("state", "lengths") else [None]
    for name in PLACES[place][0]:
        for origin in origins:
            source = Source({place: [name]}, state=origin, lengths=origin)
            try:
                imports_rightly(source)
            except Exception as error:
                error.add_note(str(source))
                raise


@pytest.mark.every_combination
@pytest.mark.parametrize("first_seed", backends.sample(range(0, 2000, 50), 0, 50))
def test_drawn_alterations(first_seed):
    loaded = []
    for seed in range(first_seed, first_seed + 50):
        try:
            loaded.append(imports_rightly(drawn(seed)))
        except Exception as error:
            error.add_note(f"Seed {seed}: {drawn(seed)}")
            raise
    assert set(loaded) == {True, False}


def recurrent(g, x, *more, cell="LSTM", width=3):
    """Adds a node of 5 units, and returns its y."""
    rows = 5 * {"LSTM": 4, "GRU": 3, "RNN": 1}[cell]
    weights = draw(1, rows, width), draw(1, rows, 5), draw(1, 2 * rows)
    return g.Squeeze(getattr(g, cell)(x, *weights, *more, hidden_size=5), [1])


def strided(g):
    """A front end that makes one step of 16."""
    pooled = g.MaxPool(g.Transpose("x", perm=[1, 2, 0]), kernel_shape=[1], strides=[16])
    return g.Transpose(pooled, perm=[2, 0, 1])


def export(model, *inputs):
    file, tensors = io.BytesIO(), tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(model, tensors, file, dynamo=False)
    return onnx.load_from_string(file.getvalue())


@exports
@pytest.mark.parametrize(
    ("front", "x"),
    [
        (torch.nn.Identity(), ROWS),
        (torch.nn.Identity(), ROWS[:1, :1]),
        (torch.nn.Embedding(9, 3), np.arange(8).reshape(2, 4)),
    ],
    ids=["alone", "one step of one row", "embedding"],
)
def test_a_batch_first_export_needs_its_layout(front, x):
    model = torch.nn.Sequential(front, torch.nn.LSTM(3, 5, batch_first=True))
    converted = convert.from_onnx(export(model, x))
    with pytest.raises(ValueError, match=r"does not record `time_major`.*batch_first=True"):
        jaxlstm.nnx.LSTM.from_converted(converted)
    layer, x = jaxlstm.nnx.LSTM.from_converted(converted, time_major=False), torch.from_numpy(x)
    assert_close(layer(front(x).detach().numpy()), model(x)[0].detach().numpy())


@exports
def test_a_computed_state_of_one_row_is_not_taken_for_a_learned_one():
    """With one row, every state is the same for all the rows."""

    class Conditioned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.rnn = torch.nn.Linear(3, 5), torch.nn.GRU(3, 5)

        def forward(self, x):
            return self.rnn(x, self.dense(x[:1]).tanh())[0]

    model, x = Conditioned().requires_grad_(False), np.ascontiguousarray(X[:, :1])
    layer = jaxlstm.nnx.GRU.from_converted(convert.from_onnx(export(model, x)))
    with pytest.raises(ValueError, match="always supplied its initial state"):
        layer(x)
    h = model.dense(torch.from_numpy(x[:1])).tanh()
    assert_close(layer(x, convert.to_carry(layer, h)), model(torch.from_numpy(x)).numpy())


@pytest.mark.parametrize(
    ("before", "shape", "is_recorded"),
    [
        pytest.param(lambda g: g.Relu("x"), "TB3", True, id="front end"),
        pytest.param(lambda g: g.Unsqueeze("x", [0]), "B3", True, id="one step"),
        pytest.param(lambda g: g.cut("x", 2, 1, 4), "TB7", True, id="some features"),
        pytest.param(
            lambda g: g.Tile(g.cut("x", 0, -1, END), [9, 1, 1]), "TB3", True, id="repeated"
        ),
        pytest.param(lambda g: g.Unsqueeze(g.Gather("x", -1), [0]), "TB3", True, id="last step"),
        pytest.param(lambda g: g.Reshape("x", [0, 0, 3]), "TB31", True, id="axes joined"),
        pytest.param(
            lambda g: g.Concat(g.cut("x", 2, 0, 1), "x", axis=2), "TB2", True, id="features joined"
        ),
        pytest.param(lambda g: g.Expand("x", [1, 1, 3]), "1B3", True, id="one step, expanded"),
        pytest.param(
            lambda g: g.cut(strided(g), 2, 0, END), "TB3", False, id="after a long stride"
        ),
        pytest.param(lambda g: g.Einsum("x", equation="btd->tbd"), "BT3", False, id="einsum"),
        pytest.param(
            lambda g: g.Reshape(g.Gemm(g.Reshape("x", [7, 3]), draw(3, 3)), [7, 1, 3]),
            "173",
            False,
            id="transpose merged into a dense layer",
        ),
        pytest.param(lambda g: g.swap(g.cut("x", 2, 1, 4)), "BT7", False, id="those, transposed"),
        pytest.param(lambda g: g.Relu(g.swap("x")), "BT3", False, id="transpose moved up"),
        pytest.param(lambda g: g.Transpose("x", perm=[2, 0, 1]), "B3T", False, id="channels first"),
        pytest.param(lambda g: g.Reshape("x", [-1, 1, 3]), "1T3", False, id="transpose as reshape"),
        pytest.param(
            lambda g: g.MatMul(recurrent(g, g.swap("x"), cell="GRU"), draw(5, 3)),
            "BT3",
            False,
            id="after a batch-major layer",
        ),
    ],
)
def test_when_the_layout_is_recorded(before, shape, is_recorded):
    g = Builder()
    y = recurrent(g, before(g))
    model = g.model({"x": (FLOAT, [int(n) if n.isdigit() else n for n in shape])}, [y])
    converted = convert.from_onnx(model, g.nodes[-2].name)
    assert converted.settings.get("time_major") is (True if is_recorded else None)
    assert [*converted.unset] == ["time_major"] * (not is_recorded)


@pytest.mark.parametrize(
    "before",
    [
        pytest.param(lambda g: g.flip("x", 0), id="flip"),
        pytest.param(lambda g: g.flip(g.MatMul("x", draw(3, 3)), 0), id="flip of a front end"),
        pytest.param(lambda g: g.cut("x", 0, 0, END, 2), id="stride"),
        pytest.param(lambda g: g.cut("x", 0, -100, END), id="the last hundred steps"),
        pytest.param(lambda g: g.Reshape("x", [-1, 1, 3]), id="rows joined"),
        pytest.param(lambda g: g.flip(strided(g), 0), id="flip after a long stride"),
        pytest.param(lambda g: g.Mul(g.flip("x", 0), 2.0), id="flip, scaled"),
        pytest.param(
            lambda g: g.DequantizeLinear(g.QuantizeLinear(g.flip("x", 0), 0.1), 0.1),
            id="flip, quantised",
        ),
        pytest.param(
            lambda g: g.roll(g.cut(g.MatMul("x", draw(3, 7)), 2, 0, 3), 0),
            id="roll of some features",
        ),
    ],
)
def test_reordered_input_is_the_callers_to_compute(before):
    g = Builder()
    x = before(g)
    model = g.model(TIME_MAJOR, [recurrent(g, x), x])
    with pytest.raises(ValueError, match=f"changes the order.*`input_name='{x}'`"):
        convert.from_onnx(model)
    with pytest.raises(ValueError, match=f"`input_name` must be '{x}'"):
        convert.from_onnx(model, input_name="x")
    y, reordered = run_runtime(model, x=X)
    assert_close(
        jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(model, input_name=x))(reordered), y
    )


@pytest.mark.parametrize("axes", [("B", "T"), ("B", None), (None, None)])
def test_time_and_batch_differ_whatever_else_names_the_batch(axes):
    """With as many steps as rows, a view in place of a transpose would seem to do nothing."""
    g = Builder()
    y = recurrent(g, g.Reshape("x", g.Shape(g.swap("x"))), "", "h")
    with pytest.raises(ValueError, match="changes the order"):
        convert.from_onnx(g.model({"h": (FLOAT, [1, "B", 5]), "x": (FLOAT, [*axes, 3])}, [y]))


def test_a_large_input_that_is_only_transposed():
    g = Builder()
    model = g.model({"x": (FLOAT, [10**4, 10**5, 3])}, [recurrent(g, g.swap("x"))])
    assert [*convert.from_onnx(model).unset] == ["time_major"]


@pytest.mark.parametrize(
    ("cells", "listed"),
    [
        (("RNN", "LSTM"), "cannot be read: 'RNN_0', RNN"),
        (("LSTM", "GRU"), "node=1: 'GRU_2', a GRU from 5 features to 5 units"),
    ],
)
def test_no_recurrent_node_is_left_out_unasked(cells, listed):
    g = Builder()
    hidden = recurrent(g, "x", cell=cells[0])
    model = g.model(TIME_MAJOR, [hidden, recurrent(g, hidden, cell=cells[1], width=5)])
    with pytest.raises(ValueError, match=f"(?s)several recurrent nodes.*{listed}"):
        convert.from_onnx(model)
    values, index = [X, *run_runtime(model, x=X)], cells.index("LSTM")
    layer = jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(model, 0))
    assert_close(layer(values[index]), values[index + 1])


def test_a_cell_written_as_a_loop_is_not_left_out_unasked():
    step, g = Builder(), Builder()
    h = step.Tanh(step.Add(step.MatMul("h", "kernel"), "frame"))
    body = step.model({"h": (FLOAT, None), "frame": (FLOAT, None)}, [h]).graph
    last = g.Scan("start", recurrent(g, "x"), body=body, num_scan_inputs=1)
    with pytest.raises(ValueError, match="cannot be read: 'Scan_2', Scan"):
        convert.from_onnx(g.model(TIME_MAJOR, [last]))


@pytest.mark.parametrize(
    ("place", "name", "argument"),
    [
        ("lengths", "halved", "seq_lengths"),
        ("state", "times a boolean mask", "initial_carry"),
        ("state", "dense", "initial_carry"),
    ],
)
def test_what_the_model_computes_the_layer_demands(place, name, argument):
    source = Source({place: [name]})
    converted = convert.from_onnx(source.build(), [0, 1])
    assert converted.settings["requires"] == (argument,)
    with pytest.raises(ValueError, match=argument):
        jaxlstm.nnx.LSTM.from_converted(converted)(source.feeds()["x"])


@pytest.mark.parametrize(
    ("slots", "is_demanded"), [((0, 1), False), ((1, 0), True), ((0, 0), True)]
)
def test_a_state_whose_parts_go_to_the_nodes_out_of_turn(slots, is_demanded):
    g, x = Builder(), "x"
    for width, slot in zip((3, 5), slots, strict=True):
        x = recurrent(g, x, "", g.cut("h", 0, slot, slot + 1), cell="GRU", width=width)
    converted = convert.from_onnx(g.model(TIME_MAJOR | {"h": (FLOAT, [2, "B", 5])}, [x]), [0, 1])
    assert converted.settings.get("requires", ()) == ("initial_carry",) * is_demanded


def test_lengths_that_each_node_computes_for_itself():
    def model(*divisors):
        g, x = Builder(), "x"
        for width, divisor in zip((3, 5), divisors, strict=True):
            x = recurrent(g, x, g.Cast(g.Div("n", divisor), to=INT32), width=width)
        return g.model(TIME_MAJOR | {"n": (INT64, ["B"])}, [x])

    layer = jaxlstm.nnx.LSTM.from_converted(convert.from_onnx(model(2, 2), [0, 1]))
    (y,) = run_runtime(model(2, 2), x=X, n=LENGTHS.astype(np.int64) * 2)
    assert_close(layer(X, seq_lengths=LENGTHS), y)
    with pytest.raises(ValueError, match="differ in `sequence_lens`"):
        convert.from_onnx(model(2, 3), [0, 1])


class Cached(torch.nn.Module):
    """Each layer writes its final state into the cache, from which the next takes its own."""

    def __init__(self, slots):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.GRU(3, UNITS), torch.nn.GRU(UNITS, UNITS)])
        self.slots = slots

    def forward(self, x, cache):
        cache = cache.clone()
        for layer, slot in zip(self.layers, self.slots, strict=True):
            x, cache[slot : slot + 1] = layer(x, cache[slot : slot + 1])
        return x, cache


@exports
def test_a_cache_of_states_that_is_updated_in_place():
    cache = draw(2, 4, UNITS)
    model = export(Cached([0, 1]), X, cache)
    converted = convert.from_onnx(model, [0, 1])
    assert "requires" not in converted.settings
    layer = jaxlstm.nnx.GRU.from_converted(converted)
    carry, y = layer(X, convert.to_carry(layer, cache), return_carry=True)
    feeds = dict(zip((value.name for value in model.graph.input), (X, cache), strict=True))
    assert_close((y, convert.from_carry(layer, carry)), run_runtime(model, **feeds))
    with pytest.raises(ValueError, match=r"`initial_h` of node .* comes from another"):
        convert.from_onnx(export(Cached([0, 0]), X, cache), [0, 1])
