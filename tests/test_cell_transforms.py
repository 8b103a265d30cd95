"""The GRU and the projected LSTM, under the transforms of test_transforms.py.

The transforms know a cell only through its description, so CI takes a sample of them.
"""

import functools

import backends
import jax
import jax.numpy as jnp
import pytest
from backends import Backend, targets
from jax.sharding import AxisType
from oracle import assert_close
from test_transforms import MAPS, OTHERS, SHARDED, USES, mapped, on_mesh

import jaxlstm


def loss_on(backend, cell):
    """It takes the LSTM's arguments, and cuts this cell's out of them."""

    def loss(w, x, n, carry=None, **options):
        if cell == "gru":
            w = jaxlstm.GRUWeights(
                w.kernel[:, 3:], w.recurrent_kernel[:, 3:], w.bias[3:], w.bias[:9]
            )
            carry = carry and carry.c
        else:
            recurrent = w.recurrent_kernel
            w = w._replace(recurrent_kernel=recurrent[:2], projection=jnp.sin(recurrent[:, :2]))
            carry = carry and (carry.c, carry.h[:, :2])
        carry, y = backend.layer(x, w, carry, seq_lengths=n, **options)
        return sum((array**2).sum() for array in (y, *jax.tree.leaves(carry)))

    return loss


def in_segments(loss):
    return functools.partial(loss, checkpoint_every=2)


CASES = {
    **USES,
    **OTHERS,
    **{f"vmap, {name}": lambda f, name=name: jax.jit(mapped(name, f))() for name in MAPS},
    "segments": lambda f: OTHERS["grad of vmap"](in_segments(f)),
    "forward mode in segments": lambda f: OTHERS["forward mode"](in_segments(f)),
}


def matrix(names, sample):
    assert {name for _, _, name in sample} <= set(names)
    natives = [("simd", "gru"), ("simd", "projected"), ("cuda-planned", "gru")]
    cases = (
        [(*pair, name) for pair in natives for name in names] if backends.WHOLE_MATRIX else sample
    )
    return pytest.mark.parametrize(("native", "cell", "name"), cases, indirect=["native"])


@functools.cache
def on_xla(cell, name):
    return jax.device_get(CASES[name](loss_on(Backend("xla"), cell)))


@matrix(
    CASES,
    sample=[
        *(("simd", "gru", name) for name in ("hessian", "segments")),
        *(("simd", "projected", name) for name in ("segments", "vmap, nested")),
        ("cuda-planned", "gru", "grad of a mapped bias"),
    ],
)
def test_transform(native, cell, name):
    assert_close(CASES[name](loss_on(native, cell)), on_xla(cell, name))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@matrix(
    ["grad", "both batch axes", "mapped, by model"],
    sample=[("simd", "gru", "grad"), ("simd", "projected", "grad")],
)
def test_sharded_without_gathering(native, cell, name, kind):
    transform, args, specs = SHARDED[name]
    actual, text = on_mesh(kind, transform(loss_on(native, cell)), args, specs)
    assert_close(actual, jax.jit(transform(loss_on(Backend("xla"), cell)))(*args))
    assert "all-gather" not in text
    assert targets(text)
