# Every target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
SOURCES := pyproject.toml setup.py requirements.lock $(wildcard limits_middleware/scan/json/c/*)

.PHONY: demo test lint interop fuzz bench load soak wheels lock

demo: .venv/demo
	$(BIN)/limits-demo $(ARGS)

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

interop: .venv/dev
	PYTHON=$(PYTHON) tests/interop/run

fuzz: .venv/dev
	PYTHON=$(PYTHON) tests/fuzz/run $(ARGS)

bench: .venv/dev
	BENCH_WRITE=1 $(BIN)/python -m benchmarks $(ARGS)

load: .venv/demo
	$(BIN)/python -m benchmarks.load_demo $(ARGS)

soak: .venv/dev
	BENCH_WRITE=1 $(BIN)/python -m benchmarks.soak $(ARGS)

wheels:
	PYTHON=$(PYTHON) .ci/wheels $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-annotate --no-header --no-emit-package limits-middleware pyproject.toml -o requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: $(SOURCES) | $(BIN)/python
	$(PIP) --constraint requirements.lock --editable '.[demo,load]'
	touch $@

.venv/dev: $(SOURCES) | $(BIN)/python
	$(PIP) --requirement requirements.lock
	$(PIP) --no-deps --editable .
	touch $@ .venv/demo
