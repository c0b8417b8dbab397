PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint docs benchmark

run: .venv/ready
	$(BIN)/nnrmt $(ARGS)

test: .venv/ready
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build --strict

benchmark: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
