PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Settings that slow a peer's BLAS would flatter us.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: demo test lint pytest manual bench gpu

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: lint pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

manual: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --doctest-modules tests/manual.py jaxridge

bench: $(VENV)/installed
	for job in grid embedding selection breadth overhead billion; do $(BENCH) bench/$$job.py || exit; done

# Installs nothing: it uses the JAX, pytest and optax that a GPU machine already has.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 240 $(PYTHON) -m pytest -q -n 8 \
		tests/test_cases.py tests/test_grid.py tests/test_sweep.py tests/test_values.py; \
	status=$$?; PYTHONPATH=. timeout 220 $(PYTHON) bench/gpu.py && exit $$status

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --upgrade -e ".[dev]"
	touch $@
