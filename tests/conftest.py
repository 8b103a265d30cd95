import collections
import gc
import os
import random

import backends
import jax
import pytest

import jaxlstm
from jaxlstm._runtime import extension

jax.config.update("jax_platforms", "cuda,cpu" if backends.ON_GPU else "cpu")
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would use TF32
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes millions of objects, and each full collection walks those of every framework.
gc.set_threshold(50_000, 20, 20)


def pytest_sessionstart():
    """JAXLSTM_REQUIRE names implementations whose absence is a failure and not a skip."""
    for name in os.environ.get("JAXLSTM_REQUIRE", "").split():
        if error := extension.load(name).error:
            pytest.exit(f"{name} must be present: {error}", returncode=1)
    if backends.ON_GPU and (reason := jaxlstm.features().missing.get("cuda")):
        pytest.exit(f"cuda must be usable: {reason}", returncode=1)


def backend_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        with backends.use(request.param) as backend:
            yield backend

    return fixture


backend = backend_fixture(backends.ALL)
masking_backend = backend_fixture(backends.MASKING)
# For the ops that have one CUDA choice. oneDNN has no masks, and is not exact in confident rows.
ROW_BACKENDS = [name for name in backends.ALL if name not in backends.CUDA] + ["cuda-planned"]
row_backend = backend_fixture(ROW_BACKENDS)
exact_backend = backend_fixture([name for name in ROW_BACKENDS if name != "onednn"])
cuda_kernel = backend_fixture(backends.CUDA)
general_kernel = backend_fixture(backends.GENERAL_CUDA)
fast_kernel = backend_fixture(backends.FAST_CUDA)
native = backend_fixture(backends.NATIVE)


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    return keras


@pytest.fixture
def lenient():
    """Keras and Haiku rely on JAX's default promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """Thousands of them would use up the process's memory mappings."""
    yield
    backends.compiled_programs.clear()
    jax.clear_caches()


def pytest_collection_modifyitems(config, items):
    """Nearly all of a case's time is compiling, so CI does not try every combination of a test's
    parameters. It tries each value of each. `make stress` and a GPU run the whole matrix."""
    if backends.WHOLE_MATRIX:
        return
    tests = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("every_combination"):
            tests[item.nodeid.partition("[")[0]].append(item)
    repeats = {item for name, cases in tests.items() for item in repeats_among(name, cases)}
    config.hook.pytest_deselected(items=list(repeats))
    items[:] = [item for item in items if item not in repeats]


def repeats_among(name, cases):
    """Those that are left once some cases have every value between them."""
    values = {case: {(k, repr(v)) for k, v in case.callspec.params.items()} for case in cases}
    untried, left = set().union(*values.values()), list(cases)
    random.Random(name).shuffle(left)  # so that different tests take different combinations
    while untried:
        chosen = max(left, key=lambda case: len(values[case] & untried))
        untried -= values[chosen]
        left.remove(chosen)
    return left
