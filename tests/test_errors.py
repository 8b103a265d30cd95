"""Bad arguments are refused in Python, and bad buffers in the handlers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import problem

import jaxlstm
from jaxlstm._cells.lstm import LSTM
from jaxlstm._runtime import extension

pytestmark = pytest.mark.every_combination

X, W, CARRY = problem(5, 3, 4, 6).args


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.astype(np.int32)}, TypeError, "`x` must be float32.*int32"),
        ({"x": X.astype(np.complex64)}, TypeError, "`x` must be float32.*complex64"),
        ({"x": "text"}, TypeError, "`x` must be an array.*str"),
        ({"x": None}, TypeError, "`x` must be an array.*None"),
        ({"x": X[0, 0]}, ValueError, r"`x` must have shape \[\*batch, T, D\].*\(4,\)"),
        ({"x": X[..., :3]}, ValueError, r"`x`.*size 4.*`weights.kernel`.*\(3, 5, 3\)"),
        ({"weights": tuple(W)}, TypeError, "`weights` must be a jaxlstm.LSTMWeights.*tuple"),
        ({"weights": W._replace(kernel=W.kernel.T)}, ValueError, r"`weights.kernel`.*\(24, 4\)"),
        ({"weights": W._replace(recurrent_kernel=W[1].T)}, ValueError, "recurrent_kernel.*PyTorch"),
        ({"weights": W._replace(bias=W.bias[:6])}, ValueError, r"`weights.bias`.*\(24,\).*\(6,\)"),
        ({"weights": W._replace(bias=np.arange(24))}, TypeError, "`weights.bias` must be float"),
        (
            {"weights": W._replace(peephole=np.ones(18))},
            ValueError,
            "`weights.peephole` must have shape",
        ),
        ({"weights": W._replace(projection=np.ones(6))}, ValueError, "`weights.projection`"),
        (
            {"weights": W._replace(projection=np.ones((6, 2)))},
            ValueError,
            "recurrent_kernel.*projection",
        ),
        ({"activations": "tanh"}, ValueError, "`activations` must have three"),
        ({"activations": ("gelu", "tanh", "tanh")}, ValueError, r"`activations.0.`.*'gelu'"),
        (
            {"activations": ("relu", jnp.sin, "tanh")},
            ValueError,
            r"`activations.1.` must be a name",
        ),
        ({"activations": ("relu", "tanh", "affine")}, ValueError, "'affine'.*no defaults"),
        ({"activations": (("relu", 1), "tanh", "tanh")}, ValueError, "'relu' takes no parameter"),
        ({"activations": (("elu", np.nan), "tanh", "tanh")}, ValueError, "a finite alpha"),
        ({"cell_clip": 0}, ValueError, "`cell_clip` must be a positive"),
        ({"cell_clip": np.nan}, ValueError, "`cell_clip` must be a positive"),
        ({"checkpoint_every": 0}, ValueError, "`checkpoint_every` must be at least 1"),
        ({"checkpoint_every": 2.0}, TypeError, "`checkpoint_every` must be an integer"),
        ({"carry": CARRY.c}, TypeError, r"`carry` must be a pair \(c, h\).*ndarray"),
        ({"carry": (*CARRY, CARRY.c)}, TypeError, "`carry` must be a pair.*tuple of 3"),
        ({"carry": (CARRY.c, CARRY.h[:1])}, ValueError, r"`carry.h`.*\(3, 6\).*\(1, 6\)"),
        ({"seq_lengths": np.ones(3)}, TypeError, "`seq_lengths` must be integer.*float"),
        ({"seq_lengths": np.ones(5, int)}, ValueError, r"`seq_lengths`.*\(3,\).*\(5,\)"),
        ({"mask": np.ones((3, 5))}, TypeError, "`mask` must be boolean.*float"),
        ({"reset": np.ones((3, 5), np.complex64)}, TypeError, "`reset` must be boolean.*complex"),
        ({"mask": np.ones(3, bool)}, ValueError, r"`mask`.*\(3, 5\).*\(3,\)"),
        ({"reset": np.ones((5, 3), bool)}, ValueError, r"`reset`.*\(3, 5\).*\(5, 3\).*time_major"),
        ({"reverse": "yes"}, TypeError, "`reverse` must be True or False.*'yes'"),
        ({"reverse": np.ones(3, bool)}, TypeError, r"`reverse` must be a boolean scalar.*\(3,\)"),
        ({"time_major": 1}, TypeError, "`time_major` must be True or False"),
        ({"precision": "exact"}, ValueError, "`precision` must be.*'exact'"),
        ({"implementation": "fast"}, ValueError, "`implementation` must be one of.*'fast'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("function", [jaxlstm.lstm, jaxlstm.explain])
def test_bad_argument(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"x": X, "weights": W} | change)


def test_bad_step():
    with pytest.raises(ValueError, match=r"`x_t`.*`weights.kernel`.*\(3, 2\)"):
        jaxlstm.lstm_step(X[:, 0, :2], W, CARRY)
    with pytest.raises(ValueError, match=r"`reset` must have shape \(3,\).*`x_t`.*\(3, 1\)"):
        jaxlstm.lstm_step(X[:, 0], W, CARRY, reset=np.ones((3, 1), bool))


def test_bad_zero_carry():
    with pytest.raises(TypeError, match=r"`dtype` must be float32.*int32"):
        jaxlstm.zero_carry(W, 3, jnp.int32)
    with pytest.raises(ValueError, match=r"`batch_shape`.*-1"):
        jaxlstm.zero_carry(W, (-1,))
    with pytest.raises(TypeError, match=r"`batch_shape`.*2.5"):
        jaxlstm.zero_carry(W, 2.5)


CELL = LSTM().attributes() | {"peepholes": False, "projected": False}
ARGUMENTS = [X, *W[:3], *CARRY, np.ones((3, 5), np.uint8), np.False_]
RESULTS = [np.zeros((3, 5, 6), np.float32), *CARRY]


def replaced(arrays, index, *values):
    return [*arrays[:index], *values, *arrays[index + 1 :]]


@pytest.mark.parametrize(
    ("arguments", "results", "message"),
    [
        (replaced(ARGUMENTS, 0, X[0]), RESULTS, r"x must have 3 axes, but is \[5, 4\]"),
        (replaced(ARGUMENTS, 0, X.astype(np.int32)), RESULTS, "x must be F32, BF16 or F16"),
        (replaced(ARGUMENTS, 0, X[:, :0]), RESULTS, "must not be 0"),
        (replaced(ARGUMENTS, 1, W.kernel[:3]), RESULTS, r"kernel must be \[4, 24\].*\[3, 24\]"),
        (replaced(ARGUMENTS, 3, W.bias.astype(np.float16)), RESULTS, "bias must be F32.*F16"),
        (replaced(ARGUMENTS, 5, CARRY.h[:1]), RESULTS, r"h must be \[3, 6\]"),
        (ARGUMENTS[:-1], RESULTS, "reverse is missing"),
        ([*ARGUMENTS, X], RESULTS, "expected 8 arguments"),
        (ARGUMENTS, replaced(RESULTS, 0, X), r"y must be \[3, 5, 6\]"),
        (ARGUMENTS, RESULTS[1:], "first result must have at least 3 axes"),
        ([np.stack([a] * 2) for a in ARGUMENTS], [np.stack([a] * 3) for a in RESULTS], "x must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["simd", "onednn"])
def test_handlers_check_their_buffers(name, arguments, results, message):
    if reason := jaxlstm.features().missing.get(name):
        pytest.skip(reason)
    call = extension.ffi_call(f"jaxlstm_{name}_lstm_inference", results)
    cpu = jax.default_device(jax.devices("cpu")[0])
    with cpu, pytest.raises(Exception, match=f"INVALID_ARGUMENT: jaxlstm: .*{message}"):
        jax.block_until_ready(call(*arguments, time_major=False, **CELL))


def test_sizes_past_a_limit_are_refused_before_any_allocation():
    def lower(function, *shape):
        jax.jit(function).trace(jax.ShapeDtypeStruct(shape, jnp.float32)).lower(
            lowering_platforms=("cpu",)
        )

    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 steps"):
        lower(lambda x: jaxlstm.lstm(x, W), 2**31, 4)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 classes"):
        lower(lambda x: jaxlstm.cross_entropy(x, 0), 2**31)
    with pytest.raises(ValueError, match=r"`lengths`.*2\*\*31"):
        lower(lambda x: jaxlstm.softmax(x, lengths=3), 2**31)
    if "onednn" in jaxlstm.features().implementations:
        with pytest.raises(ValueError, match=r"onednn.*2\*\*31"):
            lower(lambda x: jaxlstm.lstm(x, W, implementation="onednn"), 2**20, 100, 4)
        with pytest.raises(ValueError, match=r"onednn.*2\*\*31"):
            lower(lambda x: jaxlstm.softmax(x, implementation="onednn"), 2**20, 2**11)
