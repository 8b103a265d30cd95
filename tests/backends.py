"""The implementations and their variants that the shared suite runs on."""

import contextlib
import dataclasses
import os
import platform
import re

import cuda_emulator
import jax
import portable_avx512
import pytest

import jaxlstm
from jaxlstm._recurrence import cuda
from jaxlstm._runtime import cards, extension

# On a GPU only `cuda` and `xla` are tested. Without one, `cuda` runs on the emulator.
ON_GPU = os.environ.get("JAXLSTM_TEST_ON_GPU") == "1"
GENERAL_CUDA = ["cuda-step", "cuda-block", "cuda-cluster", "cuda-cooperative"]
FAST_CUDA = ["cuda-fast-block", "cuda-fast-cluster", "cuda-fast-staged"]
if ON_GPU and cards.planning_device(extension.load("cuda").module)[1].capability < 90:
    GENERAL_CUDA.remove("cuda-cluster")
    FAST_CUDA.remove("cuda-fast-cluster")
CUDA = GENERAL_CUDA + FAST_CUDA
NATIVE = ["simd", "onednn", "cuda-planned"]
ALL = ["xla", "simd-avx512", "simd-avx2", "simd-baseline", "onednn", *CUDA]
MASKING = [label for label in ALL if label != "onednn"]
FULL_PRECISION = [label for label in ALL if label not in FAST_CUDA]
ONE_OF_EACH = ["xla", "simd", "cuda-planned"]  # for what an implementation's variants all share
LEAN = "auto-lean-loop"  # what `auto` runs on a GPU or a TPU when it takes no kernel

# Transforms take one path for every implementation, until the call on one device. So `simd` gets
# every transform, and the others a sample, unless `make stress` or a GPU asks for all of them.
WHOLE_MATRIX = ON_GPU or os.environ.get("JAXLSTM_WHOLE_MATRIX") == "1"

# By their text. The instruction sets share a program, since the kernels are chosen as it runs.
compiled_programs = {}


def sample(everything, *in_ci):
    """All the cases for `make stress` or a GPU, and otherwise those that CI has time for."""
    assert set(in_ci) <= set(everything)
    return list(everything if WHOLE_MATRIX else in_ci)


def natives(*in_ci):
    """Parametrises a test's `native` with a sample of the native implementations."""
    return pytest.mark.parametrize("native", sample(NATIVE, *in_ci), indirect=True)


stress_only = pytest.mark.skipif(not WHOLE_MATRIX, reason="`make stress` runs it")


def has_cell(label, cell):
    """`cell` is as in `oracle.problem`."""
    lacks = {"onednn": ("gru", "projected"), "cuda": ("projected",)}
    return cell not in lacks.get(label.partition("-")[0], ())


def with_cells(labels, cells=("lstm", "gru", "projected")):
    """Parametrises a test's `backend` and `cell`, with each cell on each backend that has it."""
    cases = [(label, cell) for cell in cells for label in labels if has_cell(label, cell)]
    return pytest.mark.parametrize(("backend", "cell"), cases, indirect=["backend"])


def matrix(names, others):
    """Parametrises a test's `native` and `name`. All but `simd` may get only those in `others`."""
    assert set(others) <= set(names)
    cases = [
        (label, name)
        for label in NATIVE
        for name in names
        if WHOLE_MATRIX or label == "simd" or name in others
    ]
    return pytest.mark.parametrize(("native", "name"), cases, indirect=["native"])


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    like: str | None = None  # another backend, to whose abilities this one is held
    is_fast_kernel: bool = False  # which has only the standard cells, and at least 64 units
    is_lean: bool = False

    @property
    def masks(self):
        return (self.like or self.name) != "onednn"

    @property
    def has_vecmath(self):
        return (self.like or self.name) == "simd"

    def require(self, x, weights, **options):
        """Skips the test if oneDNN lacks the type, or a forced CUDA kernel the cell or room."""
        try:
            jaxlstm.explain(x, weights, **options, implementation=self.name)
        except ValueError as error:
            if re.search(r"'onednn'.* no b?float16|kernel does not fit", str(error)):
                pytest.skip(str(error))
            raise

    def layer(self, x, weights, *args, **options):
        function = jaxlstm.gru if isinstance(weights, jaxlstm.GRUWeights) else jaxlstm.lstm
        return function(x, weights, *args, **options, implementation=self.name)

    def run(self, function, *args, loops=True):
        """Jits and runs `function`, once its program has shown that this backend does the work."""
        lowered = jax.jit(function).lower(*args)
        text = lowered.as_text()
        is_plain = self.name == "xla" or self.is_lean
        expected = set() if is_plain else {self.name}
        assert {target.split("_")[0] for target in targets(text)} == expected
        assert ("stablehlo.while" in text) == (loops and is_plain)
        assert not self.is_lean or "lean_loop" in lowered.as_text(debug_info=True)
        key = text, lowered.in_tree, lowered.out_tree
        if key not in compiled_programs:
            compiled_programs[key] = lowered.compile()
        return compiled_programs[key](*args)


def targets(text):
    """Our custom calls in a lowered or compiled program, without their "jaxlstm_"."""
    return re.findall(r'(?:custom_call @|custom_call_target=")jaxlstm_(\w+)', text)


@contextlib.contextmanager
def use(label):
    name, _, variant = label.partition("-")
    with contextlib.ExitStack() as stack:
        if name == "cuda":
            stack.enter_context(cuda.force(variant))
            if label in FAST_CUDA:  # which have float32 only as TF32
                stack.enter_context(jax.default_matmul_precision("default"))
            if not ON_GPU:
                stack.enter_context(cuda_emulator.installed())
        elif label == LEAN:
            stack.enter_context(cuda.force(cuda.LEAN_LOOP))
        elif name not in ("xla", "auto") and ON_GPU:
            pytest.skip(f"{name} is for the CPU")
        elif reason := jaxlstm.features().missing.get(name):
            pytest.skip(f"{name}: {reason}")
        elif variant:
            stack.enter_context(instruction_set(variant))
        yield Backend(name, is_fast_kernel=label in FAST_CUDA, is_lean=label == LEAN)


@contextlib.contextmanager
def instruction_set(name):
    module = extension.load("simd").module
    is_x86 = platform.machine() == "x86_64"  # where GCC 12 and later have _Float16
    if name not in module.instruction_sets() and name.startswith("avx512") and is_x86:
        portable_avx512.add(module, name)
    if name not in module.instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    before = module.instruction_set()
    module.use_instruction_set(name)
    try:
        assert jaxlstm.features().instruction_set == name
        yield
    finally:
        module.use_instruction_set(before)
