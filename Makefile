# Every target makes its own environment in $(VENV). It needs Python 3.11 or newer and a C and C++ compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo

# The `cuda` extra is a large download, and of no use without a GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda)
SOURCES := pyproject.toml $(wildcard ort_ops/runtime/bridge/*)

.PHONY: demo test gpu-test lint old-ort

demo: $(VENV)/.has-base $(CUDA:%=$(VENV)/.has-%)
	mkdir -p $(DEMO)
	$(BIN)/ort-ops rewrite models/detection.onnx -o $(DEMO)/detection.onnx --dim batch=8
	$(BIN)/ort-ops verify models/detection.onnx $(DEMO)/detection.onnx --dim batch=8
	$(if $(CUDA),$(BIN)/ort-ops bench models/detection.onnx --dim batch=8)

test: $(VENV)/.has-dev $(CUDA:%=$(VENV)/.has-%)
	@$(MAKE) --no-print-directory old-ort || echo "The tests on an old ONNX Runtime will be skipped."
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

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install also compiles the bridge, so a change to its source installs again.
$(VENV)/.has-base: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.has-%: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[$*]'
	touch $@ $(VENV)/.has-base
