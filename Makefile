PYTHON ?= python3
GPU_PYTHON ?= $(shell command -v $(PYTHON))
SEED ?= 1
JOBS ?= 500
BIN := $(CURDIR)/.venv/bin
READY := .venv/ready
PYTEST := $(BIN)/pytest --dist loadgroup

.PHONY: demo test test-heavy test-all test-stacks test-gpu drill lint bench servers pins

demo: $(READY)
	cd examples/mnist && $(BIN)/ferry run --on local train.py

test: $(READY)
	$(PYTEST) --numprocesses 4

test-heavy: servers
	FERRY_TEST_PYTHON38=$(CURDIR)/.venv/python3.8 $(PYTEST) --numprocesses 3 -m heavy --timeout 900

test-all: servers
	$(MAKE) test test-heavy

test-stacks: servers
	$(BIN)/pytest -m stacks --capture=no

# This one needs no network, if PYTHON already has ferry and pytest, or .venv is there.
test-gpu:
	$(PYTHON) -c 'import gpuferry, hypothesis, pytest_timeout' 2>/dev/null && runner=$(PYTHON) || \
		{ $(MAKE) $(READY) && runner=$(BIN)/python; }; \
	FERRY_TEST_GPU_PYTHON=$(GPU_PYTHON) $$runner -m pytest -m gpu

drill: servers
	$(BIN)/python -m tests.drill --seed $(SEED) --jobs $(JOBS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: servers
	$(BIN)/python -m benchmarks

servers: $(READY)
	sh tests/bed/install.sh .venv

pins: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--upgrade pyproject.toml --extra ui --group dev --output-file requirements-dev.txt

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements-dev.txt -e .
	touch $@
