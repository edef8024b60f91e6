PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BYTECODE := --compile-bytecode
INSTALL = $(BIN)/uv pip install --quiet $(BYTECODE) --python $(BIN)/python \
	--constraint constraints.txt
# wakman supports the latest two releases of vLLM.
VLLM := 0.36.0
PREVIOUS_VLLM := 0.35.0

.PHONY: compare test test-previous-vllm quick lint bench train results

## The two main comparisons: eviction on the 20 mixes, and admission under overload.
## Pass overrides for the first as ARGS="seeds=[0] out=runs/mine".
compare: $(VENV)/.base
	$(BIN)/wakman compare $(ARGS)
	$(BIN)/wakman compare experiment=admission

## Installs everything, vLLM and a browser included, then lints, type-checks and tests.
## The tests that start vLLM run beside the others, and report when those have ended.
## They are the longer half, so those that need no engine, and those of MOVED, follow the others.
## Python compiles what they import, once, which is far less than all that is installed.
MOVED := tests/test_docs.py tests/engines/test_vllm_model.py
ENGINES := vllm and not no_engine and not gpu
test: BYTECODE :=
test: export PYTHONDONTWRITEBYTECODE =
test: export OMP_NUM_THREADS = 1
test: $(VENV)/.all
	$(BIN)/python tests/helpers/compile_kernels.py drivers & \
	$(BIN)/python tests/helpers/browser.py && $(BIN)/python tests/helpers/programs.py && $(MAKE) lint && \
	$(BIN)/python tests/helpers/compile_kernels.py policies; status=$$?; wait $$! && exit $$status
	$(BIN)/pytest -m "$(ENGINES)" $(MOVED:%=--ignore=%) -p no:cacheprovider $(ARGS) \
		> build/vllm-tests.log 2>&1 & \
	$(BIN)/pytest -m "not vllm and not slurm" $(ARGS); ours=$$?; \
	$(BIN)/pytest -m no_engine $(ARGS) || ours=1; \
	$(BIN)/pytest -m "$(ENGINES)" $(MOVED) $(ARGS) || ours=1; \
	wait $$!; theirs=$$?; cat build/vllm-tests.log; [ $$ours = 0 ] && [ $$theirs = 0 ]

## Runs the tests that use vLLM on its previous release, in an environment of its own.
test-previous-vllm: export PYTHONDONTWRITEBYTECODE =
test-previous-vllm: export OMP_NUM_THREADS = 1
test-previous-vllm:
	$(MAKE) VENV=.venv-previous VLLM=$(PREVIOUS_VLLM) BYTECODE= .venv-previous/.all
	.venv-previous/bin/python tests/helpers/programs.py
	.venv-previous/bin/pytest -m "vllm and not gpu" $(ARGS)

## The tests to run while working: the core, with no vLLM, browser or training.
QUICK_ONE := admission cache control/test_control.py envs/test_env.py selection test_imports.py \
	simulator/test_simulator.py test_promises.py
QUICK_TWO := policies predictor jit/test_work.py traffic/test_suite.py traffic/test_traffic.py
quick: export OMP_NUM_THREADS = 1
quick: export WAKMAN_RANDOM_TRACES = 100
quick: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/python tests/helpers/compile_kernels.py drivers & \
	$(BIN)/python tests/helpers/compile_kernels.py policies; status=$$?; wait $$! && exit $$status
	mkdir -p build
	$(BIN)/pytest -q -m "not vllm and not slurm" -p no:cacheprovider $(QUICK_TWO:%=tests/%) > build/quick.log 2>&1 & \
	$(BIN)/pytest -q -m "not vllm and not slurm" $(QUICK_ONE:%=tests/%); one=$$?; \
	wait $$!; two=$$?; cat build/quick.log; [ $$one = 0 ] && [ $$two = 0 ]

# mypy cannot follow pyproject's package-dir, so it reads a tree of links laid out as installed.
lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/wakman
	ln -s "$(CURDIR)"/wakman/* build/typed/wakman/
	for part in agents conf envs scripts; do ln -s "$(CURDIR)/$$part" build/typed/wakman/; done
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p wakman

## The peers are no dependencies of the package. libCacheSim is GPL, and AISimulate's replay needs
## just one of the many libraries that it asks for.
INSTALL_PEERS = $(INSTALL) libcachesim pydantic && \
	$(INSTALL) --no-deps aisimulate==0.13.0.dev202610270000000085
bench: $(VENV)/.base
	$(INSTALL_PEERS)
	$(BIN)/wakman bench $(ARGS)

## Runs or resumes whatever results/ lacks, and writes its tables. ARGS names experiments.
results: $(VENV)/.base
	$(BIN)/python -m wakman.scripts.research.results $(ARGS)

## Trains every shipped selector, and the further seeds of PPO that results/ compares them with.
## It is long. The same command resumes it, and `make -j2 train` uses two cores.
STEPS_paper := steps=60000
STEPS_classic := steps=100000
STEPS_all := steps=30000
# Over the paper's two arms it pays to switch at every step, which a cost would train away.
OWN_ppo-paper := steps=100000 agent.switch_cost=0
SHIPPED := $(foreach agent,linucb thompson ppo,$(foreach arms,paper classic all serving,$(agent)-$(arms)))
OTHER_SEEDS := $(foreach arms,classic all,ppo-$(arms)-1 ppo-$(arms)-2)
# The controllers. docs/benchmark.md tells how the shipped seeds were chosen.
SHIPPED += tuned learned
OTHER_SEEDS += learned-1 learned-2 learned-3 learned-4 cma ppo-control
CONTROL_tuned := agent=tuned seed=1
CONTROL_cma := agent=cma
CONTROL_ppo-control := agent=ppo env=ServingControl-v0 steps=122880
CONTROL_learned := agent=scorer
$(foreach seed,1 2 3 4,$(eval CONTROL_learned-$(seed) := agent=scorer seed=$(seed)))
train: $(SHIPPED:%=runs/shipped/%.safetensors) $(OTHER_SEEDS:%=runs/shipped/%.safetensors)
	cp $(SHIPPED:%=runs/shipped/%.safetensors) wakman/selection/shipped/
	cp $(OTHER_SEEDS:%=runs/shipped/%.safetensors) results/selectors/

part = $(word $(1),$(subst -, ,$*))
switching = agent=$(call part,1) arms=$(call part,2) $(or $(OWN_$*),$(STEPS_$(call part,2))) \
	seed=$(or $(call part,3),0)
runs/shipped/%.safetensors: | $(VENV)/.all
	$(BIN)/wakman train $(or $(CONTROL_$*),$(switching)) judge_seeds=[] $(ARGS) out=runs/shipped/$*
	$(BIN)/wakman export run=runs/shipped/$* out=$@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable ".[convert,optuna,parquet,rl,slurm,wandb,vllm,dev]" vllm==$(VLLM)
	$(INSTALL_PEERS)
	touch $@ $(VENV)/.base
