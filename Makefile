PYTHON ?= python3
# A distribution's Python is built with profile-guided optimisation and pyenv's is not, so the
# tests, which mostly start interpreters, prefer the system's.
SYSTEM_PYTHON = $(shell /usr/bin/python3 -c 'import ensurepip, sys; sys.version_info >= (3, 10) and print(sys.executable)' 2>/dev/null)
VENV_PYTHON = $(if $(filter file,$(origin PYTHON)),$(or $(SYSTEM_PYTHON),$(PYTHON)),$(PYTHON))
GPU_PACKAGES ?= torch numpy
GPU_PYTHON_VERSION ?= $(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
SEED ?= 1
JOBS ?= 500
BIN := $(CURDIR)/.venv/bin
READY := .venv/ready
PYTEST := $(BIN)/pytest --dist loadgroup

.PHONY: demo test test-heavy test-all test-stacks wheels test-gpu drill lint bench servers pins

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

# All that `test-gpu` installs, for a machine with this one's processor and that version of Python.
wheels: $(READY)
	rm -rf wheels && mkdir wheels
	printf '%s\n' pip setuptools hatchling editables hypothesis pytest-timeout $(foreach p,$(GPU_PACKAGES),'$(p)') | \
		$(BIN)/uv pip compile --quiet --python-version $(GPU_PYTHON_VERSION) --no-header \
		--constraints requirements-dev.txt pyproject.toml - --output-file wheels/resolved.txt
	$(BIN)/uv tool run --quiet pip download --quiet --python-version $(GPU_PYTHON_VERSION) \
		--only-binary :all: --no-deps --requirement wheels/resolved.txt --dest wheels
	mv wheels/resolved.txt wheels/requirements.txt

# It needs no network. The jobs use the PyTorch among the wheels, or else PYTHON's own.
test-gpu: .venv-gpu/ready
	FERRY_TEST_GPU_PYTHON=$$($(PYTHON) -c 'import sys; print(sys.executable)') \
		.venv-gpu/bin/python -m pytest -m gpu --tb=short -p tests.bed.gpu_table tests/test_real_gpu.py

drill: servers
	$(BIN)/python -m tests.drill --seed $(SEED) --jobs $(JOBS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin --follow-imports silent \
		--exclude '/(agent|runtime)/|/system/processes.py'
	$(BIN)/lint-imports

bench: servers
	$(BIN)/python -m benchmarks

servers: $(READY)
	sh tests/bed/install.sh .venv

pins: $(READY)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--upgrade pyproject.toml --extra ui --group dev --output-file requirements-dev.txt

$(READY): pyproject.toml requirements-dev.txt
	$(VENV_PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements-dev.txt -e .
	touch $@

# pip runs from its wheel, since Debian's Python comes without `ensurepip`.
.venv-gpu/ready: wheels/requirements.txt
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	.venv-gpu/bin/python $$(echo wheels/pip-*.whl)/pip install --quiet --no-index --find-links wheels \
		--no-compile --requirement wheels/requirements.txt --editable .
	touch $@

wheels/requirements.txt:
	$(error there are no wheels; run `make wheels` where there is a network, and copy wheels/ here)
