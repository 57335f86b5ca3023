# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
LATEST_PYTHON ?= python3.12
TORCH ?= torch==2.13.0
BENCHMARK ?= ppo_step
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-gpu test-slurm test-latest lint benchmark benchmark-gpu

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' $(EXTRA_PACKAGES)
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/verl verl==0.9.1  # tests read its config files
	-$(BIN)/python -m compileall -qq -j0 $(VENV)/lib megarlhf  # on all cores; some packages ship files for another Python
	touch $@

# Two ranks, unless there is exactly one GPU: ranks cannot share one. Settings go in ARGS='trainer.seed=2'.
demo: setup
	$(BIN)/torchrun --standalone --local-addr=127.0.0.1 \
		--nproc_per_node=$$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)') \
		launch/train.py +experiment=demo $(ARGS)

# Two files at a time. The tests of failing ranks have deadlines, so they get the cores to themselves.
test: setup
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder --ignore=tests/test_failures.py
	$(BIN)/pytest tests/test_failures.py
endif

test-gpu: setup
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch finds no GPU")'
	$(BIN)/pytest -m gpu $(ARGS)

test-slurm: setup
	tests/slurm/cluster.sh $(BIN)/pytest -m slurm $(ARGS)

test-latest:
	$(MAKE) test PYTHON=$(LATEST_PYTHON) VENV=.venv-latest EXTRA_PACKAGES="'megatron-core>=0.19,<0.20'"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	$(BIN)/python benchmarks/$(BENCHMARK).py $(ARGS)

benchmark-gpu: setup
	$(BIN)/python benchmarks/gpu.py $(ARGS)
	$(BIN)/pytest -m gpu
