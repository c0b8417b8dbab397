PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses=2 --dist=worksteal $(ARGS)
# The lower bound in pyproject.toml, such as 2.11.
OLDEST := $(shell sed -n 's/^ *"torch>=\([0-9.]*\)",/\1/p' pyproject.toml)

.PHONY: run test test-torch test-oldest test-newest lint docs benchmark

run: .venv/ready
	$(BIN)/nnrmt $(ARGS)

test: .venv/ready
	$(BIN)/python $(PYTEST)

test-torch: test-oldest test-newest

test-oldest: TORCH := torch==$(OLDEST).0
test-newest: TORCH := torch
# Everything but torch is pinned. Pip runs each time, so that a new release of torch is taken.
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venvs/$*
	grep -v '^torch==' requirements.txt > .venvs/$*/requirements.txt
	.venvs/$*/bin/pip install --quiet --upgrade '$(TORCH)' --requirement .venvs/$*/requirements.txt
	.venvs/$*/bin/pip install --quiet --no-deps --editable .
	.venvs/$*/bin/python -c 'import torch; print("torch", torch.__version__)'
	.venvs/$*/bin/python $(PYTEST)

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
