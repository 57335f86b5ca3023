# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
LATEST_PYTHON ?= python3.12
TORCH ?= torch==2.13.0
BENCHMARK ?= ppo_step
VENV ?= .venv
BIN := $(VENV)/bin
TE_FOLDER ?= $(VENV)/transformer-engine-2.21
FLA_FOLDER ?= $(VENV)/fla-0.6.2
PYTEST_ON_TWO_CORES := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: setup demo test test-slow test-gpu test-gpu-quick-start test-te test-fla test-all test-slurm test-latest lint peers benchmark benchmark-gpu

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' $(EXTRA_PACKAGES)
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/verl verl==0.9.1  # tests read its config files
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/verl-0.6 verl==0.6.1  # for fsdp_sft_trainer
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/trl trl==1.20.0  # for its chat templates
	-$(BIN)/python -m compileall -qq -j0 $(VENV)/lib megarlhf  # on all cores; some packages ship files for another Python
	touch $@

# Two ranks, unless there is exactly one GPU: ranks cannot share one. Settings go in ARGS='trainer.seed=2'.
# After Ctrl-C, torchrun is to wait for the step and its save.
demo: setup
	TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 $(BIN)/torchrun --standalone --local-addr=127.0.0.1 \
		--nproc_per_node=$$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)') \
		launch/train.py +experiment=demo $(ARGS)

# The quick suite, two files at a time. With ARGS, one run of pytest, which may take slow tests too.
test: setup
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(PYTEST_ON_TWO_CORES) -m 'not slow and not gpu and not slurm'
endif

# The tests of failing ranks have deadlines, so they get the cores to themselves.
test-slow: setup
	$(PYTEST_ON_TWO_CORES) -m 'slow and not gpu' --ignore=tests/run/test_failures.py
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 tests/run/test_failures.py

# On real GPUs where there are some, and else on simulated ones, which need g++.
test-gpu: setup
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		echo 'Running on real GPUs.'; $(BIN)/pytest -m gpu -rs $(ARGS); \
	else \
		$(BIN)/python -m tests.simulated_gpu env $(PYTEST_ON_TWO_CORES) -m 'gpu and not slow' -rs $(ARGS); \
	fi

# The one GPU test that takes minutes when it is simulated. On real GPUs, test-gpu runs it.
test-gpu-quick-start: setup
	$(BIN)/python -m tests.simulated_gpu $(BIN)/pytest -m 'gpu and slow' $(ARGS)

# Transformer Engine's Python, and what that imports. It has no binaries, so it stays out of site-packages.
$(TE_FOLDER)/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TE_FOLDER) \
		transformer-engine==2.21.0 einops==0.8.2 ml-dtypes==0.7.0 onnx==1.24.0 onnx-ir==1.2.0 onnxscript==0.7.2
	touch $@

# On simulated GPUs. On real ones with Transformer Engine installed, test-gpu runs these tests.
test-te: $(TE_FOLDER)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(TE_FOLDER)) $(BIN)/python -m tests.simulated_gpu \
		$(BIN)/pytest -m gpu -rs tests/gpu/test_transformer_engine.py $(ARGS)

# It stays out of site-packages, where Transformers would take it up for its own delta nets.
$(FLA_FOLDER)/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(FLA_FOLDER) fla-core==0.6.2 einops==0.8.2
	touch $@

# flash-linear-attention's own kernels on a CPU, under Triton's interpreter.
test-fla: $(FLA_FOLDER)/.installed
	TRITON_INTERPRET=1 PYTHONPATH=$(abspath $(FLA_FOLDER)) \
		$(BIN)/pytest -rs tests/models/test_delta_net.py::TestFlashLinearAttention $(ARGS)

test-all:
	$(MAKE) test
	$(MAKE) test-slow
	$(MAKE) test-gpu

test-slurm: setup
	tests/slurm/cluster.sh $(BIN)/pytest -m slurm $(ARGS)

test-latest:
	$(MAKE) test test-slow PYTHON=$(LATEST_PYTHON) VENV=.venv-latest EXTRA_PACKAGES="'megatron-core>=0.19,<0.20'"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# llama.cpp is compiled for this very processor. TRL 1.20 is among what `setup` installs.
$(VENV)/llama-cpp/.installed: | setup
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(BIN)/pip install --quiet --upgrade --no-deps --no-cache-dir \
		--no-binary=llama-cpp-python --target $(VENV)/llama-cpp llama-cpp-python==0.3.38 gguf==0.19.0 diskcache==5.6.3
	touch $@

peers: $(VENV)/llama-cpp/.installed

benchmark: setup
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	$(BIN)/python benchmarks/$(BENCHMARK).py $(ARGS)

benchmark-gpu: setup
	$(BIN)/python benchmarks/gpu.py $(ARGS)
