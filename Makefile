PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin

.PHONY: demo test coverage test-cuda test-gpu lint bench reference

demo: $(VENV)/.installed
	$(BIN)/gpubench train --epochs 100

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(TESTS)

coverage: $(VENV)/.installed-dev
	$(BIN)/coverage erase
	PYTHONPATH=$(CURDIR)/tests/worker_coverage $(BIN)/coverage run -m pytest $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-cuda: $(VENV)/.installed-dev $(CUDA_VENV)/.installed
	CUDA_VENV=$(abspath $(CUDA_VENV)) $(BIN)/python -m pytest $(or $(TESTS),tests/null_cuda)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[gpu]'
	$(BIN)/python -m pytest -m gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed
	$(BIN)/python docs/make_reference.py

bench: $(VENV)/.installed .venv-bench/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[torch]'
	$(BIN)/python -m benchmarks.peers --peer-python .venv-bench/bin/python $(BENCH)

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11, 4) and "gpubench needs Python 3.11.4 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing TensorFlow and the rest into $(VENV); this takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# PyTorch's CUDA build gets an environment of its own: it is several GB, and its libraries clash with TensorFlow's.
$(CUDA_VENV)/.installed: requirements-torch.txt constraints.txt tests/null_cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	@echo "Installing PyTorch's CUDA build into $(CUDA_VENV); this takes a few minutes, once."
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/python -m pip install --quiet --constraint $(CUDA_VENV)/constraints.txt \
		--requirement requirements-torch.txt --requirement tests/null_cuda/requirements.txt
	touch $@

# The peers get an environment of their own, so that JAX stays out of the product's.
.venv-bench/.installed: Makefile
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet torch==2.13.0 numpy jax
	touch $@
