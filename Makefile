PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests and benchmarks start many interpreters, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-pythons lint format sql soak bench clean

install: $(VENV)/installed

$(VENV)/usable: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/usable

demo: $(VENV)/usable
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal -rs

# Replay leans on asyncio's internals, and sending code on bytecode, so both are checked on every supported Python.
# This needs micromamba.
ON_EVERY_PYTHON := tests/replay/test_generated_bodies.py tests/replay/test_rules_of_recovery.py tests/util/test_ray_programs.py
PYTHONS ?= 3.11 3.12 3.13 3.14
.PRECIOUS: .pythons/%/installed

.pythons/%/installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet --editable ".[postgres]" numpy pytest pytest-asyncio pytest-timeout
	touch $@

test-pythons: $(PYTHONS:%=.pythons/%/installed)
	set -e; for version in $(PYTHONS); do .pythons/$$version/bin/python -m pytest $(ON_EVERY_PYTHON); done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Compiles actorflow/_store/statements and schema.py into actorflow/_store/compiled.
sql: install
	$(BIN)/python -m actorflow._store.statements._compiler
	$(BIN)/ruff format --quiet actorflow/_store/compiled

soak: install
	$(BIN)/python -m pytest --timeout 3600 --capture no tests/soak

bench: install
	$(BIN)/python tests/benchmarks/run.py $(ROWS)

clean:
	rm -rf $(VENV) .bench .pythons .mypy_cache .pytest_cache .ruff_cache dist
