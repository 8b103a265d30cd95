"""`gates_and_states`, against the equations in PyTorch and its gradients."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from oracle import assert_close, problem, wide

import jaxlstm


def in_torch(x, weights, carry):
    """The values at each step of time-major input."""
    steps, (*_, h) = [], carry
    c = carry[0]
    for x_t in x:
        from_x, from_h = x_t @ weights.kernel + weights.bias, h @ weights.recurrent_kernel
        if isinstance(weights, jaxlstm.GRUWeights):
            (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, -1), (from_h + weights[3]).chunk(3, -1)
            r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
            n = (xn + r * hn).tanh()
            h = torch.lerp(n, h, z)
            steps.append({"r": r, "z": z, "n": n, "h": h})
            continue
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        peephole = torch.zeros(3, 1) if weights.peephole is None else weights.peephole
        i, f, g = (i + peephole[0] * c).sigmoid(), (f + peephole[1] * c).sigmoid(), g.tanh()
        c = f * c + i * g
        o = (o + peephole[2] * c).sigmoid()
        h = o * c.tanh() if weights.projection is None else o * c.tanh() @ weights.projection
        steps.append({"i": i, "f": f, "g": g, "o": o, "c": c, "h": h})
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}


@pytest.mark.parametrize(
    "options", [{}, {"cell": "gru"}, {"peepholes": True, "outputs": 2}], ids=str
)
def test_values_and_gradients(options):
    p = problem(6, 3, 4, 5, time_major=True, **options)
    x, weights, carry = tensors = jax.tree.map(
        lambda a: torch.tensor(a, requires_grad=True), wide(p.args)
    )
    expected = in_torch(x, weights, jax.tree.leaves(carry))
    rng = np.random.default_rng(0)
    cotangents = {name: rng.normal(size=a.shape).astype(np.float32) for name, a in expected.items()}
    sum((expected[name] * torch.tensor(cotangents[name])).sum() for name in expected).backward()

    @jax.jit
    def call(*args):
        values, pull_back = jax.vjp(lambda *a: jaxlstm.gates_and_states(*a, **p.options), *args)
        return values, pull_back(cotangents)

    values, gradients = call(*p.args)
    assert_close(values, {name: value.detach() for name, value in expected.items()})
    assert_close(gradients, jax.tree.map(lambda tensor: tensor.grad, tensors))


@pytest.mark.parametrize(
    "options",
    [
        {"activations": ("hard_sigmoid", "relu", "softsign"), "cell_clip": 0.5},
        {"cell": "gru", "activations": ("hard_sigmoid", "relu")},
        {"cell": "gru", "reset_after": False},
    ],
    ids=str,
)
def test_any_cell_in_reverse_with_skipped_steps(options):
    p = problem(6, 3, 4, 5, masking=["seq_lengths", "mask", "reset"], reverse=True, **options)
    values = jaxlstm.gates_and_states(*p.args, **p.options)
    (_, y), _ = p.expected()
    assert_close(values["h"], y)
    is_live = p.options["mask"] & (np.arange(6) < p.options["seq_lengths"][:, None])
    for name, value in wide(values).items():
        assert not value[~is_live].any()
        assert value[is_live].any()
        assert name not in "iforz" or (value.min() >= 0 and value.max() <= 1)
    assert np.abs(values.get("c", 0)).max() <= 0.5


def test_a_layer_gives_them_for_each_direction():
    layer = jaxlstm.nnx.LSTM(
        4, 5, num_layers=2, bidirectional=True, dropout_rate=0.5, rngs=nnx.Rngs(0)
    )
    x, lengths = problem(6, 3, 4, 5).x, np.array([6, 2, 4])
    values = layer.gates_and_states(x, seq_lengths=lengths)
    carry, outputs = layer(
        x, None, lengths, return_carry=True, return_layers=True, deterministic=True
    )
    for k in range(2):
        forward, backward = values[f"layer_{k}"], values[f"layer_{k}_reverse"]
        assert_close(np.concatenate([forward["h"], backward["h"]], -1), outputs[k])
        assert_close(forward["c"][np.arange(3), lengths - 1], carry[k][0].c)
        assert_close(backward["c"][:, 0], carry[k][1].c)
    module, variables = jaxlstm.linen.LSTM.from_converted(layer._as_converted())
    assert_close(module.apply(variables, x, None, lengths, method="gates_and_states"), values)
    with pytest.raises(ValueError, match="`return_layers=True` needs `return_sequences=True`"):
        layer(x, return_layers=True, return_sequences=False)


def test_int8_and_options_that_do_not_apply():
    x, weights, _ = problem(6, 3, 4, 5).args
    quantised = jaxlstm.quantize(weights)
    assert_close(jaxlstm.gates_and_states(x, quantised)["h"], jaxlstm.lstm(x, quantised)[1])
    with pytest.raises(TypeError, match="takes no `implementation`"):
        jaxlstm.gates_and_states(x, weights, implementation="simd")
