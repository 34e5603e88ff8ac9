PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oracle of the tests. Set TORCH=torch to take another build.
TORCH ?= torch==2.13.0

.PHONY: chat test test-slow test-all lint check-install two-hosts gpu-check bench docs

chat: $(VENV)/.base
	@$(BIN)/abreast chat $(MODEL) $(ARGS)

# CI runs `test` and `test-slow`. `test-all` adds the exhaustive cases, such as every family in every format.
test: MARKERS = not slow
test-slow: MARKERS = slow and not exhaustive
test-all: MARKERS =

# The tests start hundreds of processes, each of which would compile the source if Python may not write bytecode.
test test-slow test-all: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKERS)" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The test tools pin some of our dependencies, so only an install without them shows what a user gets.
check-install:
	set -e; env=$$(mktemp -d); trap 'rm -rf "$$env"' EXIT; \
	$(PYTHON) -m venv $$env; $$env/bin/python -m pip install -q .; cd $$env; \
	echo "What is the capital of France?" | PATH= bin/abreast chat --max-tokens 16 | grep Paris

# Needs root and iproute2, and skips without them.
two-hosts: $(VENV)/.dev
	$(BIN)/pytest -q -rsP -m "" tests/ranks/test_two_hosts.py

# Installs nothing and needs no network: it runs on the Python whose torch sees the GPU. ARGS=--help lists its flags.
REPORT ?= gpu-check.json
gpu-check:
	PYTHONPATH=src:tests:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check --report "$(REPORT)" $(ARGS)

# Installs the peers into .bench, and rewrites the table and the chart of docs/benchmarks.md.
bench: $(VENV)/.base
	PYTHONPATH=benchmarks $(BIN)/python -m comparison --torch "$(TORCH)" $(ARGS)

docs: $(VENV)/.base
	$(BIN)/python -m abreast.cli.reference > docs/options.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	@echo "Installing Abreast into $(VENV) ..." >&2
	@$(BIN)/python -m pip install -q -e . >&2
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "$(TORCH)" -e ".[dev]"
	@touch $@ $(VENV)/.base
