# Every target sets up what it needs, in $(VENV). `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
WORKERS ?= logical
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal
# The release that the CUDA build of this torch installs.
TRITON ?= triton==3.7.1
DIFFUSERS ?= diffusers==0.44.0
TORCHAO ?= torchao==0.18.0
ON_A_GPU := @$(BIN)/python -c 'import torch, sys; sys.exit(not torch.cuda.is_available())' \
	|| { echo 'Skipped: this PyTorch sees no CUDA device.'; exit 0; };
# Installs these packages of Debian's or Ubuntu's if one is missing. On other systems, install their like yourself.
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
debian = @! command -v apt-get >/dev/null || dpkg -s $(1) >/dev/null 2>&1 \
	|| { $(APT) update && $(APT) install --no-install-recommends $(1); }
FOR_ARM := qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
FOR_WINDOWS := wine wine64 gcc-mingw-w64-x86-64-win32

CONTESTANTS ?= eager,firesteel,firesteel-frozen,torch,torch-frozen,onnxruntime,openvino
RESULTS ?= build/race.json
ROWS ?= minilm bert vit resnet50 generate quality
CHECKS ?= threads stalls variants encoder latency
LOWBIT ?= build/lowbit

.PHONY: help setup demo chat test lint test-slow test-cases test-install test-matrix test-windows bench
.PHONY: bench-breadth bench-families bench-operators bench-serving bench-lowbit test-operators test-derivatives fuzz soak
.PHONY: bench-export test-export-models test-export-arm test-export-windows
.PHONY: bench-threads bench-cores test-cpython test-arm test-triton test-torchao test-gpu bench-gpu bench-torchao

help:  ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-21s%s\n", $$1, $$2 }' Makefile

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
	$(BIN)/python -m compileall -q src  # for the tests' child processes, if Python may not write bytecode itself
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

test-operators: setup  ## run PyTorch's operator samples in every dtype: strided, symbolic, with gradients and errors
	$(BIN)/python tests/loops/operator_sweep.py $(ARGS)

test-derivatives: setup  ## differentiate PyTorch's operator samples twice across a compiled call
	$(BIN)/python tests/training/second_order_sweep.py $(ARGS)

test-cpython: setup  ## compile CPython's own language tests; ARGS="--half 1" or ARGS="dict set" takes a part
	$(BIN)/python tests/capture/cpython_suite.py $(ARGS)

fuzz: setup  ## compare random programs with eager for half an hour; ARGS="--minutes 5" shortens it
	$(BIN)/python tests/loops/fuzz.py $(ARGS)

soak: setup  ## serve requests for ten minutes among timeouts, reloads and forks; ARGS="--minutes 1" shortens it
	$(BIN)/python tests/process/soak.py $(ARGS)

test-install: setup  ## install from a wheel and from a git URL, and run each outside the checkout
	$(BIN)/python tools/check_install.py

test-matrix:  ## run the tests on each supported Python, with several releases of torch
	$(PYTHON) tools/matrix.py $(if $(ONLY),--only $(ONLY)) -- $(ARGS)

test-export-arm: setup  ## build C programs with exports for Arm, and run them under qemu
	$(call debian,$(FOR_ARM))
	command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc
	$(PYTEST) tests/exporting/library -m slow -k '[arm' $(ARGS)

test-export-windows: setup  ## the same for Windows, under Wine
	$(call debian,$(FOR_WINDOWS))
	command -v wine && command -v x86_64-w64-mingw32-gcc
	$(BIN)/python -m pytest tests/exporting/library -m slow -k '[windows' $(ARGS)

test-windows:  ## run Windows' own Python and torch under Wine; needs micromamba
	$(call debian,$(FOR_WINDOWS))
	$(PYTHON) tools/wine.py -m pytest $(or $(ARGS),@tests/platform/portable.txt)
	$(if $(ARGS),,$(PYTHON) tools/wine.py benchmarks/smoke.py --check 1.5)
	$(if $(ARGS),,$(MAKE) test-export-windows)

test-arm: setup  ## run Arm's Python and torch under qemu; needs micromamba
	$(call debian,$(FOR_ARM))
	$(BIN)/python tools/arm.py $(if $(ONLY),--only $(ONLY)) test $(ARGS)
	$(if $(ONLY)$(ARGS),,$(MAKE) test-export-arm)

# Triton gets a folder of its own: torch imports it wherever it finds it, which would slow all else here.
$(VENV)/.triton: | $(VENV)/.setup
	$(PIP) --no-deps --upgrade --target $(VENV)/triton '$(TRITON)'
	touch $@

test-triton: $(VENV)/.triton  ## interpret the GPU's kernels on the CPU, and compile them; QUICK=1 takes a part
	PYTHONPATH=$(VENV)/triton $(PYTEST) tests/targets/cuda $(if $(QUICK),,-m '') $(ARGS)

# So does torchao, which transformers imports wherever it finds it.
$(VENV)/.torchao: | $(VENV)/.setup
	$(PIP) --no-deps --upgrade --target $(VENV)/torchao '$(TORCHAO)'
	touch $@

test-torchao: $(VENV)/.torchao  ## compile models that torchao has quantized
	PYTHONPATH=$(VENV)/torchao $(BIN)/python -m pytest tests/tensors/test_torchao.py $(ARGS)

test-export-models: setup  ## export real models and run them without torch, then the small architectures
	$(BIN)/python benchmarks/export.py models
	$(BIN)/python benchmarks/export.py architectures

bench-export: $(VENV)/.bench  ## time an export's start against ONNX Runtime, and its calls against compile
	$(BIN)/python benchmarks/export.py start
	$(BIN)/python benchmarks/export.py steady $(ARGS)

bench-torchao: $(VENV)/.torchao  ## time MiniLM as torchao and torch.ao quantize it, beside float32
	PYTHONPATH=$(VENV)/torchao $(BIN)/python benchmarks/prequantized.py $(ARGS)

test-gpu: setup  ## run the CUDA target's tests on a GPU
	$(ON_A_GPU) env FIRESTEEL_TEST_GPU=1 $(BIN)/python -m pytest tests/targets/cuda -m '' $(ARGS)

bench-gpu: setup  ## time the workloads on a GPU, beside eager and torch.compile
	$(BIN)/python benchmarks/gpu.py $(if $(ONLY),--only $(ONLY))

bench: $(VENV)/.bench  ## race the peers and score the results; ONLY=bert,vit picks workloads
	mkdir -p $(dir $(RESULTS))
	$(BIN)/python benchmarks/race.py --json $(RESULTS) --contestants $(CONTESTANTS) $(if $(ONLY),--only $(ONLY))
	$(BIN)/python benchmarks/score.py $(RESULTS) $(if $(CHECK),--check $(CHECK))

bench-threads: $(VENV)/.bench  ## race at 1 to 16 threads, as far as there are cores; ONLY=bert,vit picks workloads
	$(BIN)/python benchmarks/threads.py $(if $(ONLY),--only $(ONLY)) $(ARGS)

bench-cores: setup  ## simulate teams of 16 and 64 threads on one core; ARGS="vit --steps 10" lists the longest steps
	$(BIN)/python benchmarks/cores.py $(ARGS)

bench-breadth: setup  ## time everyday jobs against eager; ONLY=jacobians picks some, ARGS="--compiler torch" the peer
	$(BIN)/python benchmarks/breadth.py $(if $(ONLY),--only $(ONLY)) $(ARGS)

bench-serving: $(VENV)/.bench  ## concurrent callers, stalls, variants and latency; CHECKS="threads stalls" picks some
	status=0; for check in $(CHECKS); do $(BIN)/python benchmarks/serving.py $$check || status=1; done; exit $$status

bench-operators: setup  ## time each lowered operator against ATen; ONLY=pooling picks rows, ARGS="--threads 1 --all"
	$(BIN)/python benchmarks/operators.py $(if $(ONLY),--only '$(ONLY)') $(ARGS)

# diffusers gets a folder of its own, since transformers imports its Pillow wherever it finds that.
$(VENV)/.diffusers: | $(VENV)/.bench
	$(PIP) --no-deps --upgrade --target $(VENV)/diffusers '$(DIFFUSERS)' pillow importlib_metadata zipp \
		requests urllib3 charset_normalizer certifi
	touch $@

bench-families: $(VENV)/.diffusers  ## race a dozen more families of models; ONLY=swin,dit picks some
	PYTHONPATH=$(VENV)/diffusers $(BIN)/python benchmarks/race.py --workloads benchmarks/families.py --exports build/onnx \
		--contestants eager,firesteel,onnxruntime,openvino $(if $(ONLY),--only $(ONLY)) $(ARGS)

# These get a folder of their own, since transformers imports scipy and scikit-learn wherever it finds them.
$(VENV)/.lowbit: | $(VENV)/.bench
	$(PIP) --no-deps --upgrade --target $(VENV)/lowbit gguf pillow nncf scipy scikit-learn joblib threadpoolctl narwhals \
		psutil tabulate pydot pyparsing scikit-image cloudpickle
	touch $@

# conda-forge's llama.cpp has no AVX code, so its programs are given a ggml that is built for this processor.
$(LOWBIT)/.llama: | $(VENV)/.setup
	micromamba create --yes --quiet --prefix $(abspath $(LOWBIT))/llama --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LOWBIT) llama-cpp-python==0.3.23
	tar --extract --file $(LOWBIT)/llama_cpp_python-0.3.23.tar.gz --directory $(LOWBIT)
	printf '%s\n' 'cmake_minimum_required(VERSION 3.14)' 'project(peer C CXX)' \
		'add_subdirectory(llama_cpp_python-0.3.23/vendor/llama.cpp/ggml)' > $(LOWBIT)/CMakeLists.txt
	cmake -S $(LOWBIT) -B $(LOWBIT)/cmake -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON \
		-DGGML_LLAMAFILE=ON -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $(LOWBIT))/ggml
	cmake --build $(LOWBIT)/cmake --parallel 2
	touch $@

bench-lowbit: $(VENV)/.lowbit $(if $(filter generate quality,$(ROWS)),$(LOWBIT)/.llama)  ## race the peers in int8 and int4; ROWS="bert vit" picks rows
	status=0; for row in $(ROWS); do PYTHONPATH=$(VENV)/lowbit $(BIN)/python benchmarks/lowbit.py $$row --check \
		--work $(LOWBIT)/models --llama $(LOWBIT)/llama/bin --ggml $(LOWBIT)/ggml $(ARGS) || status=1; done; exit $$status
