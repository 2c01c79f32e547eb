PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest
# The tests start hundreds of processes, and each would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-peers test-libtpu test-peers-large test-lowest lint site refit bench gpu

demo: .venv/base
	$(BIN)/meshplan plan llama-3-70b --hardware h100 --chips 512 --seq-len 8192 --batch 512 --tokens 15T

# Needs only Python.
test: .venv/dev
	$(PYTEST) -n auto -m "not (engine or browser or docs or peers or accuracy)" --ignore tests/engine

# Real ranks on torch, the page in Chromium and Firefox (on PATH), the examples in the docs, and the left-out scores.
test-full: .venv/full node_modules
	$(PYTEST) -n 2 --dist loadfile -m "engine or browser or docs or accuracy"

# The real trainers and transformers check what we write. The first run builds about 6 GB of environments.
test-peers: .venv/full
	$(BIN)/python scripts/trainer_envs/build.py
	$(PYTEST) -n 2 --dist loadfile -m "peers and not libtpu" tests/peers

# MaxText's tests again, with XLA's TPU compiler in place of simulated slices. Needs x86-64 Linux.
test-libtpu: .venv/full
	$(BIN)/python scripts/trainer_envs/build.py libtpu
	$(PYTEST) -m libtpu tests/peers

# test-peers and test-libtpu on many more jobs, with real training steps. It takes about an hour.
test-peers-large: .venv/full
	$(BIN)/python scripts/trainer_envs/build.py torch transformers jax torchtitan libtpu
	MESHPLAN_PEER_SAMPLES=10 $(PYTEST) -m peers tests/peers
	$(BIN)/python benchmarks/torchtitan.py
	$(BIN)/python benchmarks/transformers_memory.py
	$(BIN)/python benchmarks/tpu_memory.py --fresh 1

# On the lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) scripts/lowest_versions.py

# The explorer as a static folder, which needs no server of ours.
site: .venv/base node_modules
	$(BIN)/python scripts/build_site.py

lint: .venv/full node_modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run check

refit: .venv/base
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m meshplan.evidence.refit docs/scores.md

bench: .venv/full node_modules
	$(BIN)/python scripts/trainer_envs/build.py torch transformers torchtitan
	for script in benchmarks/*.py; do echo "== $$script"; $(BIN)/python $$script || exit 1; done

# On a CUDA machine: the GPU tests, then measured jobs into gpu-runs.jsonl. It measures even if a test fails.
gpu: .venv/full
	$(PIP) peft==0.22.0 accelerate==1.16.0
	$(PYTEST) tests/engine/test_schemes.py -k on_gpus; tested=$$?; \
	$(BIN)/python -m scripts.measure_gpu $(FLAGS) && exit $$tested

.venv/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e .
	touch $@

.venv/dev: .venv/base
	$(PIP) -e ".[dev]"
	touch $@

.venv/full: .venv/dev
	$(PIP) -e ".[torch]" torch==2.13.0 transformers==5.27.1
	touch $@

node_modules: package-lock.json
	npm ci --no-audit --no-fund
	touch $@
