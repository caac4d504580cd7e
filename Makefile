PYTHON ?= python3
FLOORS ?= build/floors
BIN := .venv/bin

.PHONY: demo docs test test-all test-floors test-slurm lint

demo: .venv/installed
	$(BIN)/lidbench demo

# The manual's tables of keys come from their declarations in bench/config.
docs: .venv/installed
	$(BIN)/python -m lidbench.bench.config.manual docs/configuration.md

# One thread for each of the two workers: tiny models gain nothing from more. Many tests start
# processes, which would each compile the package if no bytecode were kept.
test: .venv/installed
	OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_OPTIONS)

test-all: PYTEST_OPTIONS = --slow
test-all: test

# A second environment, with the lowest version that pyproject.toml admits of each dependency.
test-floors: FLOOR_TESTS ?= tests/tasks
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	sed -n '/^dependencies/,/^dev =/p' pyproject.toml | grep -oE '[][a-z0-9_,-]+>=[0-9.]+' \
		| sed -E 's/\[.*\]//; s/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --constraint $(FLOORS)/floors.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest $(FLOOR_TESTS)
	rm -rf $(FLOORS)/demo
	$(FLOORS)/bin/lidbench demo out=$(FLOORS)/demo/runs cache.dir=$(FLOORS)/demo/cache

# Needs root on Debian or Ubuntu: it installs and starts a Slurm with two nodes.
test-slurm: .venv/installed
	$(BIN)/lidbench sweep demo data=tasks/demo upstream=whisper-tiny-trim out=build/slurm --fetch-only
	tests/slurm/with-cluster $(BIN)/pytest -rP tests/slurm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
