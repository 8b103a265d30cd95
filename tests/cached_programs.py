"""Sharded programs that differ in one option each. As a script, it runs them all and checks them.

Each has the same name and, where the option allows, the same types, so that only the inside of our
call tells it from its neighbours.
"""

import functools
import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracle import assert_close, problem

import jaxlstm
from jaxlstm._int8_product.api import int8_product
from jaxlstm._runtime import int8

SIZE = 4  # of every axis, so that a change of layout changes no shape
RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 3, (SIZE,) * 3).astype(np.float32)
SQUARE, FLAGS = X[0] - 1.5, X[1] > 1.5
LABELS, LENGTHS = RNG.integers(0, SIZE, (SIZE, SIZE)), np.int32([4, 1, 3, 2])
LSTM, GRU = (problem(1, 1, SIZE, SIZE, cell=cell).weights for cell in ("lstm", "gru"))

SIMD = {"implementation": ["simd"]}
NATIVE = {"implementation": ["simd", "auto"]}
PRECISION = {"precision": ["highest"]}
STEP = NATIVE | PRECISION | {"mask": [FLAGS[0]], "reset": [FLAGS[0]]}
SEQUENCE = STEP | {
    "seq_lengths": [LENGTHS],
    "mask": [FLAGS],
    "reset": [FLAGS],
    "reverse": [True],
    "time_major": [True],
    "checkpoint_every": [2],
    "return_sequences": [False],
}
OF_LSTM = {
    "cell_clip": [0.1, 0.2],
    "activations": [("sigmoid", ("elu", alpha), "tanh") for alpha in (0.5, 2.0)],
}
OF_GRU = {"activations": [("sigmoid", "relu")], "reset_after": [True]}  # False has no kernel
SOFTMAX = NATIVE | {
    "axis": [1],
    "where": [FLAGS[0]],
    "lengths": [LABELS + 1],
    "temperature": [2.0],
    "dtype": [jnp.float16],
}
LOSS = NATIVE | {
    "label_smoothing": [0.1, 0.2],
    "z_loss": [0.1, 0.2],
    "reduction": ["sum"],
    "class_weights": [X[0, 0]],
    "where": [FLAGS],
}
ZERO = jax.tree.map(np.asarray, jaxlstm.zero_carry(LSTM, SIZE))


def on_x(function, *args):
    return function, lambda x, **options: function(x, *args, **options)


def on_a_frame(function, *args):
    return function, lambda x, **options: function(x[:, 0], *args, **options)


def scanned(x, length=None, **options):
    """The rows are sharded, and the options change nothing but the inside of the native call."""
    matrix, xs = jnp.tile(SQUARE, (16, 16)) / 16, jnp.tile(x.swapaxes(0, 1), (8, 1, 16))
    squash = jnp.sin if length else jnp.tanh
    return jaxlstm.scan(lambda h, x: (squash(h @ matrix + x),) * 2, xs[0], xs, length, **options)


# For each public function: how to call it, and the values to try for each option.
FAMILIES = [
    (*on_x(jaxlstm.lstm, LSTM), SEQUENCE | OF_LSTM),
    (*on_x(jaxlstm.gru, GRU), SEQUENCE | OF_GRU),
    (*on_a_frame(jaxlstm.lstm_step, LSTM, ZERO), STEP | OF_LSTM),
    (*on_a_frame(jaxlstm.gru_step, GRU, ZERO.h), STEP | OF_GRU),
    *((*on_x(f), SOFTMAX) for f in (jaxlstm.softmax, jaxlstm.log_softmax, jaxlstm.softmin)),
    (*on_x(jaxlstm.cross_entropy, LABELS), LOSS | {"ignore_index": [1], "axis": [1]}),
    (*on_x(jaxlstm.soft_cross_entropy, X / X.sum(-1, keepdims=True)), LOSS | {"axis": [1]}),
    (
        *on_x(jaxlstm.linear_cross_entropy, SQUARE, LABELS),
        LOSS
        | PRECISION
        | {"ignore_index": [1], "chunk_size": [2], "transposed": [True], "soft_cap": [0.5, 2.0]},
    ),
    (jaxlstm.scan, scanned, NATIVE | {"length": [8 * SIZE], "reverse": [True], "unroll": [2]}),
    *((*on_x(getattr(jaxlstm.vecmath, name)), SIMD) for name in jaxlstm.vecmath.__all__),
]


def gradient(call):
    def total(x, **options):
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(call(x, **options)))

    return jax.grad(total)


def quantized(x, implementation, reverse=False):
    on = {"implementation": implementation}
    y = jaxlstm.lstm(x, jaxlstm.quantize(LSTM), reverse=reverse, **on)[1]
    return int8_product(y, int8.quantize("kernel", jnp.asarray(SQUARE)), **on)


def programs():
    for function, call, options in FAMILIES:
        for name, values in options.items():
            for index, value in enumerate(values):
                yield f"{function.__name__} {name} {index}", call, {name: value}
        for name in options.keys() & {"cell_clip", "z_loss"} if "step" not in str(function) else ():
            for value in options[name]:
                yield f"gradient of {function.__name__} {value}", gradient(call), {name: value}
    for reverse in (False, True):
        yield f"int8 {reverse}", quantized, {"reverse": reverse}


def main(path, is_first):
    """The first process saves plain JAX's results on one device, and the second reads them."""
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows")))
    expected, labels, events = {} if is_first else np.load(path), {}, []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for name, call, options in list(programs())[:: 1 if is_first else -1]:
        program = functools.partial(call, **{"implementation": "simd"} | options)
        if is_first:
            plain = jax.tree.leaves(jax.jit(functools.partial(program, implementation="xla"))(X))
            expected |= {f"{name} {i}": np.asarray(array) for i, array in enumerate(plain)}
        lowered = jax.jit(program).lower(x)
        events.clear()
        for i, array in enumerate(jax.tree.leaves(lowered.compile()(x))):
            try:
                assert_close(np.asarray(array), expected[f"{name} {i}"], array.dtype, floor=1)
            except AssertionError as error:
                raise AssertionError(name) from error
        assert is_first or "/jax/compilation_cache/cache_hits" in events, name
        labels[name] = re.findall(r'jaxlstm_call = "(\w+)"', lowered.as_text())
    if is_first:
        np.savez(path, **expected)
    print(json.dumps(labels))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "first")
