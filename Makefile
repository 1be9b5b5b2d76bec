PYTHON ?= python3
VENV ?= .venv
# Another release than the locked one, such as torch==2.15.0.
TORCH ?=
# uv is several times faster than pip, but ignores pip's configuration.
INSTALLER ?= pip
BIN := $(VENV)/bin
# Each torch release pins these itself.
TORCH_PINS := ^(torch|triton|cuda-.*|nvidia-.*)==
CONSTRAINTS := $(VENV)/constraints.txt
INSTALL_pip := $(BIN)/pip install
INSTALL_uv := $(BIN)/uv pip install --python $(BIN)/python
INSTALL := $(INSTALL_$(INSTALLER)) --quiet --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo lock hooks lint test test-all test-quick coverage bench gpu FORCE

install: $(VENV)/.installed

demo: install
	$(BIN)/brats demo

# Keeps the locked versions that still fit pyproject.toml. ARGS=--upgrade takes the latest ones.
lock: $(if $(wildcard $(BIN)/uv),,$(VENV)/.installed-dev)
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.14 --no-annotate \
		--custom-compile-command "make lock" --output-file constraints.txt $(ARGS)

hooks: $(VENV)/.installed-dev
	$(BIN)/pre-commit install

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run slurm/*.sbatch tests/tools/*.sh
	$(BIN)/hadolint Dockerfile

test: lint test-all

test-all: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

coverage: $(VENV)/.installed-dev
	$(PYTEST) --cov --cov-report term --cov-report html $(ARGS)

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# GPU_PYTHON names an interpreter that already has the dependencies, for a machine that can't install them.
gpu: $(if $(GPU_PYTHON),,$(VENV)/.installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# The environment remembers TORCH, so that a later `make test` without it doesn't replace that release.
$(VENV)/torch.txt: $(if $(TORCH),FORCE) | $(VENV)/pyvenv.cfg
	printf '%s' "$(TORCH)" | cmp -s - $@ || printf '%s' "$(TORCH)" > $@

$(CONSTRAINTS): constraints.txt $(VENV)/torch.txt
	if [ -s $(VENV)/torch.txt ]; then grep -Ev '$(TORCH_PINS)' $<; cat $(VENV)/torch.txt; else cat $<; fi > $@

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(if $(filter uv,$(INSTALLER)),$(INSTALL_pip) --quiet --constraint $(CONSTRAINTS) uv)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
