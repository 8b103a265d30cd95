"""`vmap` over a bias or peepholes, which `simd` runs as one batch on the shared matrices."""

import re

import backends
import jax
import numpy as np
import oracle
import pytest
from oracle import assert_close

pytestmark = pytest.mark.skipif(backends.ON_GPU, reason="for the CPU")
SIMD = backends.Backend("simd")
EXAMPLES = 3


@pytest.mark.parametrize(
    ("sizes", "settings", "mapped"),
    [
        ((5, 2, 4, 6), {"peepholes": True}, ["peephole"]),
        ((11, 23, 19, 67), {"peepholes": True}, ["bias"]),  # two threads divide this by row
        ((4, 3, 33, 290), {"cell": "gru"}, ["recurrent_bias"]),  # and this by unit
        ((4, 1, 5, 20), {"peepholes": True, "cell": "projected"}, ["bias", "peephole"]),
    ],
    ids=str,
)
def test_values_and_gradients(sizes, settings, mapped):
    drawn = [oracle.problem(*sizes, seed=seed, **settings) for seed in range(EXAMPLES)]
    shared = drawn[0].weights._replace(**dict.fromkeys(mapped))
    lengths = np.resize([sizes[0], 2, 0, 3], (EXAMPLES, sizes[1]))

    def stacked(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    def split(weights):
        return weights._replace(**dict.fromkeys(mapped)), {n: getattr(weights, n) for n in mapped}

    def one(shared, x, vectors, carry, length):
        return SIMD.layer(x, shared._replace(**vectors), carry, seq_lengths=length)

    def program(shared, examples, cotangents):
        def run(shared, examples):
            return jax.vmap(one, (None, 0, 0, 0, 0))(shared, *examples, lengths)

        outputs, pull_back = jax.vjp(run, shared, examples)
        return outputs, pull_back(cotangents)

    examples = [(p.x, split(p.weights)[1], p.carry) for p in drawn]
    args = shared, stacked(examples), stacked(p.cotangents for p in drawn)
    outputs, (dx, dweights, dcarry) = stacked(
        oracle.layer(x, shared._replace(**vectors), carry, p.cotangents, seq_lengths=length)
        for (x, vectors, carry), p, length in zip(examples, drawn, lengths, strict=True)
    )
    dshared, dvectors = split(dweights)
    gradients = jax.tree.map(lambda each: each.sum(0), dshared), (dx, dvectors, dcarry)
    assert_close(SIMD.run(program, *args), (outputs, gradients))

    # The kernel returns one gradient of the matrix, and not one for each example.
    results = re.search(r"_backward\(.*->(.*)", jax.jit(program).lower(*args).as_text())[1]
    assert "tensor<1x{}x{}xf32>".format(*shared.recurrent_kernel.shape) in results
