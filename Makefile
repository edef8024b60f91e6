PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
	--constraint constraints.txt

.PHONY: compare test lint bench train results

## The main comparison. Pass overrides as ARGS="seeds=[0] out=runs/mine".
compare: $(VENV)/.base
	$(BIN)/wakman compare $(ARGS)

## Installs everything, vLLM included, then lints, type-checks and tests.
## The tests that start vLLM run beside the others, and report when those have ended.
test: export OMP_NUM_THREADS = 1
test: lint
	$(BIN)/pytest -m "vllm and not gpu" -p no:cacheprovider $(ARGS) > build/vllm-tests.log 2>&1 & \
	$(BIN)/pytest -m "not vllm" $(ARGS); ours=$$?; \
	wait $$!; theirs=$$?; cat build/vllm-tests.log; [ $$ours = 0 ] && [ $$theirs = 0 ]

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

## Runs whatever results/ lacks, and writes its tables.
results: $(VENV)/.base
	$(BIN)/python -m wakman.scripts.results $(ARGS)

## Trains the shipped selectors again, in about an hour. Finished ones are kept in runs/shipped.
SELECTORS := $(foreach agent,linucb thompson ppo,$(foreach arms,paper classic all,$(agent)-$(arms)))
train: $(SELECTORS:%=runs/shipped/%.safetensors)
	cp $^ wakman/selection/shipped/

runs/shipped/%.safetensors: | $(VENV)/.all
	$(BIN)/wakman train agent=$(word 1,$(subst -, ,$*)) arms=$(word 2,$(subst -, ,$*)) seed=0 \
		$(ARGS) out=runs/shipped/$* overwrite=true
	$(BIN)/wakman export run=runs/shipped/$* out=$@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable ".[convert,rl,slurm,wandb,vllm,dev]" libcachesim
	touch $@ $(VENV)/.base
