PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find benchmarks ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
# The cards that a developer's build has code for. An install from source adds the newer ones.
export CUDAARCHS ?= 80-real;90
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(filter ffi/%,$(NATIVE))

.PHONY: demo test stress lint docs wheel benchmark gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/char_lm.py --steps 2000

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist worksteal

stress: $(VENV)/.test
	JAXLSTM_EXAMPLES=100 $(BIN)/pytest -n auto tests/test_properties.py tests/test_convert_properties.py
	JAXLSTM_PROGRAMS=100 $(BIN)/pytest -n auto tests/test_programs.py
	JAXLSTM_LOOPS=2000 $(BIN)/pytest -n auto tests/test_loop_properties.py
	JAXLSTM_PROGRAMS=70 $(BIN)/pytest -n auto tests/test_memory.py
	JAXLSTM_WHOLE_MATRIX=1 $(BIN)/pytest -n auto --dist worksteal
	JAXLSTM_WHOLE_MATRIX=1 $(BIN)/pytest tests/stress

# Rewrites every table of speeds in the README and the manual. A script that fails stops no other.
# The last lays out the README from the others' times.
BENCHMARKS := steps lstm lstm_cases loops idioms softmax output_layer vecmath serving libraries headline
benchmark: $(VENV)/.test
	rm -rf runs/benchmarks
	@for script in $(BENCHMARKS); do \
	  $(BIN)/python benchmarks/$$script.py --write || failed="$$failed $$script.py"; \
	done; \
	test -z "$$failed" || { echo "These failed:$$failed"; exit 1; }

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

# With Python 3.12 or later, the wheel also serves every later Python. For 3.11 it is a wheel apart.
wheel: TOOLS := build/wheel-tools
wheel:
	$(PYTHON) -m venv --clear $(TOOLS)
	$(TOOLS)/bin/pip install auditwheel build nvidia-cuda-cuobjdump==13.5.76 patchelf
	env -u CUDAARCHS JAXLSTM_CUDA=PIP $(TOOLS)/bin/python -m build --outdir $(TOOLS)/built \
	  --config-setting=cmake.define.JAXLSTM_ONEDNN=ON
	PATH="$(abspath $(TOOLS))/bin:$$PATH" auditwheel repair --exclude libdnnl.so.3 \
	  --wheel-dir $(TOOLS)/repaired $(TOOLS)/built/*.whl
	$(TOOLS)/bin/python tools/check_wheel.py $(TOOLS)/repaired/*.whl
	mkdir -p dist
	cp $(TOOLS)/built/*.tar.gz $(TOOLS)/repaired/*.whl dist

# Uses the Python on the path as it is, and needs no network. Try ARGS=quick or ARGS=--help.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip would fetch the build's tools into a new folder each time, and every file would compile again.
$(VENV)/build-requirements.txt: pyproject.toml | $(BIN)/python
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb")); \
	  print(*project["build-system"]["requires"], "cmake", "ninja", sep="\n")' > $@.new
	$(BIN)/pip install --requirement $@.new
	mv $@.new $@

# Builds the package and installs it with one extra. After an edit, only what changed is compiled.
$(VENV)/.%: $(BUILD_INPUTS) $(VENV)/build-requirements.txt
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --no-build-isolation \
	  --config-settings=build-dir=$(VENV)/build --editable '.[$*]'
	touch $@
