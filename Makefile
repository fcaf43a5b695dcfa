PYTHON ?= python3
# Any torch from 2.11 serves. To use another: make TORCH=torch==2.11.0 test
TORCH ?= torch==2.13.0
# The tests assert register counts and spills, which depend on the release of NVRTC.
NVRTC ?= nvidia-cuda-nvrtc==13.0.*
# The oldest that a torch brings. It builds sm_70, which NVRTC 13 dropped.
OLD_NVRTC ?= nvidia-cuda-nvrtc-cu12==12.6.*
PYTEST_FLAGS ?= -n 2 --dist worksteal
BIN := .venv/bin

# pip compiles nothing, to save time, so Python must be free to keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-install lint notebooks

demo: .venv/.installed
	$(BIN)/python -m fuser demo

test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

test-install: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/check_install.py

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs the notebooks and stores their outputs in them.
notebooks: .venv/.installed
	$(BIN)/python tests/test_notebooks.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' '$(NVRTC)' '$(OLD_NVRTC)' \
		--editable '.[cu12,cu13,transformers,test,lint]'
	touch $@
