MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
SHAPES ?= 8B 1B
BIN := .venv/bin

.PHONY: run test lint gpu-check

run: .venv/.installed
	$(BIN)/paceline serve $(MODEL) $(FLAGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the Python that the host has, since it may have no network to install another.
gpu-check:
	PYTHONPATH=src:tests $(PYTHON) -m pytest --noconftest -p gpus -q -rs -k 'not (sm_90 or hosts_memory or nixl)' \
	  tests/test_cuda_*.py; passed=$$?; \
	  PYTHONPATH=src $(PYTHON) benchmarks/gpu.py $(SHAPES) && exit $$passed

# PyTorch comes first and at the tested version, so that a CPU-only wheel in PIP_FIND_LINKS wins.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
