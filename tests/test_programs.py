"""Each op inside drawn programs, on one to four devices, against a float64 oracle.

The draws are the same on every run. `make stress` takes many more of them.
"""

import os

import backends
import jax
import numpy as np
import programs
import pytest

COUNT = int(os.environ.get("JAXLSTM_PROGRAMS", 2))

# Float32 keeps about seven digits, and a second derivative of a whole program about five.
TOLERANCE = 1e-4


def implementation_for(op, seed):
    names = ["auto", "simd", "xla", "cuda-planned", "auto", "simd", "xla", "onednn"]
    name = names[(seed + 4 * list(programs.OPS).index(op)) % len(names)]
    is_lacking = (name == "onednn" and "cross_entropy" in op) or not backends.has_cell(name, op)
    return "simd" if is_lacking or (op == "vecmath" and name not in ("auto", "xla")) else name


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by PyTorch's own jvp
@pytest.mark.parametrize("seed", range(COUNT))
@pytest.mark.parametrize("op", programs.OPS)
@pytest.mark.every_combination
def test_program(op, seed):
    label = implementation_for(op, seed)
    program = programs.draw(op, seed, has_masks=label != "onednn")
    print(label, program.choices)
    with (
        backends.use(label) as backend,
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        lowered, args = program.lower(backend.name)
        compiled = lowered.compile()
        actual = jax.device_get(compiled(*args))

    ran = {target.split("_")[0] for target in backends.targets(compiled.as_text())}
    derivatives = sum(name in programs.DERIVATIVES for name in program.choices["transforms"])
    if backend.name == "xla":
        assert not ran
    elif backend.name != "auto" and derivatives + bool(program.choices["gradients"]) < 2:
        assert ran == {backend.name}  # second derivatives are plain JAX

    expected = jax.tree.leaves(program.expected())
    # A gradient may be exactly 0, and its rounding errors are then those of the others' terms.
    floor = max(abs(e).max() for e in expected) / 100
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), expected, strict=True):
        bound = TOLERANCE * max(abs(e).max(), floor)
        np.testing.assert_allclose(a, e, 0, bound, False, jax.tree_util.keystr(path))
