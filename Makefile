PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench

demo: .venv/train.installed
	$(BIN)/sightrank demo

test: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY="scoring upload"` runs some of them.
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ONLY)

EXTRAS_train := train
EXTRAS_dev := train,postgres,dev
EXTRAS_bench := train,bench

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS_$*)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
