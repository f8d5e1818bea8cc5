PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt constraints.txt $(shell find csrc -type f)
CPP_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# With None in sys.modules, any import of torch fails.
WITHOUT_TORCH := import sys; sys.modules['torch'] = None; import srcmtm.__main__

.PHONY: demo test lint format benchmark

demo: .venv/installed
	$(BIN)/srcmtm demo

# Threads that spin while they wait would take the other process's core.
test: .venv/installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -c "$(WITHOUT_TORCH)" --help >/dev/null
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_SOURCES)

benchmark: .venv/installed-dev
	$(BIN)/pytest benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
