PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# More than two cores can use, as tests also wait. 0 runs them in one process, which shows the stacks of a hang.
WORKERS ?= 3
BIN := $(VENV)/bin
PYTEST = $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadgroup --max-worker-restart=0

.PHONY: demo dev test test-slow test-slurm test-torchtitan lint campaign simulate sweep bench

demo: $(VENV)/installed
	$(BIN)/python launch/demo.py

dev: $(VENV)/installed-dev

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

# The tests that start torchrun, install the package, download a model, work an emulator hard or try many combinations.
test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow $(ARGS)

# Runs launch/slurm.sbatch on a private SLURM cluster. docs/launch.md says what it needs.
test-slurm: $(VENV)/installed-dev
	$(BIN)/python -m pytest tests/slurm/check_sbatch.py $(ARGS)

# Importing torchtitan patches torch, so it has a folder and a process of its own. It needs Python 3.11 or later.
test-torchtitan: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --no-deps --upgrade --target $(VENV)/torchtitan \
		torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1
	PYTHONPATH=$(VENV)/torchtitan $(BIN)/python -c "import torchtitan.components.optim"
	PYTHONPATH=$(VENV)/torchtitan $(BIN)/python -m pytest tests/integrations/test_torchtitan.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

campaign: $(VENV)/installed-dev
	$(BIN)/python -m tests.campaign $(ARGS)

simulate: $(VENV)/installed-dev
	$(BIN)/python -m tests.simulation $(ARGS)

sweep: $(VENV)/installed-sweep
	$(BIN)/python -m tests.state.sweep $(ARGS)

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# A recent pip resolves the requirements about three times as fast.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) "$(TORCH)" -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) "$(TORCH)" -e ".[$*]"
	touch $@

-include tests/gpu/gpu.mk
