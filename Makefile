VENV ?= .venv
BIN := $(VENV)/bin
LOCK ?= requirements.lock
INSTALL := $(BIN)/pip install $(addprefix --constraint=,$(LOCK))
# Two tests run at a time, and their tiny networks gain nothing from more threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: demo test test-quick test-full-size test-newest lock lint docs gpu-check

demo: $(VENV)/runnable
	$(BIN)/chexds demo --out runs/demo

test: $(VENV)/installed
	$(PYTEST) -m "not gpu and not full_size"

test-quick: $(VENV)/installed
	$(PYTEST) -m "not gpu and not full_size and not slow"

test-full-size: $(VENV)/installed
	$(BIN)/pytest -m full_size

test-newest:
	rm -rf .venv-newest
	$(MAKE) lint test VENV=.venv-newest LOCK=

# Takes over the newest versions, once they have passed.
lock: test-newest
	.venv-newest/bin/pip list --format=freeze --exclude=chexds --exclude=pip | sed 's/+.*//' > requirements.lock

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed
	$(BIN)/mkdocs build

# Installs nothing, as GPU nodes are often offline: it uses .venv if there is one, and otherwise $(PYTHON) or python3.
# Each part is a target of its own, and ARGS goes to its script.
.PHONY: gpu-tests gpu-steps gpu-experiment has-gpu
GPU_PYTHON = PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(if $(wildcard $(VENV)/runnable),$(BIN)/python,$(or $(PYTHON),python3))

gpu-check: gpu-tests gpu-steps gpu-experiment

gpu-tests: has-gpu
	$(GPU_PYTHON) -m pytest -m gpu tests/test_devices.py tests/test_fast_paths.py tests/test_trial.py $(ARGS)

gpu-steps: has-gpu
	$(GPU_PYTHON) benchmarks/steps.py $(ARGS)

gpu-experiment: has-gpu
	$(GPU_PYTHON) benchmarks/experiment.py $(ARGS)

has-gpu:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a CUDA device.')"

# The build tools come first, since an isolated build would fetch their newest versions.
$(VENV)/runnable: pyproject.toml $(LOCK)
	$(or $(PYTHON),python$(shell cat .python-version)) -m venv $(VENV)
	$(INSTALL) editables hatchling setuptools wheel
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# With the development tools, DeepSpeed and Transformers.
$(VENV)/installed: $(VENV)/runnable
	$(INSTALL) --no-build-isolation --editable ".[dev]"
	touch $@
