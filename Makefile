PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Settings that slow a peer's BLAS would flatter us, and an installed package has its bytecode.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u PYTHONDONTWRITEBYTECODE $(BIN)/python

.PHONY: demo test test-all lint manual bench gpu gpu-compile

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: test
	$(BIN)/pytest -q -n 2 -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

manual: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --doctest-modules tests/manual.py jaxridge

bench: $(VENV)/installed
	for job in first_calls workflow real selection experiments grid spectra embedding overhead billion; do \
		$(BENCH) bench/$$job.py || exit; done

# Installs nothing: it uses the JAX, pytest and optax that a GPU machine already has.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 240 $(PYTHON) -m pytest -q -n 8 \
		tests/solvers/test_cases.py tests/solvers/test_routes.py tests/estimates/test_values.py \
		tests/sweeps/test_grid.py tests/sweeps/test_learning_curves.py tests/sweeps/test_spectra.py \
		tests/sweeps/test_sweep.py -m "not slow"; \
	status=$$?; PYTHONPATH=. timeout 220 $(PYTHON) bench/gpu.py && exit $$status

# Needs no GPU, but 4 GB of packages. Its JAX is the one that GPU images ship.
gpu-compile: .venv-cuda/installed
	JAX_PLATFORMS=cpu PYTHONPATH=. .venv-cuda/bin/python bench/gpu_compile.py

.venv-cuda/installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -q "jax[cuda13]==0.11.2" optax threadpoolctl tqdm
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --upgrade -e ".[dev]"
	touch $@
