# Every target sets up what it needs in .venv. It takes Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
CUDA ?= 12
GPU_VENV = $(VENV)-cuda$(CUDA)
BIN = $(VENV)/bin
CROWD = tests/comm/test_scale.py::test_64_ranks_start_and_reduce
BUILD_INPUTS = pyproject.toml setup.py $(wildcard actorcomm/arrays/native/*)

.PHONY: demo test test-gpu test-huge test-install test-slurm lint simulate soak bench bench-shaped \
	bench-unplugged bench-fashion clean

demo: $(VENV)/.examples
	@$(BIN)/python examples/demo.py

# The tests start hundreds of processes, and none of them should have to compile the package.
# Many wait for timeouts, so three run at a time. The job of 64 ranks would starve the other two.
test: $(VENV)/.dev
	@$(BIN)/python -m compileall -q actorcomm tests
	$(BIN)/python -m pytest $(CROWD)
	$(BIN)/python -m pytest -n 3 --dist worksteal --deselect $(CROWD)

# It has an environment of its own, because CuPy's builds for two versions of CUDA conflict.
test-gpu: $(GPU_VENV)/.gpu
	$(GPU_VENV)/bin/python -m pytest tests/gpu --gpu --timeout=900

test-huge: $(VENV)/.dev
	$(BIN)/python -m pytest tests/comm/test_scale.py tests/testing --huge -k "2_gib or 1024"

# It installs the last commit into fresh environments, and so needs a package index.
test-install: | $(BIN)/python
	$(BIN)/python -m tests.install

# It needs root, and Debian's slurm-wlm and munge.
test-slurm: $(VENV)/.dev
	$(BIN)/python -m pytest tests/test_recipes.py --slurm

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# A million schedules. Options go in ARGS, as in: make simulate ARGS="--replay 1234"
simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulator $(ARGS)

# It needs root. Options go in ARGS, as in: make soak ARGS="--faults 100 --seed 7"
soak: $(VENV)/.dev
	$(BIN)/python -m pytest tests/comm/test_kills.py tests/gpu/test_failures.py -k survivors -s --timeout=3600 --kills=200
	$(BIN)/python -m pytest tests/comm/test_conformance.py tests/gpu/test_conformance.py --timeout=3600 --repeats=4
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/actorcomm bench collectives
	$(BIN)/actorcomm bench recovery
	$(BIN)/actorcomm bench actors
	$(BIN)/actorcomm bench codecs
	$(BIN)/actorcomm bench train
	$(BIN)/actorcomm bench train --parts zero1,zero3,memory,bubble,ddp-mlp,ddp-gpt
	$(BIN)/actorcomm bench all-reduce --api torch --sizes 64KiB,1MiB,25MiB
	$(BIN)/actorcomm bench scaling --ranks 1,2,4
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.growth

# It needs root. Options go in ARGS, as in: make bench-shaped ARGS="--hosts 3 --algorithms all"
bench-shaped: $(VENV)/.dev
	$(BIN)/python -m benchmarks.shaped $(ARGS)

# It needs root too.
bench-unplugged: $(VENV)/.dev
	$(BIN)/python -m benchmarks.unplugged $(ARGS)

# It needs root, and Debian's dataset-fashion-mnist. It writes build/fashion.png.
bench-fashion: $(VENV)/.dev
	$(BIN)/python -m benchmarks.fashion $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-cuda* build dist *.egg-info actorcomm/arrays/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(GPU_VENV)/.gpu: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --editable '.[cuda$(CUDA),examples,torch]' \
		pytest pytest-asyncio pytest-timeout
	@touch $@

# pip would compile on one core, and the packages' own tests and transformers' hundreds of models
# too. It ignores files that fail.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	@$(BIN)/python -m compileall -qq -j 0 -x 'site-packages/(.*/tests|transformers/models)/' \
		$(VENV)/lib || true
	@touch $@ $(VENV)/.examples
