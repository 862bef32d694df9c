PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/installed
NODE_EXAMPLE := examples/node/node_modules/installed
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
STUBS ?= protos

.PHONY: install demo programs test test-compose test-cluster lint stubs check-stubs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/pgkq train HalfCheetah-v5 --max-episode-steps 200 --budget 20 --iterations 150

# The tests drive a real browser, XFOIL, and a reward server written for Node.
programs:
	@missing=$$(for pair in chromium:chromium npm:npm xfoil:xfoil Xvfb:xvfb; do \
		command -v $${pair%:*} >/dev/null || echo $${pair#*:}; done; \
		[ -d /usr/share/fonts/X11/misc ] || echo xfonts-base); \
		[ -z "$$missing" ] || { $(SUDO) apt-get update -q && $(SUDO) apt-get install -qy $$missing; }

$(NODE_EXAMPLE): examples/node/package.json | programs
	cd examples/node && npm install --no-audit --no-fund
	touch $@

test: $(INSTALLED) programs $(NODE_EXAMPLE)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# These need root, and start a Docker engine in namespaces of their own.
test-compose: $(INSTALLED)
	tests/live/run.sh tests/live/test_compose.py

test-cluster: $(INSTALLED)
	tests/live/run.sh tests/live/test_ray_up.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy/roles.py
	$(BIN)/lint-imports

stubs: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I protos protos/pgkq_protos/v1/*.proto \
		--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
		--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet,only_sync:$(STUBS)

check-stubs: $(INSTALLED)
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent stubs STUBS="$$fresh" && \
		diff -r -x '*.proto' -x '__*' "$$fresh/pgkq_protos/v1" protos/pgkq_protos/v1
