PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests and benchmarks start many interpreters, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint format soak bench clean

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal -rs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

soak: install
	$(BIN)/python -m pytest --timeout 3600 --capture no tests/soak

bench: install
	$(BIN)/python tests/benchmarks/run.py $(ROWS)

clean:
	rm -rf $(VENV) .bench .mypy_cache .pytest_cache .ruff_cache dist
