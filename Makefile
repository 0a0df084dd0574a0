PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint horovod bench

demo: .venv/demo
	$(BIN)/tf-mixed demo

test: .venv/test horovod
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

horovod: .venv/horovod

bench: .venv/bench horovod
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files records that the extra of its name is installed.
.venv/demo .venv/test .venv/bench: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

.venv/horovod: .venv/demo tf_mixed/horovod_setup/build.py
	$(BIN)/tf-mixed install-horovod
	touch $@
