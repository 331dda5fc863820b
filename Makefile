PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCH_INDEX ?= $(shell sh deploy/torch-index.sh)
BIN := .venv/bin
OPENAI_SDK := @openai/agents-realtime@0.20.0
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'

.PHONY: openai-sdk run test test-browser test-models test-slow test-frameworks test-lowest parrot gpu-check lint

# An environment whose Python is too old, or is gone, is made afresh.
ifeq ($(shell $(BIN)/python $(NEW_ENOUGH) 2>/dev/null && echo yes),)
.PHONY: .venv/.torch
AFRESH := --clear
endif

run: .venv/.run
	$(BIN)/duplex serve $(ARGS)

# Many tests wait on the clock, so two processes of one thread each finish sooner than one process of two.
# A file stays in one process, since its tests share their models.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-browser: .venv/.dev
	$(BIN)/pytest -m browser $(ARGS)

test-models: .venv/.all
	$(BIN)/pytest -m models $(ARGS)

test-slow: .venv/.all
	$(BIN)/pytest -m 'slow and not models' $(ARGS)

test-frameworks: .venv/.all
	$(BIN)/pytest -m frameworks tests/frameworks $(ARGS)

test-lowest: .venv/.dev
	$(BIN)/python .ci/lowest.py $(ARGS)

# ARGS is a checkout of the Free Spoken Digit Dataset.
parrot: .venv/.all
	$(BIN)/python -m training.parrot $(ARGS)

# OpenAI's browser SDK, for the WebRTC tests. They need only its one-file bundle, so none of its dependencies come.
openai-sdk:
	mkdir -p tests/webrtc/sdk
	cd tests/webrtc/sdk && tar -xzf "$$(npm pack --silent $(OPENAI_SDK))" --strip-components=3 \
		package/dist/bundle/openai-realtime-agents.umd.js

# Installs nothing, so that it also runs on a GPU machine that has only torch, triton, numpy, safetensors, sentencepiece
# and pytest. It takes this checkout's virtual environment if there is one.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu_check $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.torch:
	@$(PYTHON) $(NEW_ENOUGH) || { echo "Duplex needs Python 3.11 or later, and $(PYTHON) is not. \
	Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(AFRESH) .venv
	$(BIN)/pip install $(addprefix --index-url ,$(TORCH_INDEX)) '$(TORCH)'
	touch $@

.venv/.run: .venv/.torch pyproject.toml
	$(BIN)/pip install '$(TORCH)' -e '.[cascade]'
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install '$(TORCH)' -e '.[dev]'
	touch $@

# moshi trains the parrot, and is the reference for LoRA adapters. Its own requirements would replace torch.
.venv/.all: .venv/.torch pyproject.toml
	$(BIN)/pip install '$(TORCH)' -e '.[dev,frameworks]'
	$(BIN)/pip install --no-deps moshi==0.2.13 einops
	touch .venv/.dev $@
