PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000

BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --constraint constraints.txt
NATIVE := $(wildcard async_engine/backends/cpu/native/* sampler/native/*)

.PHONY: serve test lint check-wheel install

serve: .venv/installed
	$(BIN)/headrace serve $(MODEL) --port $(PORT) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

# mypy does not follow the folder-to-package mapping, so it reads a tree of links.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/linked && mkdir -p build/linked/headrace
	ln -s $(abspath $(wildcard async_engine/*) api cache load_tests sampler) build/linked/headrace
	MYPYPATH=build/linked $(BIN)/mypy -p headrace
	$(BIN)/python .ci/check_imports.py

check-wheel: .venv/installed-dev
	$(BIN)/python .ci/check_wheel.py

install: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP_INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
