# Each target sets up its own environment in $(VENV).
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin

# The fused kernel needs jax 0.11.2, which needs Python 3.12.
ifndef PYTHON
PYTHON := $(shell \
  for python in python3 python3.12 python3.13 python3.14 "$$HOME"/.pyenv/versions/3.1[2-9]*/bin/python; do \
    "$$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
      && echo "$$python" && exit; \
  done; echo python3)
endif

# The extra that the driver and every GPU support: cuda (CUDA 13), cuda12 or none.
ifeq ($(origin CUDA_EXTRA), undefined)
CUDA_EXTRA := $(shell \
  nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F, ' \
    $$1 + 0 > 0 && $$2 + 0 > 0 { driver = $$1 + 0; if (!lowest || $$2 + 0 < lowest) lowest = $$2 + 0 } \
    END { if (driver >= 580 && lowest >= 7.5) print "cuda"; \
          else if (driver >= 525 && lowest >= 5.2) print "cuda12" }')
endif
COMMA := ,
CUDA := $(if $(CUDA_EXTRA),$(COMMA)$(CUDA_EXTRA))

.PHONY: run test lint docs bench check-gpu print-python

run: $(VENV)/has-plot
	$(BIN)/python -m examples.quickstart $(if $(DATA),"$(DATA)" $(if $(LABELS),"$(LABELS)"))

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/python .ci/check_layers.py jaxkern

docs: $(VENV)/has-docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --keep-going --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

check-gpu: $(VENV)/has-dev
	$(BIN)/python -m bench.check

print-python:
	@echo "$(PYTHON)"

# An existing environment is reused, so that a different PYTHON cannot overwrite it.
$(VENV)/has-%: pyproject.toml
	@test -n "$(CUDA_EXTRA)" || ! command -v nvidia-smi >/dev/null || \
	  echo "Installing for the CPU. A GPU needs driver 525 and compute capability 5.2, or later."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*$(CUDA)]" "$(JAX)"
	touch $@
