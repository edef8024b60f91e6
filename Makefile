PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
	--constraint constraints.txt

.PHONY: compare test lint bench

## The main comparison. Pass overrides as ARGS="seeds=[0] out=runs/mine".
compare: $(VENV)/.base
	$(BIN)/wakman compare $(ARGS)

## Installs everything, vLLM included, then lints, type-checks and tests.
test: lint
	$(BIN)/pytest $(ARGS)

# mypy cannot follow pyproject's package-dir, so it reads a tree of links laid out as installed.
lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/wakman
	ln -s "$(CURDIR)"/wakman/* build/typed/wakman/
	for part in agents conf envs scripts; do ln -s "$(CURDIR)/$$part" build/typed/wakman/; done
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p wakman

## libCacheSim is GPL, so it is installed here as a peer and is no dependency of the package.
bench: $(VENV)/.base
	$(INSTALL) libcachesim
	$(BIN)/wakman bench $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable ".[rl,wandb,vllm,dev]" libcachesim
	touch $@ $(VENV)/.base
