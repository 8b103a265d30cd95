"""The implementations and their variants that the shared suite runs on."""

import contextlib
import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

import jaxlstm
from jaxlstm import _extension

NATIVE = ["simd", "onednn"]
ALL = ["xla", "simd-avx512", "simd-avx2", "simd-baseline", "onednn"]


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str

    @property
    def masks(self):
        return self.name != "onednn"

    def require(self, dtype):
        if self.name == "onednn" and dtype != jnp.float32:
            if dtype != jnp.bfloat16 or not _extension.load("onednn").module.has_bfloat16():
                pytest.skip(f"oneDNN has no {jnp.dtype(dtype)} here")

    def lstm(self, *args, **options):
        return jaxlstm.lstm(*args, **options, implementation=self.name)

    def run(self, function, *args):
        """Jits and runs `function`, once its program has shown that this backend does the work."""
        lowered = jax.jit(function).lower(*args)
        text = lowered.as_text()
        expected = set() if self.name == "xla" else {self.name}
        assert {target.split("_")[0] for target in targets(text)} == expected
        assert ("stablehlo.while" in text) == (self.name == "xla")
        return lowered.compile()(*args)


def targets(text):
    """Our custom calls in a lowered or compiled program, without their "jaxlstm_"."""
    return re.findall(r'(?:custom_call @|custom_call_target=")jaxlstm_(\w+)', text)


@contextlib.contextmanager
def use(label):
    name, _, variant = label.partition("-")
    if reason := jaxlstm.features().missing.get(name):
        pytest.skip(f"{name}: {reason}")
    with instruction_set(variant) if variant else contextlib.nullcontext():
        yield Backend(name)


@contextlib.contextmanager
def instruction_set(name):
    module = _extension.load("simd").module
    if name not in module.instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    before = module.instruction_set()
    module.use_instruction_set(name)
    try:
        assert jaxlstm.features().instruction_set == name
        yield
    finally:
        module.use_instruction_set(before)
