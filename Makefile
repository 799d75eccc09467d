PYTHON ?= python3
BIN := .venv/bin
TUNED := .tools/tuned
FRONTENDS ?= 1

.PHONY: demo test test-tools test-deploy lint tools soak fuzz bench protos lock

# Needs only Python 3.11+ and make.
.venv/ready: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

demo: .venv/ready
	$(BIN)/corepin serve --demo

test: .venv/ready
	$(BIN)/pytest -n 2 -m "not tools and not deploy and not slow"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# These install outside programs under .tools, with micromamba or pip.
tools:
	scripts/install-mindspore.sh
	scripts/install-vulkan.sh
	scripts/install-minio.sh
	scripts/install-clients.sh
	scripts/install-pythons.sh
	PYTHON=$(PYTHON) scripts/install-exports.sh

test-tools: .venv/ready tools
	$(BIN)/pytest -n 2 -m "tools or slow"

test-deploy: .venv/ready
	scripts/install-deploy-tools.sh
	$(BIN)/pytest -n 2 -m deploy

soak: .venv/ready
	$(BIN)/python -m tests.soak --seconds 600 --frontends $(FRONTENDS)

fuzz: .venv/ready
	scripts/fuzz.sh

$(TUNED)/resnet18: | .venv/ready
	$(BIN)/python -m bench.samples resnet18 $(TUNED)/images.npz
	$(BIN)/corepin tune "$$($(BIN)/python -c 'from tests.support.real_models import resnet18; print(resnet18())')" \
		--samples $(TUNED)/images.npz --max-error 0.15 --output $@

bench: .venv/ready $(TUNED)/resnet18
	scripts/install-peers.sh
	$(BIN)/python -m bench --tuned $(TUNED)/resnet18 --images $(TUNED)/images.npz $(BENCH)
	$(BIN)/python -m bench.report

protos: .venv/ready
	$(BIN)/python scripts/generate_protos.py

# Needs uv. Keeps the versions already pinned; add UPGRADE=--upgrade to move them.
lock:
	uv pip compile pyproject.toml --group dev --universal --python-version 3.11 --no-header --no-annotate --quiet \
		$(UPGRADE) --output-file requirements.lock
