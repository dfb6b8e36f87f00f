# make run    let the agent mend a failing test in a copy of examples/decay, with the embedded model
# make test   lint, types, import rules and tests
# make quick  the same without the tests that are marked `system`
# make soak   200 runs with faults on the scripted model, and 2,000 with faults in saving and undoing
# make docs   write the generated references anew, and record new public names
# make bench  measure the figures in docs/benchmarks.md; with TREES="...", the code index's too

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = PATH="$$PATH:$(abspath $(BIN))" $(BIN)/pytest -q -n 3 --dist loadgroup

# Read from the environment by the demo, so that no shell interprets it.
unexport TASK
export QUIRE_DEMO_TASK := $(value TASK)

.PHONY: run test quick soak docs bench lint clean

run: $(VENV)/.has-local
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not system"

soak: $(VENV)/.has-dev
	QUIRE_TEST_CHAOS_REPEATS=40 $(BIN)/pytest -q -s tests/evals/test_soak.py::test_chaos
	PYTHONPATH=tests $(BIN)/python -m soak.undo_faults --runs 2000

docs: $(VENV)/.has-dev
	PYTHONPATH=tests $(BIN)/python -m support.references
	QUIRE_TEST_RECORD=1 $(BIN)/pytest -q tests/test_interface.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.has-dev
	$(BIN)/python benchmarks/start.py
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/undo.py
	$(BIN)/python benchmarks/terminal.py
	$(BIN)/python benchmarks/receipts.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/batch_jobs.py
	$(if $(TREES),$(BIN)/python benchmarks/index.py $(TREES))

clean:
	rm -rf $(VENV) dist .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Quire needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/.has-local: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[local]'
	@touch $@

$(VENV)/.has-dev: $(VENV)/.has-local
	$(BIN)/pip install -q -c constraints.txt -e '.[local,bedrock,science,dev]'
	@touch $@
