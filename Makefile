PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL_INPUTS := setup.cfg setup.py $(wildcard wdsproc/codecs/kernels/native/*.[ch])

.PHONY: demo test lint bench clean

demo: $(VENV)/.installed-core
	$(BIN)/wdsproc demo $(ARGS)

test: $(VENV)/.installed-test $(if $(shell command -v micromamba),$(VENV)/aws2/bin/aws)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python tools/bench.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info wdsproc/codecs/kernels/native/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PyPI has only version 1 of the aws CLI. Without this one, the tests of version 2 skip.
$(VENV)/aws2/bin/aws: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/aws2 --channel conda-forge 'awscli>=2'

$(VENV)/.installed-%: $(INSTALL_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.$(if $(filter-out core,$*),[$*])'
	touch $@
