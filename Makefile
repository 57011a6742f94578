# Each target sets up .venv with the Python in .python-version and the exact versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# uv finds or downloads the interpreter. Where uv is not installed, $(PYTHON) installs a private copy in .uv.
LOCAL_UV := .uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
UV_PREREQUISITE := $(filter $(LOCAL_UV),$(UV))

.PHONY: demo test test-all lint install lock

demo: $(READY)
	$(BIN)/ehrsatz demo -o demo --force

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-all: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(READY)

$(READY): pyproject.toml requirements.lock .python-version | $(UV_PREREQUISITE)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint requirements.lock --editable '.[dev,survival]'
	touch $@

$(LOCAL_UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

# Resolve the latest release of each dependency, for all platforms.
lock: | $(UV_PREREQUISITE)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate --no-header pyproject.toml -o requirements.lock
