# Every target makes its own environment in $(VENV). It needs Python 3.11 or newer and a C and C++ compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

# The `cuda` extra is a large download, and of no use without a GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && (nvidia-smi | grep -q 'CUDA Version: 12' && echo cuda12 || echo cuda))
SOURCES := pyproject.toml $(wildcard ort_ops/runtime/bridge/*)

.PHONY: demo test gpu-test lint old-ort old-nvrtc ort-cpp wheel

demo: $(VENV)/.has-base $(CUDA:%=$(VENV)/.has-%)
	mkdir -p $(DEMO)
	$(BIN)/ort-ops rewrite models/detection.onnx -o $(DEMO)/detection.onnx --dim batch=8
	$(BIN)/ort-ops verify models/detection.onnx $(DEMO)/detection.onnx --dim batch=8
	$(if $(CUDA),$(BIN)/ort-ops bench models/detection.onnx --dim batch=8)

test: $(VENV)/.has-dev $(CUDA:%=$(VENV)/.has-%)
	@$(MAKE) --no-print-directory old-ort old-nvrtc || echo "The tests on old libraries will be skipped."
	@$(MAKE) --no-print-directory ort-cpp || echo "The tests of the C++ example will be skipped."
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

gpu-test: $(VENV)/.has-dev $(CUDA:%=$(VENV)/.has-%)
	$(BIN)/python tools/gpu_tests.py -q

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest ONNX Runtime that rewritten files run on. The tests start it in a process that sees only this folder.
old-ort: $(VENV)/old-ort/onnxruntime

$(VENV)/old-ort/onnxruntime: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(@D) 'onnxruntime==1.20.*' numpy

# The oldest NVRTC that the cuda12 extra admits.
old-nvrtc: $(VENV)/old-nvrtc/nvidia

$(VENV)/old-nvrtc/nvidia: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(@D) 'nvidia-cuda-nvrtc-cu12==12.8.*'

# ONNX Runtime's released headers and library, from conda-forge, for the C++ example. It needs micromamba.
ort-cpp: $(VENV)/ort-cpp/include

$(VENV)/ort-cpp/include: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge 'onnxruntime-cpp=*=*cpu'

# One manylinux wheel in dist/ for every Python, since the bridge needs none. Zig links it against an old glibc.
MACHINE := $(shell uname -m)
wheel: ZIG := $(abspath $(BIN))/python -m ziglang cc -target $(MACHINE)-linux-gnu.2.28
wheel: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check auditwheel build patchelf wheel ziglang
	rm -rf build/wheel
	CC='$(ZIG)' LDSHARED='$(ZIG) -shared' SETUPTOOLS_EXT_SUFFIX=.so $(BIN)/python -m build --outdir build/wheel
	$(BIN)/wheel tags --remove --python-tag py3 --abi-tag none build/wheel/*.whl
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --only-plat --plat manylinux_2_28_$(MACHINE) --wheel-dir dist build/wheel/*.whl

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install also compiles the bridge, so a change to its source installs again.
$(VENV)/.has-base: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.has-%: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[$*]'
	touch $@ $(VENV)/.has-base
