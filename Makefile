PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo course bert horovod test tutorials-test notebooks slurm-test lint bench evidence

demo: .venv/demo
	$(BIN)/tf-mixed demo

course: .venv/course

bert: .venv-bert/installed

horovod: .venv/horovod

test: .venv/test horovod
	$(PYTEST)

tutorials-test: .venv/test horovod bert
	$(PYTEST) tests/tutorials/scripts.py

# The executed copies go to build/notebooks.
notebooks: .venv/test horovod
	$(PYTEST) tests/notebooks/execute.py

slurm-test: .venv/test horovod
	tests/slurm/run

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench horovod
	$(BIN)/python -m benchmarks

evidence: course
	$(BIN)/python tutorials/evidence.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files records that the extra of its name is installed.
.venv/demo .venv/course .venv/test .venv/bench: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

.venv/horovod: .venv/demo tf_mixed/horovod_setup/build.py
	$(BIN)/tf-mixed install-horovod
	touch $@

# A layer over .venv: it has a Keras of its own, and shares TensorFlow and the build of Horovod.
.venv-bert/installed: tutorials/requirements-bert.txt | .venv/course
	$(BIN)/python -m venv .venv-bert
	echo "import site; site.addsitedir(r'''$$($(BIN)/python $(SITE_PACKAGES))''')" \
		> "$$(.venv-bert/bin/python $(SITE_PACKAGES))/below.pth"
	.venv-bert/bin/pip install --quiet --requirement $<
	touch $@
