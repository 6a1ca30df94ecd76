# Each target sets up .venv itself.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PORT ?= 8000
export MODEL PROMPT PORT

# Compiling every installed module takes minutes, so Python keeps the bytecode of those that are imported instead.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip install --no-compile
INSTALL := $(INSTALLER) --constraint constraints.txt --editable
CUDA_SOURCES = $(shell find cutlass_plans model tests -name '*.cuh' -o -name '*.cu' -o -name '*.h')

.PHONY: run serve test pytest lint format

run: .venv/run-installed
	$(BIN)/mirgemm generate "$$MODEL" "$$PROMPT" --quantize nvfp4 --temperature 0 --max-tokens 100

serve: .venv/serve-installed
	$(BIN)/mirgemm serve "$$MODEL" --port "$$PORT"

test: lint pytest

pytest: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/dev-installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CUDA_SOURCES)

.venv/run-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/serve-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[serve]'
	touch $@ .venv/run-installed

.venv/dev-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@ .venv/run-installed .venv/serve-installed
