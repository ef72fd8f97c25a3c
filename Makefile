# `make run` and `make test` need only Python 3.11 or later, and the linker `ld` for the embedded PoCL.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-memory bench-startup test-install test-check bench-job test-starts bench-tuning test-expressions test-networks lint bench

run: $(VENV)/.runtime
	$(BIN)/clinfer run models/digits.onnx models/digit.npy --top 3

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

test-expressions: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/ops/test_on_profiles.py

test-starts: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/tools/test_bench_inspect.py

# Exporting the models needs PyTorch once. Pass options as ARGS='--seeded --budget 10'.
bench-tuning: $(VENV)/.bench
	$(BIN)/python -m benchmarks.tuning $(ARGS)

# Installs from a built wheel and from the last commit, into fresh environments.
test-install: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/cli/test_install.py

test-check: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/tools/test_selftest.py

# Pass options as ARGS='--files 500 --no-memory'.
bench-job: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.folder_job $(ARGS)

include tests/drivers.mk

# The comparisons export their models with PyTorch, once. Pass options as ARGS='--seeded resnet50'.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.cpu $(ARGS)
	if $(BIN)/clinfer devices | grep -q NVIDIA; then $(BIN)/python -m benchmarks.gpu --portable $(ARGS); fi

test-accuracy: $(VENV)/.bench
	$(BIN)/python -m tests.checks.accuracy $(ARGS)

bench-scaling: $(VENV)/.dev
	$(BIN)/python -m benchmarks.scaling $(ARGS)

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install -q -e '.[bench]'
	touch $@

test-memory: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/api/test_session.py

bench-startup: $(VENV)/.bench
	$(BIN)/pip install -q 'tinygrad==0.14.*'
	$(BIN)/python -m benchmarks.startup $(ARGS)

test-networks: $(VENV)/.dev
	$(BIN)/pytest -q -m slow $(addprefix tests/ops/test_,sweep.py quantize.py normalization.py)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.PHONY: conformance test-graphs models operator-table

conformance: $(VENV)/.dev
	$(BIN)/python -m tests.checks.conformance --jobs 2 $(ARGS)

test-graphs: $(VENV)/.dev
	$(BIN)/pytest -q -m slow tests/models/test_light_models.py tests/models/test_fault_kinds.py \
		tests/loader/test_model_mutations.py tests/engine/test_dynamic_random.py

models: $(VENV)/.bench
	$(BIN)/python -m tests.checks.field_models $(ARGS)

operator-table: $(VENV)/.dev
	$(BIN)/python -m generators.operator_table
