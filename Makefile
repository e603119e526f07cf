PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL=O0 $(BIN)/pytest

.PHONY: install run test test-models test-real

install: .venv/installed

run: install
	$(BIN)/python app.py

test: install .venv/oldest/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(PYTEST) --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-models: install
	$(PYTEST) --numprocesses 2 -m models

test-real: install
	$(BIN)/pytest -m real_weights

.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Building needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements.txt --editable '.[test]'
	touch $@

.venv/oldest/installed: .venv/installed tests/oldest.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/oldest --requirement tests/oldest.txt --editable '.[build]'
	touch $@
