PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A GPU's host often has no network, so its targets use the environment as it is, and never call pip.
INSTALLED := $(firstword $(wildcard $(BIN)/python) $(PYTHON))

# AVX2=1 keeps both eingrad and PyTorch to 256-bit vectors.
ifdef AVX2
export EINGRAD_VECTOR_BITS=256
export ATEN_CPU_CAPABILITY=avx2
export ONEDNN_MAX_CPU_ISA=AVX2
export MKL_ENABLE_INSTRUCTIONS=AVX2
endif

.PHONY: train test test-bulk test-slow test-arm test-gpu lint sweep bench bench-gpu

train: $(VENV)/.core
	$(BIN)/eingrad train $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 $(ARGS)

test-bulk: $(VENV)/.test
	$(BIN)/pytest -n 2 -m 'bulk and not slow' $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -m 'bulk or slow' $(ARGS)

test-arm: $(VENV)/.test
	BIN=$(abspath $(BIN)) tests/arm/run.sh

test-gpu:
	$(INSTALLED) -m pytest tests/cuda --gpu -m '' $(ARGS)

bench-gpu:
	$(INSTALLED) benchmarks/gpu.py $(ARGS)
	$(INSTALLED) benchmarks/gpu_operators.py

sweep: $(VENV)/.test
	$(BIN)/python benchmarks/sweep.py $(ARGS)

bench: $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ARGS)

# The folders only form the package `eingrad` once installed, so mypy and import-linter get a
# tree of links to them.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint/eingrad
	ln -s $(abspath $(wildcard api/*) $(FOLDERS)) build/lint/eingrad
	cd build/lint && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache
	cd build/lint && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache

FOLDERS := base dsl graph schedules codegen runtime tracing tools ops nn tuning_logs

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
