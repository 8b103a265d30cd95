"""A stack of two LSTM nodes, with chosen operators at each place around them."""

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models import draw

STEPS, ROWS, WIDTH, UNITS = 14, 3, 4, 5  # more steps than the reader tries
FLOAT, HALF, DOUBLE, INT32, INT64 = (
    getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64")
)
END = np.iinfo(np.int64).max


class Builder:
    """`g.Add(a, 1.0)` adds a node and returns the name of its output."""

    def __init__(self):
        self.nodes, self.stored = [], []

    def __getattr__(self, operator):
        def add(*inputs, **attributes):
            output = f"{operator}_{len(self.nodes)}"
            names = [value if isinstance(value, str) else self.store(value) for value in inputs]
            self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
            return output

        return add

    def store(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"stored_{len(self.stored)}"))
        return self.stored[-1].name

    def cut(self, value, axis, start, end, step=1):
        return self.Slice(value, [start], [end], [axis], [step])

    def flip(self, value, axis):
        return self.cut(value, axis, -1, -END, -1)

    def roll(self, value, axis):
        return self.Concat(self.cut(value, axis, 1, END), self.cut(value, axis, 0, 1), axis=axis)

    def swap(self, value):
        return self.Transpose(value, perm=[1, 0, 2])

    def size(self, value, axis):
        return self.Shape(value, start=axis, end=axis + 1)

    def model(self, inputs, outputs, opset=17):
        """`inputs` has each one's type and shape."""
        declared = [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()]
        results = [*map(helper.make_empty_tensor_value_info, outputs)]
        graph = helper.make_graph(self.nodes, "test", declared, results, self.stored)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]
        )


def _if_long(g, value):
    """A flip that only a sequence of more than 10 steps gets."""
    long, short = Builder(), Builder()
    steps = [g.store([n]) for n in (-1, -END, 0, -1)]
    long.nodes.append(helper.make_node("Slice", [value, *steps], [f"{value}.long"]))
    short.nodes.append(helper.make_node("Identity", [value], [f"{value}.short"]))
    branches = {
        name: helper.make_graph(
            branch.nodes,
            name,
            [],
            [helper.make_tensor_value_info(branch.nodes[0].output[0], FLOAT, None)],
        )
        for name, branch in [("then_branch", long), ("else_branch", short)]
    }
    return g.If(g.Greater(g.size(value, 0), [10]), **branches)


# Each takes the builder and a value with three axes. These must never cause a refusal.
HARMLESS = {
    "identity": lambda g, v: g.Identity(v),
    "dropout": lambda g, v: g.Dropout(v, 0.5),
    "widened": lambda g, v: g.Cast(g.Cast(v, to=DOUBLE), to=FLOAT),
    "transposed twice": lambda g, v: g.swap(g.swap(v)),
    "flipped twice": lambda g, v: g.flip(g.flip(v, 0), 0),
    "whole slice": lambda g, v: g.cut(v, 1, 0, END),
    "reshaped and back": lambda g, v: g.Reshape(g.Flatten(v, axis=2), g.Shape(v)),
    "cut and joined": lambda g, v: g.Concat(g.cut(v, 2, 0, 1), g.cut(v, 2, 1, END), axis=2),
}
UNITY = {
    "times one": lambda g, v: g.Mul(v, 1.0),
    "negated twice": lambda g, v: g.Neg(g.Neg(v)),
}
COMPUTING = {
    "doubled": lambda g, v: g.Add(v, v),
    "shifted": lambda g, v: g.Add(v, 0.25),
    "relu": lambda g, v: g.Relu(v),
    "clamped": lambda g, v: g.Clip(v, -0.3, 0.3),
    "clamped far out": lambda g, v: g.Clip(v, -1.2, 1.2),
    "rounded": lambda g, v: g.Cast(g.Cast(v, to=HALF), to=FLOAT),
    "masked": lambda g, v: g.Where(g.Greater(v, -0.2), v, 0.0),
    "scaled by the length": lambda g, v: g.Div(v, g.Cast(g.size("x", 0), to=FLOAT)),
}
REORDERING = {
    "first axis flipped": lambda g, v: g.flip(v, 0),
    "second axis flipped": lambda g, v: g.flip(v, 1),
    "features flipped": lambda g, v: g.flip(v, 2),
    "first axis rolled": lambda g, v: g.roll(v, 0),
    "features rolled": lambda g, v: g.roll(v, 2),
    "viewed as transposed": lambda g, v: g.swap(g.Reshape(v, g.Shape(g.swap(v)))),
    "gathered backwards": lambda g, v: g.Gather(
        v, g.Range(g.Sub(g.Squeeze(g.size(v, 0)), 1), -1, -1), axis=0
    ),
}
IN_TIME = {
    "last ten steps twice": lambda g, v: g.Concat(
        g.cut(v, 0, -10, END), g.cut(v, 0, 0, -10), axis=0
    ),
    "flipped if long": _if_long,
    "flipped within lengths": lambda g, v: g.ReverseSequence(v, "n", batch_axis=1, time_axis=0),
}
OF_STATES = {
    "times a boolean mask": lambda g, v: g.Mul(v, g.Unsqueeze(g.Cast("keep", to=FLOAT), [1])),
    "reset by a boolean mask": lambda g, v: g.Where(g.Unsqueeze("keep", [1]), v, 0.0),
    "dense": lambda g, v: g.MatMul(v, draw(UNITS, UNITS)),
    "times zero": lambda g, v: g.Mul(v, 0.0),
}
HARMLESS_LENGTHS = {
    "identity": HARMLESS["identity"],
    "reshaped": lambda g, n: g.Reshape(g.Unsqueeze(n, [1]), [-1]),
}
OF_LENGTHS = {
    "halved": lambda g, n: g.Div(g.Add(n, 1), 2),
    "made even": lambda g, n: g.Mul(g.Div(n, 2), 2),
    "less one": lambda g, n: g.Max(g.Sub(n, 1), 1),
    "at most ten": lambda g, n: g.Min(n, 10),
    "flipped": lambda g, n: g.flip(n, 0),
    "the longest": lambda g, n: g.Expand(g.ReduceMax(n), g.Shape(n)),
}

# For each place, its alterations, and those of them with which a model must still load.
_SAME = HARMLESS | UNITY
PLACES: dict[str, tuple[dict[str, Callable], set[str]]] = {
    "front end": (COMPUTING | UNITY, {*COMPUTING, *UNITY}),
    "input": (HARMLESS | REORDERING | IN_TIME, {*HARMLESS}),
    "weights": (
        _SAME | COMPUTING | REORDERING,
        {*_SAME, *COMPUTING, *REORDERING} - {"scaled by the length"},
    ),
    "state": (_SAME | COMPUTING | REORDERING | OF_STATES, {*_SAME}),
    "lengths": (HARMLESS_LENGTHS | OF_LENGTHS, {*HARMLESS_LENGTHS}),
    "between": (_SAME | COMPUTING | REORDERING | IN_TIME, {*_SAME}),
}


@dataclasses.dataclass
class Source:
    """`state` and `lengths` are "input", "constant" or None."""

    alterations: dict[str, list[str]]
    is_batch_major: bool = False
    state: str | None = "input"
    lengths: str | None = "input"

    @property
    def must_load(self):
        return all({*names} <= PLACES[place][1] for place, names in self.alterations.items())

    def build(self):
        """Its outputs are y, the front end's result, and any state and lengths of the nodes."""
        g = Builder()

        def altered(place, value):
            for name in self.alterations.get(place, ()):
                value = PLACES[place][0][name](g, value)
            return value

        front = g.Identity(altered("front end", "x"))
        x = altered("input", g.swap(front) if self.is_batch_major else front)
        state = lengths = ""
        if self.state:
            shape = g.Concat([2], g.size(x, 1), [UNITS], axis=0)
            state = "h" if self.state == "input" else g.Expand(draw(2, 1, UNITS), shape)
            state = g.Identity(altered("state", state))
        if self.lengths:
            lengths = "n" if self.lengths == "input" else g.Expand(g.size(x, 0), g.size(x, 1))
            lengths = g.Cast(altered("lengths", lengths), to=INT32)
        for index, width in enumerate([WIDTH, UNITS]):
            kernel = altered("weights", g.store(draw(1, 4 * UNITS, width)))
            recurrent_kernel, bias = draw(index + 1, 4 * UNITS, UNITS)[-1:], draw(1, 8 * UNITS)
            h = g.cut(state, 0, index, index + 1) if state else ""
            y = g.Squeeze(
                g.LSTM(x, kernel, recurrent_kernel, bias, lengths, h, hidden_size=UNITS), [1]
            )
            x = y if index else altered("between", y)
        outer = ["batch", "time"] if self.is_batch_major else ["time", "batch"]
        inputs = {
            "x": (FLOAT, [*outer, WIDTH]),
            "h": (FLOAT, [2, "batch", UNITS]),
            "n": (INT64, ["batch"]),
            "keep": (onnx.TensorProto.BOOL, ["batch"]),
        }
        y = g.swap(x) if self.is_batch_major else x
        return g.model(inputs, [y, front, state or g.Identity("h"), lengths or g.Identity("n")])

    def feeds(self):
        x = draw(STEPS, ROWS, WIDTH) * 2
        return {
            "x": np.ascontiguousarray(x.swapaxes(0, 1)) if self.is_batch_major else x,
            "h": draw(2, ROWS, UNITS) * 2,
            "n": np.array([STEPS, 3, 11]),
            "keep": np.array([True, False, True]),
        }


def drawn(seed):
    random = np.random.default_rng(seed)

    def pick(options, count=1):
        return [options[i] for i in random.integers(len(options), size=count)]

    alterations = {}
    for place in pick([*PLACES], count=random.integers(1, 5)):
        # Most are harmless, or nearly every model would be refused.
        everything, harmless = PLACES[place]
        alterations[place] = pick(sorted(harmless)) + pick([*everything], random.integers(2))
        random.shuffle(alterations[place])
    return Source(alterations, *pick([False, True]), *pick(["input", "constant", None], count=2))
