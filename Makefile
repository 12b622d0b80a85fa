PYTHON ?= python3
BIN := .venv/bin

# Python compiles just the modules that are used, once, which saves a minute over pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all quick lint docs hooks lab model

demo: .venv/.has-base
	$(BIN)/evalkit demo

test: .venv/.has-test
	$(BIN)/pytest -n auto --dist loadfile --skip-slow

test-all: .venv/.has-test
	$(BIN)/pytest -n auto --dist loadfile

quick: .venv/.has-test
	$(BIN)/pytest -n auto tests/test_architecture.py tests/test_docs.py tests/core tests/stats

lint: .venv/.has-ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_examples.py

docs: .venv/.has-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

hooks: .venv/.has-ci
	$(BIN)/pre-commit install

lab: .venv/.has-lab
	$(BIN)/jupyter lab --ip 127.0.0.1 notebooks

model: .venv/.has-model
	$(BIN)/python scripts/local_model.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each target installs only the extra that it needs.
.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
