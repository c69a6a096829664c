BIN := .venv/bin
VARIANT ?= mpich-glvnd
PYTEST ?=
BENCH ?=
# Each worker starts its own daemons and bootstraps its own base, so more of them gain little.
WORKERS := --numprocesses=auto --maxprocesses=2 --dist=loadgroup
# The tests start a Docker daemon, mount filesystems and act as a second user.
AS_ROOT := $(shell [ "$$(id -u)" -eq 0 ] || echo sudo --preserve-env env "'PATH=$$PATH'")

.PHONY: image dist check test test-heavy lint bench bench-commands

image:
	@scripts/setup.sh image
	$(BIN)/imgbuild build --variant $(VARIANT) --bootstrap --format sqsh,sif

dist:
	@scripts/setup.sh dist
	$(BIN)/python scripts/dist.py dist

lint:
	@scripts/setup.sh check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	find builder recipes scripts -name '*.sh' -exec .venv/tools/bin/shellcheck --external-sources --source-path=SCRIPTDIR .ci/run {} +
	$(BIN)/hadolint images/*/Dockerfile
	$(BIN)/imgbuild generate --check

check: lint
	$(BIN)/python -B -m pytest --numprocesses=auto --maxprocesses=8 -m 'not testbed and not heavy' $(PYTEST)

test: lint
	@scripts/setup.sh test
	$(AS_ROOT) $(BIN)/python -B -m pytest $(WORKERS) $(PYTEST)

test-heavy:
	@scripts/setup.sh test
	$(AS_ROOT) $(BIN)/python -B -m pytest $(WORKERS) -m heavy $(PYTEST)

bench:
	@scripts/setup.sh test
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/edit.py
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/rebuild.py
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/network.py
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/pingpong.py
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/pyxis.py
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/convert.py $(BENCH)

bench-commands:
	@scripts/setup.sh test
	$(AS_ROOT) env PYTHONPATH=tests $(BIN)/python -B benchmarks/commands.py
