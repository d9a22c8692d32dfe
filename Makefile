# `make demo` and `make test` install their dependencies in .venv.
# ONNX Runtime has no build for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
# Extra arguments for pip, such as a torch version or index.
PIP_ARGS ?=
BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/stack.done
	$(BIN)/fineseg demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/tests.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The GPU tests, then the benchmarks. Results are saved incrementally in work_dirs/gpu.
gpu: .venv/tests.done
	PATH="$(CURDIR)/$(BIN):$$PATH" bash benchmarks/gpu.sh

.venv/stack.done: .python-version setup.cfg requirements/runtime.txt requirements/stack.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[stack]" $(PIP_ARGS)
	touch $@

# The two reference implementations have conflicting requirements, so they use --no-deps.
.venv/tests.done: .venv/stack.done requirements/tests.txt
	$(BIN)/pip install -r requirements/tests.txt
	$(BIN)/pip install --no-deps pysodmetrics==1.6.2
	$(BIN)/pip install --no-deps --upgrade --target .venv/opencv-4.12 opencv-python-headless==4.12.0.88
	touch $@
