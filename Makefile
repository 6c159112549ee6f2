PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-cuda benchmark

demo: .venv/.installed
	$(BIN)/lowkey train --epochs 5

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -m "not slow"

test-all: test
	$(BIN)/pytest -m slow

test-cuda: .venv/.installed-dev
	$(BIN)/pytest -m cuda

benchmark: .venv/.installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install --editable ".[$*]"
	touch $@
