# Every target but `wheel` and `gpu` makes its own environment in .venv and builds the C++ kernels first.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := runs/demo
CPP := fastproto/csrc/cpu/library.cpp $(wildcard fastproto/csrc/cpu/*/*.h fastproto/csrc/cpu/*/*.cpp)

.PHONY: setup demo test test-kernels test-quick test-slow lint docs wheel bench gpu
setup: $(VENV)/installed
	@$(MAKE) --silent $(VENV)/built

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ $(VENV)/built

$(VENV)/built: setup.py $(CPP)
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

demo: setup
	$(BIN)/fastproto info
	$(BIN)/fastproto bench --ops masked_max_avg_pool weighted_sqdist instance_attention
	$(BIN)/fastproto sample $(DEMO)
	$(BIN)/fastproto train $(DEMO)/synthetic_train.json --steps 200 --batch 1 --way 10 --out $(DEMO)/hatt --overwrite
	$(BIN)/fastproto evaluate $(DEMO)/synthetic_test.json --checkpoint $(DEMO)/hatt --episodes 1000
	@echo "The sample is synthetic: this accuracy says nothing about real text."

# Waiting threads must sleep, not spin: the test processes share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

# Between them, these two run every test that is not marked `slow`. ARGS="--durations 30" shows the longest.
test: setup
	$(PYTEST) --benchmark-disable -m "not slow and not kernels" $(ARGS)

# The ops at large sizes, torch.compile, several ranks, all that stands in for a GPU, installation and the benchmarks.
test-kernels: setup
	$(PYTEST) --benchmark-disable -m "not slow and kernels" $(ARGS)

# For use while editing.
test-quick: setup
	$(PYTEST) -m "not slow and not kernels and not lengthy and not gpu" -rfE

# The C++ kernels built anew, the remaining compilations for GPUs, and the slowest tests of the interpreter.
test-slow: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

# The manual, with the reference that is generated from the source, in site/. A broken link fails the build.
docs: setup
	$(BIN)/mkdocs build --strict

# A wheel for this Linux machine, in dist/. It is built from a source archive, and audited.
WHEEL_TOOLS := $(abspath build/wheel-tools/bin)
wheel:
	rm -rf build/wheel dist/*.whl
	$(PYTHON) -m venv build/wheel-tools
	$(WHEEL_TOOLS)/pip install --quiet build auditwheel abi3audit patchelf
	FASTPROTO_REQUIRE_NATIVE=1 $(WHEEL_TOOLS)/python -m build --outdir build/wheel
	PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	$(WHEEL_TOOLS)/abi3audit --strict --summary dist/*.whl

bench: setup
	$(BIN)/python -m bench
	$(BIN)/python -m bench.models
	$(BIN)/python -m bench.classes
	$(BIN)/python -m bench.episodes

# With the PyTorch that $(PYTHON) already has. ARGS="--parts first" gives the figures in nine minutes.
gpu:
	$(PYTHON) -m bench.gpu $(ARGS)
