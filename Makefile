PYTHON ?= python3
# Any torch from 2.11 serves. To use another: make TORCH=torch==2.11.0 test
TORCH ?= torch==2.13.0
# The tests assert register counts and spills, which depend on the release of NVRTC.
NVRTC ?= cuda-toolkit[nvrtc]==13.0.*
PYTEST_FLAGS ?= -n 2 --dist worksteal
BIN := .venv/bin
PRINT_SITE := import site; print(site.getsitepackages()[0])

# pip compiles nothing, to save time, so Python must be free to keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-volta test-install lint notebooks

demo: .venv/.installed
	$(BIN)/python -m fuser demo

test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

# NVRTC 13 dropped sm_70, so its cubins are built in a second environment, with NVRTC 12.
test-volta: .venv/cu12/.installed
	.venv/cu12/bin/python -m fuser info | grep 'NVRTC *12'
	OMP_NUM_THREADS=1 .venv/cu12/bin/python -m pytest -k 'volta or sm_70'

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
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' '$(NVRTC)' --editable '.[cu13,transformers,test,lint]'
	touch $@

# Its own packages come first, and the rest are borrowed from .venv.
.venv/cu12/.installed: .venv/.installed
	$(BIN)/python -m venv .venv/cu12
	.venv/cu12/bin/pip install --quiet 'cuda-bindings==12.9.*' 'cuda-toolkit[nvrtc]==12.9.*'
	$(BIN)/python -c '$(PRINT_SITE)' > "$$(.venv/cu12/bin/python -c '$(PRINT_SITE)')/borrowed.pth"
	touch $@
