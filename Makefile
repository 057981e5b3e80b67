PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --constraint constraints.txt

# The oldest is 2.11.0, whose Linux wheel brings CUDA. Such a build also lets the tests generate CUDA kernels.
OLDEST_TORCH ?= 2.13.0
OLDEST_PACKAGES = transformers==5.17.0 torch==$(OLDEST_TORCH) peft==0.22.0 chardet==7.8.0 filelock==3.30.0 cloudpickle \
	httpx jinja2 pillow psutil pydantic PyYAML rich typer xxhash hypothesis pytest pytest-xdist scipy
OLDEST_TESTS = tests/selftest tests/cli/test_bare_install.py tests/engines/test_gradients.py tests/samplers/test_sampling.py \
	tests/algorithms/test_distillation.py $(patsubst %,tests/models/test_%.py,fast_paths vision half_precision compiled_layers)
QUICK_TESTS = tests/training/test_own_loop.py tests/engines/test_gradients.py tests/algorithms/test_algorithms.py tests/rollouts \
	tests/samplers/test_sampler_contract.py tests/models/test_fast_paths.py tests/data/test_data_render.py tests/system \
	tests/rewards/test_reward_conventions.py tests/recipes/test_recipe_overrides.py tests/runs/test_resume_changes.py \
	tests/test_released.py tests/service/test_service_released.py

.PHONY: demo lint quick test test-slow test-cuda test-oldest test-ranks test-vllm test-real test-cluster

demo: .venv-demo/installed
	.venv-demo/bin/truestep train quickstart

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/mypy

quick: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile $(QUICK_TESTS)

test: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-slow: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m slow --numprocesses=2

test-cuda: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "cuda and not real_model" --numprocesses=2

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -m "not real_model and not ranks" --numprocesses=2 --dist=loadfile $(OLDEST_TESTS)

test-ranks: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "ranks and not cluster" --numprocesses=2 --dist=loadfile

test-vllm: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "vllm and not real_model and not ranks"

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

# As on a GPU image: the oldest transformers, and none of the packages that only one feature needs.
.venv-oldest/installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet $(OLDEST_PACKAGES)
	.venv-oldest/bin/python -m pip install --quiet --no-deps --editable .
	touch $@
