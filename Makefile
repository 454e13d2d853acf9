# Every target sets up what it needs, in $(VENV). `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
WORKERS ?= logical
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal

CONTESTANTS ?= eager,firesteel,firesteel-frozen,torch,torch-frozen,onnxruntime,openvino
RESULTS ?= build/race.json

.PHONY: help setup demo chat test lint test-slow test-cases test-install test-matrix bench

help:  ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s%s\n", $$1, $$2 }' Makefile

setup: $(VENV)/.setup  ## make the development environment

$(VENV)/.setup: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH)
	$(PIP) $(TORCH) --editable '.[test,lint,examples]'
	touch $@

$(VENV)/.bench: $(VENV)/.setup
	$(PIP) $(TORCH) --editable '.[bench]'
	$(PIP) --no-deps openvino
	touch $@

demo: setup  ## compile a sentence embedder, and compare it with eager PyTorch
	$(BIN)/python examples/embed.py

chat: setup  ## talk to a small compiled language model
	$(BIN)/python examples/chat.py

test: lint  ## run the linters and the tests
	$(PYTEST) $(ARGS)

lint: setup  ## run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: setup  ## run the long sweeps
	$(PYTEST) -m slow $(ARGS)

test-cases: setup  ## run every case and architecture twice: on an empty compile cache, then on what that run left
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && for run in cold warm; do \
		echo "== $$run"; $(PYTEST) tests/cases -m '' --compile-cache="$$cache" $(ARGS) || exit; done

test-install: setup  ## install from a wheel and from a git URL, and run each outside the checkout
	$(BIN)/python tools/check_install.py

test-matrix:  ## run the tests on each supported Python, with several releases of torch
	$(PYTHON) tools/matrix.py $(if $(ONLY),--only $(ONLY)) -- $(ARGS)

bench: $(VENV)/.bench  ## race the peers and score the results; ONLY=bert,vit picks workloads
	mkdir -p $(dir $(RESULTS))
	$(BIN)/python benchmarks/race.py --json $(RESULTS) --contestants $(CONTESTANTS) $(if $(ONLY),--only $(ONLY))
	$(BIN)/python benchmarks/score.py $(RESULTS) $(if $(CHECK),--check $(CHECK))
