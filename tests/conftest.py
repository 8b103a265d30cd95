import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

import backends  # noqa: E402

import jaxlstm  # noqa: E402


def pytest_sessionstart():
    """JAXLSTM_REQUIRE names implementations whose absence is a failure and not a skip."""
    required = os.environ.get("JAXLSTM_REQUIRE", "").split()
    if absent := set(required) - set(jaxlstm.features().implementations):
        pytest.exit(f"{sorted(absent)} must be present:\n{jaxlstm.features()}", returncode=1)


def backend_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        with backends.use(request.param) as backend:
            yield backend

    return fixture


backend = backend_fixture(backends.ALL)
masking_backend = backend_fixture([name for name in backends.ALL if name != "onednn"])
native = backend_fixture(backends.NATIVE)


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """Thousands of them would use up the process's memory mappings."""
    yield
    jax.clear_caches()
