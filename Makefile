PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-ranks test-real test-cluster

demo: .venv-demo/installed
	.venv-demo/bin/truestep train quickstart

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/mypy
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-ranks: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "ranks and not cluster" --numprocesses=2 --dist=loadfile

test-real: .venv/installed
	.venv/bin/pytest -m real_model

test-cluster: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m cluster

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP_INSTALL) --editable ".[test]"
	touch $@
