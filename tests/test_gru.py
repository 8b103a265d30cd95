"""What only the GRU has. test_recurrence.py has what it shares with the LSTM."""

import pickle

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import Backend, targets
from oracle import assert_close, assert_equal, check, problem

import jaxlstm

MASKING = ("seq_lengths", "mask", "reset")
ACTIVATIONS = [("hard_sigmoid", "relu"), (("scaled_tanh", 0.8, -1.3), ("elu", 0.5))]
X, W, H = problem(5, 3, 4, 6, cell="gru").args
LSTM = problem(5, 3, 4, 6)


def gru_problem(*sizes, **options):
    return problem(*sizes, **{"masking": MASKING, "cell": "gru"} | options)


@pytest.mark.parametrize("activations", [("sigmoid", "tanh"), *ACTIVATIONS], ids=str)
@pytest.mark.parametrize("reset_after", [True, False])
def test_oracle_against_finite_differences(activations, reset_after):
    p = gru_problem(6, 3, 4, 5, np.float64, activations=activations, reset_after=reset_after)
    oracle.check_against_finite_differences(p)


@pytest.mark.parametrize(
    ("activations", "dtype"),
    [
        (ACTIVATIONS[0], jnp.float32),
        (("softsign", "tanh"), jnp.bfloat16),
        (ACTIVATIONS[1], jnp.float32),
    ],
    ids=str,
)
def test_activations(exact_backend, activations, dtype):
    check(exact_backend, gru_problem(5, 7, 6, 19, dtype, activations=activations))


def test_activations_on_each_cuda_kernel(general_kernel):
    check(general_kernel, gru_problem(5, 11, 6, 37, jnp.float16, activations=("softsign", "tanh")))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": jnp.bfloat16, "reverse": True},
        {"activations": ACTIVATIONS[0], "checkpoint_every": 2},
    ],
    ids=str,
)
def test_the_older_form(options):
    p = gru_problem(5, 3, 4, 7, reset_after=False, **options)
    check(Backend("xla"), p)
    if "checkpoint_every" not in options:  # whose segments are a loop of XLA's
        check(Backend("simd"), p)


def test_what_runs():
    assert jaxlstm.explain(X, W, platform="cpu").implementation == "simd"
    text = (
        jax.jit(jax.grad(lambda w: jaxlstm.gru(X, w)[1].sum()))
        .trace(W)
        .lower(lowering_platforms=("cpu",))
        .as_text()
    )
    assert targets(text) == ["simd_gru_forward", "simd_gru_backward"]
    large = gru_problem(20, 8, 32, 32)
    older = jaxlstm.explain(large.x, large.weights, reset_after=False, platform="cpu")
    assert str(older).startswith("simd: no kernel has `reset_after=False`, so it runs in `jaxlstm.")
    with pytest.raises(ValueError, match=r"'cuda'.*`reset_after=False`"):
        jaxlstm.gru(X, W, reset_after=False, implementation="cuda")
    with backends.use("onednn"), pytest.raises(ValueError, match=r"'onednn'.*only the LSTM"):
        jaxlstm.gru(X, W, implementation="onednn")


@pytest.mark.parametrize(
    "absent", [["bias"], ["recurrent_bias"], ["bias", "recurrent_bias"]], ids=str
)
def test_an_absent_bias_is_zero(absent):
    without, zeros = (W._replace(**dict.fromkeys(absent, v)) for v in (None, np.zeros_like(W.bias)))
    assert_close(jaxlstm.gru(X, without, H), oracle.layer(X, zeros, H))


@pytest.mark.parametrize("label", backends.ONE_OF_EACH)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_chunks_equal_the_whole_sequence(label, dtype):
    x, weights, h = problem(8, 3, 4, 6, dtype, cell="gru").args
    with backends.use(label) as backend:
        middle, first = backend.layer(x[:, :4], weights, h)
        final, second = backend.layer(x[:, 4:], weights, middle)
        assert_equal((final, jnp.concatenate([first, second], 1)), backend.layer(x, weights, h))
    assert (final.dtype, second.dtype) == (jnp.float32, dtype)
    assert jax.typeof(jaxlstm.zero_carry(weights, 3)) == jax.typeof(final)


def test_a_closed_update_gate_keeps_every_bit_of_the_state(exact_backend):
    weights = W._replace(bias=np.repeat(np.float32([0, 200, 0]), 6))
    assert_equal(exact_backend.layer(X, weights, H)[0], H)


def test_training_holds_no_more_than_the_lstm_s():
    def temporaries(cell):
        p = problem(64, 16, 32, 32, cell=cell)
        loss = jax.grad(lambda x, w: (backend.layer(x, w)[1] ** 2).sum(), (0, 1))
        return jax.jit(loss).lower(p.x, p.weights).compile().memory_analysis().temp_size_in_bytes

    with backends.use("simd") as backend:
        joined_bias = 4 * 32 * 4  # bytes; the GRU makes one of its two, and splits its gradient
        assert temporaries("gru") - 2 * joined_bias <= temporaries("lstm")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"weights": LSTM.weights},
            TypeError,
            "must be a jaxlstm.GRUWeights, but is a LSTMWeights",
        ),
        (
            {"weights": jaxlstm.GRUWeights(*LSTM.weights[:3])},
            ValueError,
            r"\[H, 3H\], but has \(6, 24\).*for an LSTM, and this is a GRU",
        ),
        ({"weights": W._replace(recurrent_kernel=W[1].T)}, ValueError, "recurrent_kernel.*PyTorch"),
        ({"weights": W._replace(kernel=LSTM.weights.kernel)}, ValueError, r"\[D, 18\].*\(4, 24\)"),
        (
            {"weights": W._replace(recurrent_bias=H[0])},
            ValueError,
            r"recurrent_bias.*\(18,\).*\(6,\)",
        ),
        ({"carry": LSTM.carry}, TypeError, "`carry` must be one array, h, in a GRU.*an LSTM's"),
        ({"carry": H[:1]}, ValueError, r"`carry` must have shape \(3, 6\).*\(1, 6\)"),
        ({"activations": ("sigmoid", "tanh", "tanh")}, ValueError, "must have two entries"),
        ({"reset_after": 1}, TypeError, "`reset_after` must be True or False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        jaxlstm.gru(**{"x": X, "weights": W} | change)


def test_the_lstm_refuses_the_gru_s_weights():
    with pytest.raises(TypeError, match=r"must be a jaxlstm.LSTMWeights, but is a GRUWeights"):
        jaxlstm.lstm(X, W)
    with pytest.raises(ValueError, match="for a GRU, and this is an LSTM"):
        jaxlstm.lstm(X, jaxlstm.LSTMWeights(*W[:3]))


def test_the_weights_are_pickled_and_exported_under_their_public_name():
    assert pickle.dumps(W, 0).count(b"cjaxlstm\nGRUWeights") == 1
    assert_equal(pickle.loads(pickle.dumps(W)), W)
    exporter = jax.export.export(jax.jit(jaxlstm.gru), disabled_checks=jaxlstm.export_checks())
    program = jax.export.deserialize(exporter(X, W, H).serialize())
    assert_close(program.call(X, W, H), oracle.layer(X, W, H))
