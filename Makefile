PYTHON ?= python3
BIN := .venv/bin
# Options for `make run`, as in: make run ARGS="zero --ranks 8"
ARGS ?=
# The release that the tests run on. Name another with: make run TORCH=torch==2.14.1
TORCH ?= torch==2.13.0
# The stand-in GPUs are written against this release, whose wheels lack the crt headers.
NCCL_TORCH ?= torch==2.14.1 nvidia-cuda-crt==13.0.*
# Which tests `make test-nccl` runs. CI's part is: NCCL_TESTS='nccl and not thorough'
NCCL_TESTS ?= nccl
# Ranks would take it for one of NCCL's settings.
unexport NCCL_TESTS

.PHONY: run test test-fast test-all test-nccl stand-in-gpus test-gpu test-stacks lint bench mutants

run: .venv/installed
	$(BIN)/python -m harness run $(or $(ARGS),--matrix pinned-torch.yaml)

test: .venv/tools
	$(BIN)/python -m pytest

test-fast: .venv/tools
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow and not gpu and not nccl and not download'

test-all: .venv/tools
	$(BIN)/python -m pytest -m 'not gpu and not nccl and not download'

test-nccl: stand-in-gpus
	.venv-nccl/bin/python -m pytest tests/nccl -m '$(NCCL_TESTS)'

stand-in-gpus: .venv-nccl/tools
	$(MAKE) -j2 -C tests/stand_in_gpus VENV=$(CURDIR)/.venv-nccl

test-gpu: .venv/tools
	$(BIN)/python -m pytest -m gpu -rs

test-stacks: .venv/tools
	$(BIN)/python -m pytest -m download -rs

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As in: make mutants ARGS="comparison --workers 1"
mutants: .venv/tools
	$(BIN)/python -m tests.mutants $(ARGS)

bench: .venv/tools
	for script in $$(grep -l __main__ benchmarks/*.py); do echo "== $$script"; $(BIN)/python $$script || exit; done
	$(BIN)/python -m harness run benchmarks/architectures.py --reuse

# torch goes first, or DeepSpeed would pull in whichever is newest.
.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/tools: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-nccl/tools: pyproject.toml
	test -d .venv-nccl || $(PYTHON) -m venv .venv-nccl
	.venv-nccl/bin/pip install --quiet $(NCCL_TORCH:%='%')
	.venv-nccl/bin/pip install --quiet --editable '.[dev]'
	touch $@
