"""The elementwise functions, on every instruction set."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import ulps
from oracle import assert_close

from jaxlstm import vecmath

pytestmark = pytest.mark.every_combination

# As docs/vecmath.md promises. A 16-bit result is the float32 one, rounded.
BOUNDS = {"exp": 1.5, "log": 1.5, "erf": 2, "tanh": 3, "sigmoid": 3}


@pytest.mark.parametrize("label", [name for name in backends.ALL if name.startswith("simd")])
@pytest.mark.parametrize("dtype", ulps.DTYPES)
@pytest.mark.parametrize("name", BOUNDS)
def test_error(label, dtype, name):
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("NumPy has nothing wider than float64 here")
    with backends.use(label):
        bound = 0.51 if dtype.endswith("16") else BOUNDS[name]
        assert ulps.largest_error(name, dtype, 40_001) <= bound


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("name", BOUNDS)
def test_derivatives(name, dtype):
    x = np.linspace(0.1, 3, 35).reshape(5, 7).astype(dtype)

    def derivatives(backend):
        def function(x):
            return getattr(vecmath, name)(x, implementation=backend.name)

        first = jax.grad(lambda x: function(x).sum())
        both = lambda x: (jax.jvp(function, (x,), (x,)), jax.jvp(first, (x,), (x,)))  # noqa: E731
        return backend.run(both, x, loops=False)

    with backends.use("simd") as simd:
        assert_close(derivatives(simd), derivatives(backends.Backend("xla")), dtype)


def test_auto_takes_the_kernel_only_where_it_wins():
    def targets(size, dtype):
        traced = jax.jit(vecmath.exp).trace(jax.ShapeDtypeStruct((size,), dtype))
        return backends.targets(traced.lower(lowering_platforms=("cpu",)).as_text())

    assert targets(1 << 20, jnp.float16) == ["simd_exp_forward"]
    assert targets(1 << 20, jnp.float32) == targets(100, jnp.float16) == []


def test_edges():
    with backends.use("simd"):
        assert vecmath.exp(np.float32(0), implementation="simd") == 1
        assert vecmath.log(np.ones((0, 2), np.float16), implementation="simd").shape == (0, 2)
    with pytest.raises(TypeError, match="`x` must be float"):
        vecmath.erf(np.arange(3))
    with pytest.raises(ValueError, match="'cuda'` cannot run"):
        vecmath.tanh(np.ones(3), implementation="cuda")
